"""Create the oneDNN primitives for a problem."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glassine.onednn.header import ARGUMENTS, ENUMS, Argument, Dims
from glassine.onednn.library import CallError, Handle, library
from glassine.onednn.problems import Function, Layout, Operation, Problem

SOURCE, WEIGHTS, DESTINATION, SCRATCHPAD = (ARGUMENTS[role] for role in ("src", "weights", "dst", "scratchpad"))


@dataclass(frozen=True)
class Primitive:
    """A primitive and its descriptor. It has no scratchpad of its own, so many threads may execute it at once."""

    descriptor: Handle
    handle: Handle

    @staticmethod
    def of(descriptor: Handle) -> Primitive:
        """Generate the code."""
        return Primitive(descriptor, library().create("primitive_create", descriptor))

    @property
    def scratchpad(self) -> int:
        """The layout of its scratchpad, which the descriptor owns."""
        return _expected(self.descriptor, SCRATCHPAD)

    @property
    def implementation(self) -> str:
        """oneDNN's name for the code that it chose."""
        name = ctypes.c_char_p()
        library().call("primitive_desc_query", self.descriptor, ENUMS["query_impl_info_str"], 0, ctypes.byref(name))
        return (name.value or b"").decode()

    def execute(self, operands: Mapping[int, tuple[Any, int]]) -> None:
        """Run on this thread. Each operand is a layout and an address."""
        dnnl = library()
        scratch = ctypes.create_string_buffer(size_of(self.scratchpad))
        given = {**operands, SCRATCHPAD: (self.scratchpad, ctypes.addressof(scratch))}
        memories = [dnnl.create("memory_create", layout, dnnl.engine, address) for layout, address in given.values()]
        arguments = (Argument * len(given))(*map(Argument, given, (memory.address for memory in memories)))
        stream = dnnl.create("stream_create", dnnl.engine, ENUMS["stream_in_order"])
        with dnnl.one_thread():
            dnnl.call("primitive_execute", self.handle, stream, len(arguments), arguments)
            dnnl.call("stream_wait", stream)


@dataclass(frozen=True)
class Conversion:
    """The reorder from the caller's layout to the one that a primitive prefers."""

    preferred: Handle
    converter: Primitive | None
    """`None` is the pass-through."""


@dataclass(frozen=True)
class Entry:
    """A prepared problem. It holds no data."""

    primitive: Primitive
    layouts: Mapping[int, Handle]
    """The caller's, by argument number, in the order of the operands."""
    conversions: Mapping[int, Conversion]

    @property
    def object_count(self) -> int:
        """The descriptor, the primitive, the caller's layouts, and each preferred layout with its converter."""
        return 2 + len(self.layouts) + 2 * len(self.conversions)


def size_of(layout: Any) -> int:
    """Return the bytes that a layout spans."""
    return int(library().call("memory_desc_get_size", layout))


def are_equal(a: Handle, b: Handle) -> bool:
    """Say whether two layouts are the same."""
    return bool(library().call("memory_desc_equal", a, b))


def build(problem: Problem) -> Entry:
    """Prepare `problem`, for execution by one thread at a time on any number of threads."""
    operation, dnnl = problem.operation, library()
    numbers = [ARGUMENTS[role] for role in operation.roles]
    numbers += [_post_op_argument(index) for index, post in enumerate(operation.post_ops) if post.is_binary]
    described = dict(zip(numbers, problem.layouts, strict=True))
    layouts = {number: _strided(layout) for number, layout in described.items()}
    attributes = _attributes(operation.post_ops, list(layouts.values())[len(operation.roles) :])
    convertible = (SOURCE, WEIGHTS) if WEIGHTS in layouts else ()

    def describe(precision: str) -> Handle:
        # A matrix product reads plain rows well, so repacking pays only if it is done once.
        as_given = operation.kind == "matmul" and not operation.constant_weights and precision == "f32"
        free = {number: _any_layout(described[number], precision) for number in convertible if not as_given}
        return _describe(problem, layouts | free, attributes)

    with dnnl.one_thread():
        try:
            descriptor = describe(operation.precision)
        except CallError as error:
            if error.code != ENUMS["unimplemented"] or operation.precision == "f32":
                raise
            descriptor = describe("f32")
        conversions = {number: _conversion(layouts[number], _expected(descriptor, number)) for number in convertible}
        return Entry(Primitive.of(descriptor), layouts, conversions)


