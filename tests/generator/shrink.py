"""Cut a failing case down to one that is small and fails in the same way."""

from dataclasses import replace

import onnx
from onnx import helper

import glassine
from glassine import GlassineError

MOST_TRIALS = 150


def shrink(case, failure, check):
    """Return the smallest case found on which `check` gives that kind of failure, and the failure that it gives."""
    trials = 0
    while True:
        for smaller in _candidates(case):
            if (trials := trials + 1) > MOST_TRIALS:
                return case, failure
            if (found := check(smaller)) and found.kind == failure.kind:
                case, failure = smaller, found
                break
        else:
            return case, failure


def _size(case):
    return len(case.model.graph.node), len(case.model.graph.output)


def _candidates(case):
    """Yield cases with fewer runs or plainer options, then with fewer nodes or outputs, the smallest first."""
    if len(case.feeds) > 1:
        yield from (replace(case, feeds=[feed]) for feed in case.feeds)
        yield from (replace(case, feeds=case.feeds[:i] + case.feeds[i + 1 :]) for i in range(len(case.feeds)))
    if case.kernel:
        yield replace(case, kernel=None)
    for name in sorted(case.options.keys() - {"threads"}):
        yield replace(case, options={key: value for key, value in case.options.items() if key != name})

    outputs = [y.name for y in case.model.graph.output]
    inner = [name for node in case.model.graph.node for name in node.output if name]
    try:
        values = _values(case, inner)
    except GlassineError:
        return
    cuts = [([name], []) for name in inner] + [(outputs[:i] + outputs[i + 1 :], []) for i in range(len(outputs))]
    cuts += [(outputs, node.output) for node in case.model.graph.node]
    smaller = (_cut(case, kept, fed, values) for kept, fed in cuts if kept)
    yield from sorted((each for each in smaller if _size(each) < _size(case)), key=_size)


def _values(case, names):
    """Return the inputs and the named values of each run, as the references compute them."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    reference = glassine.compile(model, backend="reference")
    return [feed | reference.run(feed) for feed in case.feeds]


def _read(node):
    yield from node.input
    for region in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (y.name for y in region.output)
        yield from (name for inner in region.node for name in _read(inner))


def _cut(case, outputs, fed, values):
    """Return the part of a case that computes `outputs`, given the values named `fed` as further inputs."""
    graph, needed, nodes = case.model.graph, set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output).difference(fed):
            nodes.insert(0, node)
            needed.update(_read(node))

    def described(name, sized):
        arrays = [each[name] for each in values]
        shape = [sizes[0] if sized and len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in arrays))]
        if case.is_batched and shape:
            shape[0] = None
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(arrays[0].dtype), shape)

    known = {y.name: y for y in graph.output}
    inputs = [x for x in graph.input if x.name in needed] + [described(name, True) for name in fed if name in needed]
    results = [known.get(name) or described(name, False) for name in outputs]
    weights = [w for w in graph.initializer if w.name in needed]
    part = helper.make_graph(nodes, graph.name, inputs, results, weights)
    model = helper.make_model(part, opset_imports=case.model.opset_import, ir_version=case.model.ir_version)
    return replace(case, model=model, feeds=[{x.name: each[x.name] for x in inputs} for each in values])
