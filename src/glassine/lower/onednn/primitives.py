"""oneDNN's primitives, as candidates.

The backend "onednn" prefers them wherever they apply. "auto" takes them where we have no kernel, and does not
load the library until one would win.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from glassine import dims, ops
from glassine.dims import Dim
from glassine.dtypes import f32
from glassine.ir import Node
from glassine.jit import Tensor, target
from glassine.jit.launch import Launch
from glassine.jit.tensor import coalesce
from glassine.kernels.elementwise.formula import Call, Destination, Stored
from glassine.kernels.elementwise.maps import evaluate
from glassine.kernels.movement.copy import fill
from glassine.kernels.reduction.reduce import spread_nan
from glassine.kernels.traversal import Fibres, memory_order
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Offer, Order, channels_last, dense
from glassine.lower.layout import Operands
from glassine.lower.native.convolution.problem import unusual_weights
from glassine.lower.native.elementwise import function_of
from glassine.lower.native.matmul import as_matrices
from glassine.lower.obstacles import Obstacle, first_obstacle, is_empty, not_f32, ports
from glassine.lower.onednn.calls import bound
from glassine.lower.onednn.kernels import Operand, onednn_convolution, onednn_images, onednn_rows
from glassine.lower.onednn.post_ops import RELU, Link, chain, is_per_column, primitive_for, remainder
from glassine.lower.weights import is_constant
from glassine.onednn import status
from glassine.onednn.problems import Operation
from glassine.onednn.site import Site
from glassine.ops.nn.window import Window, sliding_window, transposed_window

# How work is cut. Every band reads all the weights again, so bands are few. `benchmarks backends` measures it.
_LEAST_FLOPS = 2_000_000
_BAND_PIXELS = 196
_MOST_BANDS = 16
_BAND_ROWS = 64
_BAND_ELEMENTS = 16_384
_FLOPS_PER_CYCLE = 32

_MOST_AXES = 5


def _empty(node: Node) -> str | None:
    return "an operand is empty" if any(map(is_empty, ports(node))) else None


def _window(node: Node) -> Window:
    image, weights = (value.shape[2:] for value in node.inputs[:2] if value)
    resolve = sliding_window if node.op is ops.Conv else transposed_window
    return replace(resolve(image, weights, **node.attributes), output=node.output.shape[2:])


def _unusual_window(node: Node) -> str | None:
    """An obstacle: some output, at some size of the input, has nothing but padding to read."""
    if node.output.rank > _MOST_AXES:
        return "oneDNN convolves along at most three axes"
    if node.op is ops.Conv and node.attributes["auto_pad"].startswith("SAME"):
        return None
    window, image = _window(node), node.input(0)
    for size, extent, stride, begin, end in zip(
        image.shape[2:], window.extents, window.strides, window.begins, window.ends
    ):
        least_end, from_nothing = (
            (0, begin + end - extent + 1) if node.op is ops.Conv else (1 - stride, extent - stride - begin - end)
        )
        limits = [(0, begin), (least_end, end), (begin + 1, extent), (end + 1, extent)]
        if not all(dims.is_at_most(*limit) for limit in limits):
            return "its padding is negative or wider than its kernel"
        if not dims.is_at_most(1, size) and not dims.is_at_most(from_nothing, 0):
            return "its input may be empty"
    return None


Emit = Callable[[Operation, Node, Builder], None]


def _candidate(
    kind: str, *operators: Any, unless: Sequence[Obstacle] = (), **terms: Any
) -> Callable[[Emit], Candidate]:
    """Like `candidate`, for an `emit` that also takes the operation to complete. It is a last resort."""

    def define(emit: Emit) -> Candidate:
        def offer(node: Node, context: Context) -> Offer | str:
            if reason := first_obstacle(node, not_f32, _empty, *unless):
                return reason
            rounds = (
                kind in ("convolution", "deconvolution", "matmul")
                and context.precision(node) == "bf16"
                and target().has_bf16
            )
            operation = Operation(kind, precision="bf16" if rounds else "f32", threads=context.settings.threads)
            return Offer(
                kernel=f"oneDNN {kind}", emit=functools.partial(emit, operation), cycles=math.inf,
                precision=operation.precision, veto=lambda: status().problem,
                function=function_of(node) if kind in ("eltwise", "binary") else None, **terms,
            )  # fmt: skip

        return Candidate(f"oneDNN {kind}", operators, offer, engine="onednn")

    return define


def _dense_operands(node: Node, operands: Operands) -> Mapping[int, Order]:
    return {**dense()(node, operands), 0: channels_last(node)}


def _convolve(operation: Operation, node: Node, builder: Builder) -> None:
    image, weights = node.input(0), node.input(1)
    window, order, is_forward = _window(node), tuple(channels_last(node)), node.op is ops.Conv
    restored = (0, image.rank - 1, *range(1, image.rank - 1))
    given = [Operand("src", builder.input(0), order), _filters(node, builder)]
    given += [Operand("bias", builder.input(2))] if node.optional_input(2) else []
    images, pixels = image.shape[0], dims.prod(window.output)
    flops = 2 * dims.prod(weights.shape) * (pixels if is_forward else dims.prod(image.shape[2:]))

    with _fused(builder.destination().transposed(*order), builder) as (y, links):
        given.append(Operand("dst", y.transposed(*restored), order))
        given += [Operand("", x.transposed(*restored), order if x.is_dense else ()) for x in _operands(links)]
        if is_forward:
            bands = dims.minimum(flops // _LEAST_FLOPS, dims.maximum(pixels // _BAND_PIXELS, 2), _MOST_BANDS)
            bands = dims.maximum(bands, 1)
            height = dims.maximum(dims.ceildiv(window.output[0], bands), 1)
            launch = onednn_convolution.launch(tuple(given), images, window, height, flops // bands // _FLOPS_PER_CYCLE)
        else:
            launch = onednn_images.launch(tuple(given), images, window, flops // _FLOPS_PER_CYCLE)
        operation = replace(
            operation, strides=window.strides, dilations=window.dilations, constant_weights=is_constant(weights)
        )
        _launch(node, builder, launch, operation, given, links, images * flops)


_convolutions = [
    _candidate(
        kind, op, unless=(unusual_weights, _unusual_window), takes_epilogue=True, reads=_dense_operands,
        writes=channels_last,
    )(_convolve)
    for kind, op in (("convolution", ops.Conv), ("deconvolution", ops.ConvTranspose))
]  # fmt: skip


def _filters(node: Node, builder: Builder) -> Operand:
    """Return the weights as `[group, output, input, *taps]`, with no first axis if there is one group."""
    w, groups = builder.input(1), node.attributes["group"]
    if groups > 1:
        w = _shaped(w, groups, w.shape[0] // groups, *w.shape[1:])
    order = list(range(w.rank))
    if node.op is ops.ConvTranspose:
        first = int(groups > 1)
        order[first : first + 2] = first + 1, first
    return Operand("weights", w.transposed(*order), tuple(order))


@_candidate("matmul", ops.MatMul, takes_epilogue=True, reads=dense())
def _matmul(operation: Operation, node: Node, builder: Builder) -> None:
    a, b, out = builder.input(0), builder.input(1), as_matrices(node, builder.destination())
    a, b = a.unsqueezed(-2) if a.rank == 1 else a, b.unsqueezed(-1) if b.rank == 1 else b
    depth, columns = a.shape[-1], out.shape[-1]
    is_shared = dims.prod(b.shape[:-2]) == 1  # one matrix for all rows, so they are one long run
    batch, rows = ((), dims.prod(out.shape[:-1])) if is_shared else (out.shape[:-2], out.shape[-2])
    if is_shared:
        a, b = _shaped(a, rows, depth), _shaped(b, *b.shape[-2:])
    else:
        a, b = (x.expanded((*batch, *x.shape[-2:])) for x in (a, b))

    def as_rows(x: Tensor) -> Tensor:
        shape = (*batch, rows, columns)
        return (
            _shaped(x, *shape)
            if x.is_dense
            else Tensor(x.base, f32, shape, (*[0] * len(batch), 0, x.strides[-1]), x.offset)
        )

    has_terms = dims.is_at_most(1, depth)
    with _fused(out, builder, has_terms) as (y, links):
        if not has_terms:  # oneDNN leaves the result of an empty sum unwritten
            builder.launch(fill(_shaped(y, dims.if_zero(depth, y.size, 0))))
        given = [Operand("src", a), Operand("weights", b)]
        if links and links[0].function.algorithm == "binary_add" and is_per_column(bias := _operands(links)[0]):
            given.append(Operand("bias", as_rows(bias).sliced(len(batch), 0, 1)))
            links = links[1:]
        given += [Operand("dst", as_rows(y)), *(Operand("", as_rows(x)) for x in _operands(links))]
        each = 2 * depth * columns
        least = dims.ceildiv(_LEAST_FLOPS, dims.maximum(each, 1))
        height = dims.maximum(dims.minimum(dims.round_up(dims.ceildiv(rows, 2), 4), _BAND_ROWS), least, 1)
        cost = dims.minimum(height, rows) * each // _FLOPS_PER_CYCLE
        launch = onednn_rows.launch(tuple(given), batch, rows, height, cost)
        operation = replace(operation, constant_weights=is_shared and is_constant(node.input(1)))
        _launch(node, builder, launch, operation, given, links, 2 * y.size * depth, len(batch))


def _source(node: Node) -> int | None:
    """Return an input that has the shape of the result."""
    return next((port for port in range(len(node.inputs)) if node.input(port).shape == node.output.shape), None)


def _like_source(node: Node, operands: Operands) -> Order:
    return memory_order(operands.input(_source(node) or 0))


def _dense_like_source(node: Node, operands: Operands) -> Mapping[int, Order]:
    order = _like_source(node, operands)
    missing = {port: node.output.rank - node.input(port).rank for port in range(len(node.inputs))}
    return {port: [axis - count for axis in order if axis >= count] for port, count in missing.items()}


@_candidate("softmax", ops.Softmax, reads=_dense_like_source, writes=_like_source)
def _softmax(operation: Operation, node: Node, builder: Builder) -> None:
    x, y, order = builder.input(0), builder.output(), list(_like_source(node, builder))
    sizes, axis = y.transposed(*order).shape, order.index(node.attributes["axis"] % y.rank)
    inner = dims.prod(sizes[axis + 1 :])
    shape = (dims.prod(sizes[:axis]), sizes[axis], *([] if inner == 1 else [inner]))
    given = [Operand("src", _shaped(x, *shape)), Operand("dst", _shaped(y, *shape))]
    _launch(node, builder, _in_even_bands(given), operation, given, [], 4 * y.size)
    fibres, (y,) = Fibres.arrange([y], [node.attributes["axis"] % y.rank])
    builder.launch(spread_nan.launch(y, fibres))  # oneDNN leaves zeros beside a NaN


def _not_a_primitive(node: Node) -> str | None:
    if node.output.rank > _MOST_AXES or _source(node) is None:
        return "it has too many axes, or broadcasts both of its operands"
    return None if primitive_for(node.op.name, node.attributes) else "oneDNN would lose a NaN or an infinity"


def _map(operation: Operation, node: Node, builder: Builder) -> None:
    """Run the formula's first node as a primitive, the next as post-ops, and the rest as one of our maps."""
    source, order, out = _source(node) or 0, _like_source(node, builder), builder.destination()
    inputs = [builder.broadcast(port, out.shape) for port in (source, 1 - source)[: len(node.inputs)]]
    *inputs, y = (x.transposed(*order) for x in (*inputs, out.y))
    views = coalesce([*inputs, y, *(x.transposed(*order) for x in out.operands)])
    inputs, out = views[: len(inputs)], out.over(views[len(inputs) :])
    first = next(index for index, term in enumerate(out.terms) if isinstance(term, Call))
    out = replace(out, terms=(*out.terms[:first], Stored(), *out.terms[first + 1 :]))
    operation = replace(operation, function=primitive_for(node.op.name, node.attributes))
    with _fused(out, builder, post_ops=len(inputs) > 1) as (y, links):
        given = [
            *map(Operand, ("src", "src_1"), inputs),
            Operand("dst", y),
            *(Operand("", x) for x in _operands(links)),
        ]
        _launch(node, builder, _in_even_bands(given), operation, given, links, y.size * (1 + len(links)))


