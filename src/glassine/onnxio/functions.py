"""Operators that are defined by a body: a model's local functions, and ONNX's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TypeAlias

from glassine.dtypes import Type
from glassine.errors import ModelError
from glassine.onnxio import wire
from glassine.onnxio.attributes import number_or_nothing, write_type
from glassine.onnxio.proto import AttributeProto, FunctionProto, NodeProto, Opset, TensorProto, domain_of
from glassine.onnxio.schedule import subgraphs
from glassine.onnxio.tensors import Loader, store
from glassine.onnxio.wire import MAX_NESTING

MAX_INLINED = 1_000_000
"""How many nodes the calls of local functions may expand to."""

Key: TypeAlias = tuple[str, str, str]


def key_of(named: NodeProto | FunctionProto) -> Key:
    """Return what identifies a function, or the function that a node calls."""
    return domain_of(named), named.op_type if isinstance(named, NodeProto) else named.name, named.overload


def check_expansion(nodes: Sequence[NodeProto], functions: Mapping[Key, FunctionProto]) -> None:
    """Refuse calls that recurse or that multiply without bound, before any work is spent on them."""
    sizes: dict[Key, int] = {}

    def added_by(nodes: Sequence[NodeProto], depth: int, counted: int) -> int:
        total = counted * len(nodes)
        for node in nodes:
            total += sum(added_by(graph.node, depth + 1, counted) for graph in subgraphs(node))
            if (key := key_of(node)) in functions and key not in sizes:
                if depth >= MAX_NESTING:
                    raise ModelError(f'function "{key[1]}" calls itself, or calls nest more than {MAX_NESTING} deep')
                sizes[key] = added_by(functions[key].node, depth + 1, 1)
            total += sizes.get(key, 0)
        return total

    if functions and added_by(nodes, 0, 0) > MAX_INLINED:
        raise ModelError(f"its functions expand to more than {MAX_INLINED:,} nodes, which is the limit")


def standard_body(
    node: NodeProto, attributes: Sequence[AttributeProto], version: int, types: Sequence[Type | None]
) -> FunctionProto | None:
    """Return the body by which ONNX defines the operator of `node` for inputs of these types, if it has one."""
    if not node.op_type.isidentifier():
        return None
    import onnx.defs

    try:
        schema = onnx.defs.get_schema(node.op_type, version, domain_of(node))
    except onnx.defs.SchemaError:
        return None
    fixed, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not (fixed or dependent) or any(t is None and name for t, name in zip(types, node.input)):
        return None
    chosen = max([v for v in fixed or dependent if v <= version] or [min(fixed or dependent)])
    call = NodeProto(
        op_type=node.op_type, domain=domain_of(node), input=node.input, output=node.output, attribute=attributes
    )
    for message in wire.walk(call):
        if isinstance(message, TensorProto):
            store(message)
    encoded_types = [wire.to_bytes(write_type(t, number_or_nothing)) if t else b"" for t in types]
    try:
        # The native code that builds a body trusts the node to fit the schema.
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {call.domain: version}
        if not subgraphs(call):
            onnx.checker.check_node(onnx.NodeProto.FromString(wire.to_bytes(call)), context)
        if fixed:
            data = schema.get_function_with_opset_version(chosen)  # type: ignore[attr-defined]
        else:
            data = schema.get_context_dependent_function_with_opset_version(chosen, wire.to_bytes(call), encoded_types)  # type: ignore[attr-defined]
    except Exception as error:  # it raises whatever its C++ threw
        raise ModelError(f'{node.op_type} "{node.name}" does not fit its definition in ONNX: {error}') from error
    if not data:
        return None
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    data += onnx.FunctionProto(attribute_proto=defaults).SerializeToString()
    tensors: list[TensorProto] = []
    body = wire.decode(FunctionProto, data, tensors)
    for tensor in tensors:
        Loader(data, None, None, ExitStack()).load(tensor)
    body.opset_import = body.opset_import or [Opset(domain=call.domain, version=chosen)]
    return body