def _describe(problem: Problem, layouts: Mapping[int, Handle], attributes: Handle) -> Handle:
    operation, dnnl = problem.operation, library()
    x, other, w, bias, y = (layouts.get(ARGUMENTS[role]) for role in ("src", "src_1", "weights", "bias", "dst"))
    kind, inference = operation.kind, ENUMS["forward_inference"]
    arguments: tuple[Any, ...]
    match kind, operation.function:
        case "convolution" | "deconvolution", _:
            rank, gaps = len(operation.strides), [dilation - 1 for dilation in operation.dilations]
            window = (Dims(*part) for part in (operation.strides, gaps, problem.padding[:rank], problem.padding[rank:]))
            name, arguments = f"{kind}_forward", (inference, ENUMS[f"{kind}_direct"], x, w, bias, y, *window)
        case "matmul", _:
            name, arguments = kind, (x, w, bias, y)
        case "softmax", _:
            name, arguments = "softmax_forward", (inference, ENUMS["softmax_accurate"], x, y, 1)
        case "eltwise", Function(algorithm, alpha, beta):
            name, arguments = "eltwise_forward", (inference, ENUMS[algorithm], x, y, alpha, beta)
        case "binary", Function(algorithm):
            name, arguments = kind, (ENUMS[algorithm], x, other, y)
        case _:
            raise AssertionError(operation)
    return dnnl.create(f"{name}_primitive_desc_create", dnnl.engine, *arguments, attributes)


def _strided(layout: Layout) -> Handle:
    shape = len(layout.shape), Dims(*layout.shape)
    return library().create("memory_desc_create_with_strides", *shape, ENUMS[layout.dtype], Dims(*layout.strides))


def _any_layout(layout: Layout, dtype: str) -> Handle:
    shape = len(layout.shape), Dims(*layout.shape)
    return library().create("memory_desc_create_with_tag", *shape, ENUMS[dtype], ENUMS["format_tag_any"])


def _expected(descriptor: Handle, number: int) -> int:
    return library().call("primitive_desc_query_md", descriptor, ENUMS["query_exec_arg_md"], number) or 0


def _conversion(given: Handle, expected: int) -> Conversion:
    dnnl = library()
    preferred = dnnl.create("memory_desc_clone", expected)
    if are_equal(given, preferred):
        return Conversion(preferred, None)
    ends = given, dnnl.engine, preferred, dnnl.engine
    return Conversion(preferred, Primitive.of(dnnl.create("reorder_primitive_desc_create", *ends, _attributes())))


def _attributes(post_ops: Sequence[Function] = (), operands: Sequence[Handle] = ()) -> Handle:
    dnnl, remaining = library(), iter(operands)
    attributes, chain = dnnl.create("primitive_attr_create"), dnnl.create("post_ops_create")
    for post in post_ops:
        if post.is_binary:
            dnnl.call("post_ops_append_binary", chain, ENUMS[post.algorithm], next(remaining))
        else:
            dnnl.call("post_ops_append_eltwise", chain, ENUMS[post.algorithm], post.alpha, post.beta)
    dnnl.call("primitive_attr_set_post_ops", attributes, chain)
    dnnl.call("primitive_attr_set_scratchpad_mode", attributes, ENUMS["scratchpad_mode_user"])
    return attributes


def _post_op_argument(index: int) -> int:
    return post_op_base() * (index + 1) | ARGUMENTS["src_1"]


@functools.cache
def post_op_base() -> int:
    """Return DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE. It depends on the release, so ask where a first post-op lands."""
    add, vector = Function("binary_add"), _strided(Layout((16,), (0,)))
    problem = Problem(Operation("binary", function=add), ())
    descriptor = _describe(problem, dict.fromkeys(ARGUMENTS.values(), vector), _attributes([add], [vector]))
    for base in (1 << bit for bit in range(14, 20)):
        if size_of(_expected(descriptor, base | ARGUMENTS["src_1"])):
            return base
    raise CallError("this oneDNN numbers the operands of post-ops in an unknown way")