_MAPS = {"eltwise": (ops.Relu, ops.LeakyRelu, ops.Sigmoid, ops.Tanh, ops.Gelu), "binary": (ops.Add, ops.Mul)}
_maps = [
    _candidate(kind, *listed, unless=(_not_a_primitive,), reads=_dense_like_source, writes=_like_source)(_map)
    for kind, listed in _MAPS.items()
]

CANDIDATES = *_convolutions, _matmul, _softmax, *_maps


@contextmanager
def _fused(out: Destination, builder: Builder, post_ops: bool = True) -> Iterator[tuple[Tensor, list[Link]]]:
    """Give where a primitive is to write, and its post-ops. Afterwards, launch what is left of the formula."""
    start = out.terms.index(Stored())
    links = chain(out, start) if post_ops else []
    y = out.y if out.y.dtype is f32 else builder.temporary(f32, *out.shape)
    yield y, links
    if (links[-1].term if links else start) != len(out.terms) - 1:
        builder.launch(evaluate(remainder(out, links, y)))
        builder.note("then a map")


def _operands(links: Sequence[Link]) -> list[Tensor]:
    return [link.operand for link in links if link.operand is not None]


def _shaped(x: Tensor, *shape: Dim) -> Tensor:
    """View the memory of a dense tensor as a row-major one."""
    return replace(Tensor.dense(x.base, x.dtype, shape), offset=x.offset)


