"""Old opsets in, any opset out. ONNX's checker and ONNX Runtime are the judges."""

import itertools

import numpy as np
import onnx
import pytest
from conformance import node_suite
from generator.cases import plain_case
from generator.judge import distance, tolerance
from onnxio.files import in_glassine, in_onnxruntime, op_types, parse, written
from support import assert_same_outputs, random_array

import glassine
from glassine import ir, onnxio, ops
from glassine.dtypes import f32, i32
from glassine.errors import UnsupportedError
from glassine.onnxio import attributes, history
from glassine.onnxio.proto import NEWEST

CONSTANTS = """<
    float[3] c = {1, 2, 3}, float[4] up = {1, 1, 2, 1.5}, float[4] down = {1, 1, 0.6, 0.4}, float[0] none = {},
    float[4] mixed = {1, 1, 2, 0.6}, int64[1, 1, 1, 2] at = {3, 0}, float[1, 1, 1, 2] new = {7, 8},
    float[1, 4] box = {0.5, 0.5, 3, 2}, int64[1] zero = {0}, float[2, 1, 2, 2] grid = {0, 0.3, -1, 0.5, 1, 0, 0.2, 0.7}
>"""
OLD_FORMS = [
    (7, "y = BatchNormalization <spatial = 1> (x, c, c, c, c)"),
    (7, "y = Clip <min = -0.5, max = 0.25> (x)"),
    (7, "y = Clip <max = 0.25> (x)"),
    (7, "y = Dropout <ratio = 0.3> (x)"),
    (7, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 2.5> (x)"),
    (7, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect"> (x)'),
    (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)"),
    (7, "y = Slice <starts = [1, -3], ends = [9, -1], axes = [1, 3]> (x)"),
    (7, "y, z = TopK <k = 2, axis = 2> (x)"),
    (7, "y, z = Split <axis = 3, split = [2, 3]> (x)"),
    (7, "u = Unsqueeze <axes = [0, 5]> (x) y = Squeeze <axes = [5]> (u)"),
    (7, "y = Softmax (x)"),
    (9, 'y = Upsample <mode = "linear"> (x, up)'),
    (9, "y = Scatter <axis = 3> (x, at, new)"),
    (10, "y = Resize (x, up)"),
    (10, "y = Resize (x, down)"),
    (10, "y = RoiAlign <output_height = 2, output_width = 2> (x, box, zero)"),
    (11, 'y = Resize <mode = "linear"> (x, none, mixed)'),
    (11, "y = LogSoftmax <axis = 2> (x)"),
    (11, "y = Softmax <axis = 3> (x)"),
    (12, "y = Hardmax <axis = 0> (x)"),
    (12, "y = ReduceSum <axes = [1, -1], keepdims = 0> (x)"),
    (13, "y, z = Split <axis = 2> (x)"),
    (16, 'y = GridSample <mode = "bicubic"> (x, grid)'),
    (17, "y = ReduceMean <axes = [-2]> (x)"),
    (17, "y = ReduceL2 (x)"),
]
FEED = {"x": random_array((2, 3, 4, 5))}


def model_of(nodes, opset):
    model = parse(f"net (float[n, 3, 4, 5] x) => (y) {CONSTANTS} {{ {nodes} }}", opset, ', "com.microsoft": 1')
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize(("opset", "nodes"), OLD_FORMS)
def test_an_old_form_is_read_rightly_and_written_back(opset, nodes):
    model = model_of(nodes, opset)
    expected, graph = in_onnxruntime(model, FEED), onnxio.read(model)
    assert_same_outputs(ir.interpret(graph, FEED), expected)
    assert op_types(written(graph)) == op_types(model)
    for chosen in (None, max(opset, 13), 21):
        assert_same_outputs(in_onnxruntime(written(graph, chosen), FEED), expected)


def test_a_resize_that_both_grows_and_shrinks_rounds_each_axis_its_own_way():
    model = model_of("y = Resize (x, mixed)", 10)
    expected = in_onnxruntime(model, FEED)
    assert_same_outputs(in_glassine(model, FEED), expected)
    assert_same_outputs(in_onnxruntime(written(glassine.optimize(onnxio.read(model))), FEED), expected)


def test_a_scan_of_opset_8_has_a_batch_axis():
    text = """net (float[2, 3] s, float[2, 4, 3] x) => (float[2, 3] y) {
        y = Scan <num_scan_inputs = 1, body = b (float[3] t, float[3] row) => (u) { u = Add(t, row) }> (, s, x) }"""
    feed = {"s": random_array((2, 3)), "x": random_array((2, 4, 3), seed=1)}
    graph, expected = onnxio.read(parse(text, 8)), {"y": feed["s"] + feed["x"].sum(1)}
    assert_same_outputs(ir.interpret(graph, feed), expected)
    assert_same_outputs(in_onnxruntime(written(graph, 9), feed), expected)


@pytest.mark.parametrize("element", ["float", "float16"])
@pytest.mark.parametrize(
    ("fused", "nodes"),
    [
        (ops.Gelu, "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
        (ops.Gelu, "a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, slope) e = Tanh(d) f = Add(e, one)"
                   " g = Mul(x, half) y = Mul(g, f)"),
        (ops.HardSwish, "a = HardSigmoid <alpha = 0.16666667> (x) y = Mul(x, a)"),
        (ops.LayerNormalization, "m = ReduceMean <axes = [-1]> (x) d = Sub(x, m) s = Mul(d, d)"
                                 " v = ReduceMean <axes = [-1]> (s) e = Add(v, cubic) r = Sqrt(e) y = Div(d, r)"),
        (ops.RMSNormalization, "s = Mul(x, x) v = ReduceMean <axes = [-1]> (s) e = Add(v, cubic) r = Sqrt(e)"
                               " y = Div(x, r)"),
    ],
)  # fmt: skip
def test_fusing_and_then_writing_adds_no_node(element, fused, nodes):
    dtype = np.float32 if element == "float" else np.float16
    model = parse(f"net ({element}[n, 5] x) => ({element}[n, 5] y) {{ {nodes} }}", 11)
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(x, dtype), k) for k, x in numbers.items())
    graph, feed = glassine.optimize(onnxio.read(model)), {"x": random_array((3, 5), dtype)}
    assert graph.count(fused) == 1
    assert len(op_types(written(graph))) <= len(op_types(model))
    slack = 10 * np.finfo(dtype).eps
    assert_same_outputs(in_onnxruntime(written(graph), feed), in_onnxruntime(model, feed), slack, slack)


def test_microsofts_operators_are_written_in_the_standard_domain():
    model = model_of("a = com.microsoft.FastGelu(x) b = com.microsoft.QuickGelu(a) y = Neg(b)", 13)
    result = written(onnxio.read(model))
    assert [opset.domain for opset in result.opset_import] == [""]
    assert_same_outputs(in_onnxruntime(result, FEED), in_onnxruntime(model, FEED))


@pytest.mark.parametrize(
    ("build", "opset", "reason"),
    [
        (lambda x, k: ops.Round(x), 10, "it needs opset 11"),
        (lambda x, k: ops.Gelu(x), 8, "it needs opset 20, and it expands to Erf, but it needs opset 9"),
        (lambda x, k: ops.Unsqueeze(x, ops.Shape(k)), 12, "its axes must be constant"),
        (lambda x, k: ops.Pad(x, [1, 1], mode="wrap"), 18, 'its mode "wrap" needs opset 19'),
        (lambda x, k: ops.Max(k, k), 11, r"cannot be a tensor\(int32\)"),
    ],
)
def test_the_node_that_an_opset_cannot_express_is_named(build, opset, reason):
    graph = ir.trace(build, x=f32[4], k=i32["n"])
    graph.outputs["y"].producer.name = "culprit"
    with pytest.raises(UnsupportedError, match=f'"culprit" cannot be written in opset {opset}: .*{reason}'):
        onnxio.to_bytes(graph, opset=opset)


def test_a_graph_from_no_file_gets_a_newer_opset_only_if_it_needs_one():
    assert written(ir.trace(lambda x: ops.Swish(x), x=f32[4])).opset_import[0].version == 21
    assert written(ir.trace(lambda x: ops.CumProd(x, 0), x=f32[4])).opset_import[0].version == 26


@pytest.mark.parametrize("seed", range(120))
def test_a_random_model_keeps_its_results_in_other_opsets(seed):
    case = plain_case(seed)
    model, feed = case.model, case.feeds[0]
    graph, expected = glassine.optimize(onnxio.read(model)), in_onnxruntime(model, feed)
    assert len(op_types(written(graph))) <= len(op_types(model))
    for opset in (None, 11 + seed % 13):
        try:
            result = written(graph, opset)
        except UnsupportedError:
            assert opset < model.opset_import[0].version and opset < 19  # where Pad learned to wrap
            continue
        for name, found in in_onnxruntime(result, feed).items():
            assert found.shape == expected[name].shape
            assert (distance(found, expected[name]) <= 10 * tolerance(expected[name])).all()


FAMILIES = """
    clip dft dropout gemm greater_or_equal gridsample groupnormalization if_ loop lstm meanvariancenormalization mod pad
    quantizelinear reducemax reshape resize scan scatterelements shape slice softmax split topk unique
"""


@pytest.mark.parametrize("family", FAMILIES.split())
def test_node_cases_keep_their_results_in_every_opset_that_takes_them(family):
    accepted = 0
    for case in (case for case in node_suite.cases_of(family) if "expanded" not in case.name):
        inputs, expected = (node_suite.as_value(list(values)) for values in case.data_sets[0])
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        feed = dict(zip((info.name for info in model.graph.input), inputs))
        for info in list(model.graph.input)[1:]:  # as in real models, settings are constants
            if isinstance(setting := feed[info.name], np.ndarray) and setting.size <= 8 and setting.dtype != np.int32:
                model.graph.input.remove(info)
                model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(info.name), info.name))
        graph = onnxio.read(model)
        for opset in (9, 10, 12, 17, 21, NEWEST[""]):
            try:
                result = written(graph, opset)
            except UnsupportedError:
                assert opset < model.opset_import[0].version or "tf_half" in case.name
                continue
            accepted += opset <= 21
            node_suite.assert_matches(list(in_glassine(result, feed).values()), expected, 3e-3, 1e-5)
    assert accepted