def _in_even_bands(given: list[Operand]) -> Launch:
    rows, *rest = given[0].tensor.shape
    each = dims.maximum(dims.prod(rest), 1)
    height = dims.ceildiv(_BAND_ELEMENTS, each)
    return onednn_rows.launch(tuple(given), (), rows, height, dims.minimum(height, rows) * each // 2)


def _launch(
    node: Node, builder: Builder, launch: Launch, operation: Operation, given: Sequence[Operand],
    links: Sequence[Link], flops: Dim, outer: int = 0,
) -> None:  # fmt: skip
    """Complete `operation`, give it a site and add its launch. Tasks index the `outer` axes of each operand away."""
    operation = replace(
        operation,
        roles=tuple(operand.role for operand in given if operand.role),
        orders=tuple(operand.order or tuple(range(operand.tensor.rank - outer)) for operand in given),
        post_ops=tuple(link.function for link in links),
    )
    site = Site(operation, tuple(value.name for value in node.inputs if value is not None))
    functions = filter(None, (operation.function, *operation.post_ops))
    applied = ["relu" if function == RELU else function.algorithm.partition("_")[2] for function in functions]
    builder.describe(f"oneDNN {operation.kind}" + (f" with {', '.join(applied)}" if applied else ""))
    builder.launch(bound(launch, site), flops)