def test_the_history_agrees_with_onnx():
    schemas = sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: (schema.name, schema.since_version))
    schemas = [schema for schema in schemas if schema.domain == "" and schema.since_version <= NEWEST[""]]
    handled = {"Constant", "GroupNormalization", "Scan", "Upsample", "Scatter"}
    rewritten = {"noop_with_empty_axes", "num_outputs", "coordinate_transformation_mode", "nearest_mode"}
    rewritten |= {"cubic_coeff_a", "exclude_outside", "extrapolation_value"}
    for name, group in itertools.groupby(schemas, lambda schema: schema.name):
        if name in handled:
            continue
        versions, op = list(group), ir.lookup(name)
        assert history.FIRST_OPSET[name] == max(versions[0].since_version, history.OLDEST), name
        for key, declared in versions[-1].attributes.items():
            since = min(schema.since_version for schema in versions if key in schema.attributes)
            if since > history.FIRST_OPSET[name] and key not in rewritten:
                assert history.LATER_ATTRIBUTES[name][key] == since, (name, key)
            assert not declared.required or op.schema.defaults.get(key) is None, (name, key)
            kind = int(declared.type)
            allowed = [kind] if kind in (attributes.FLOAT, attributes.FLOATS) else [kind, 0]
            assert attributes.kind_of(op, key) in allowed, (name, key)
