"""Lowerings to oneDNN's primitives, and which backend gets them.

"onednn" takes them wherever they apply. "auto" takes them where we have no kernel, and for bf16 on a CPU with AMX;
it does not load the library until it meets such a node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from glassine import dims, ops
from glassine.dims import Dim
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.jit import Tensor, target
from glassine.jit.launch import Launch
from glassine.kernels.elementwise import evaluate, fill, memory_order
from glassine.kernels.formula import Call, Destination, Load, Stored
from glassine.kernels.reduce import spread_nan
from glassine.kernels.traversal import Fibres
from glassine.lower.builder import Builder, channels_last, is_empty
from glassine.lower.convolution import unusual_weights
from glassine.lower.fusion import MAPS
from glassine.lower.onednn_calls import bound
from glassine.lower.onednn_kernels import Operand, onednn_convolution, onednn_images, onednn_rows
from glassine.lower.onednn_post_ops import RELU, Link, chain, is_compact, is_per_column, is_usual, remainder
from glassine.lower.products import with_axis
from glassine.lower.table import Lowering, choose, lowering, not_f32, operands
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
    return "an operand is empty" if any(map(is_empty, operands(node))) else None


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
    window, image = _window(node), operands(node)[0]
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


_PRODUCT = (not_f32, _empty)
_CONVOLUTION = (*_PRODUCT, unusual_weights, _unusual_window)


@lowering(ops.Conv, ops.ConvTranspose, unless=_CONVOLUTION, fuses=True, backends=("onednn",))
def _convolution(node: Node, builder: Builder) -> None:
    inputs: Any = (*node.inputs, None)[:3]
    image, weights, bias = inputs
    window, order, is_forward = _window(node), channels_last(image.rank), node.op is ops.Conv
    restored = (0, image.rank - 1, *range(1, image.rank - 1))
    given = [Operand("src", builder.ordered(image, order), order), _filters(node, builder)]
    given += [Operand("bias", builder.ordered(bias))] if bias is not None else []
    images, pixels = image.shape[0], dims.prod(window.output)
    flops = 2 * dims.prod(weights.shape) * (pixels if is_forward else dims.prod(image.shape[2:]))

    with _fused(builder.destination(order).transposed(*order), builder) as (y, links):
        given.append(Operand("dst", y.transposed(*restored), order))
        given += [Operand("", x.transposed(*restored), order if x.is_dense else ()) for x in _operands(links)]
        if is_forward:
            bands = dims.minimum(flops // _LEAST_FLOPS, dims.maximum(pixels // _BAND_PIXELS, 2), _MOST_BANDS)
            bands = dims.maximum(bands, 1)
            height = dims.maximum(dims.ceildiv(window.output[0], bands), 1)
            launch = onednn_convolution.launch(tuple(given), images, window, height, flops // bands // _FLOPS_PER_CYCLE)
        else:
            launch = onednn_images.launch(tuple(given), images, window, flops // _FLOPS_PER_CYCLE)
        kind = "convolution" if is_forward else "deconvolution"
        operation = Operation(kind, strides=window.strides, dilations=window.dilations)
        _launch(node, builder, launch, _with_weights(operation, weights, builder), given, links, images * flops)


def _filters(node: Node, builder: Builder) -> Operand:
    """Return the weights as `[group, output, input, *taps]`, with no first axis if there is one group."""
    w, groups = builder.ordered(node.inputs[1]), node.attributes["group"]
    if groups > 1:
        w = _shaped(w, groups, w.shape[0] // groups, *w.shape[1:])
    order = list(range(w.rank))
    if node.op is ops.ConvTranspose:
        first = int(groups > 1)
        order[first : first + 2] = first + 1, first
    return Operand("weights", w.transposed(*order), tuple(order))


@lowering(ops.MatMul, unless=_PRODUCT, fuses=True, backends=("onednn",))
def _matmul(node: Node, builder: Builder) -> None:
    left, right = operands(node)[:2]
    a, b, out = builder.ordered(left), builder.ordered(right), builder.destination()
    if right.rank == 1:
        b, out = with_axis(b, -1), out.viewed(lambda t: with_axis(t, -1))
    if left.rank == 1:
        a, out = with_axis(a, -2), out.viewed(lambda t: with_axis(t, -2))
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
        operation = _with_weights(Operation("matmul"), right if is_shared else None, builder)
        _launch(node, builder, launch, operation, given, links, 2 * y.size * depth, len(batch))


@lowering(ops.Softmax, unless=_PRODUCT, backends=("onednn",))
def _softmax(node: Node, builder: Builder) -> None:
    order = memory_order(builder.peek(node.inputs[0]))
    x, y = builder.ordered(node.inputs[0], order), builder.write(node.output, order)
    sizes, axis = y.transposed(*order).shape, order.index(node.attributes["axis"] % y.rank)
    inner = dims.prod(sizes[axis + 1 :])
    shape = (dims.prod(sizes[:axis]), sizes[axis], *([] if inner == 1 else [inner]))
    given = [Operand("src", _shaped(x, *shape)), Operand("dst", _shaped(y, *shape))]
    _launch(node, builder, _in_even_bands(given), Operation("softmax"), given, [], 4 * y.size)
    fibres, (y,) = Fibres.arrange([y], [node.attributes["axis"] % y.rank])
    builder.launch(spread_nan.launch(y, fibres))  # oneDNN leaves zeros beside a NaN


def _map(node: Node, builder: Builder, out: Destination) -> bool:
    """Take a formula that is one primitive with its post-ops, and say whether it was."""
    out = out.transposed(*memory_order(out.y)).coalesced()
    first = next(term for term in out.terms if isinstance(term, Call))
    if out.y.rank > _MOST_AXES or out.y.size == 0 or any(x.dtype is not f32 for x in out.tensors):
        return False
    for start in first.arguments:
        if start is None or not isinstance(load := out.terms[start], Load) or not out.operands[load.operand].is_dense:
            continue
        links = chain(out, start, is_compact)
        if not links or links[-1].term != len(out.terms) - 1:
            continue
        head, *rest = links
        if rest and not (head.function.is_binary and all(map(is_usual, _operands(rest)))):
            continue
        given = [Operand("src", out.operands[load.operand]), *(Operand("src_1", x) for x in _operands([head]))]
        given += [Operand("dst", out.y), *(Operand("", x) for x in _operands(rest))]
        operation = Operation("binary" if head.function.is_binary else "eltwise", function=head.function)
        builder.draft.in_place[:] = [pair for pair in builder.draft.in_place if pair[0] == given[0].tensor.base]
        _launch(node, builder, _in_even_bands(given), operation, given, rest, out.y.size * len(links))
        return True
    return False


MAPS["onednn"] = _map


def _has_kernel(node: Node) -> str | None:
    return "it has a kernel of ours" if isinstance(choose(node, "jit"), Lowering) else None


def _missing(node: Node) -> str | None:
    return status().problem


def _no_amx(node: Node) -> str | None:
    """An obstacle: oneDNN would not multiply it in AMX's tiles, which our kernels never use."""
    fills_tiles = node.attributes.get("group", 1) == 1
    return None if target().has("amx-bf16") and fills_tiles and _has_kernel(node) else "AMX does not apply"


def _for_bf16(emit: Callable[[Node, Builder], None]) -> Callable[[Node, Builder], None]:
    def emit_either(node: Node, builder: Builder) -> None:
        ours = choose(node, "jit")
        assert isinstance(ours, Lowering) and ours.fuses
        (emit if builder.halves and status() else ours.emit)(node, builder)

    return emit_either


lowering(ops.ConvTranspose, unless=(_has_kernel, *_CONVOLUTION, _missing), fuses=True, backends=("auto",))(_convolution)
lowering(ops.Conv, unless=(_no_amx, *_CONVOLUTION), fuses=True, backends=("auto",))(_for_bf16(_convolution))
lowering(ops.MatMul, unless=(_no_amx, *_PRODUCT), fuses=True, backends=("auto",))(_for_bf16(_matmul))


@contextmanager
def _fused(out: Destination, builder: Builder, post_ops: bool = True) -> Iterator[tuple[Tensor, list[Link]]]:
    """Give where a primitive is to write, and its post-ops. Afterwards, launch what is left of the formula."""
    start = out.terms.index(Stored())
    links = chain(out, start, is_usual) if post_ops else []
    y = out.y if out.y.dtype is f32 else builder.temporary(f32, *out.shape)
    yield y, links
    if (links[-1].term if links else start) != len(out.terms) - 1:
        builder.launch(evaluate(remainder(out, links, y)), f"{builder.draft.detail}, then a map")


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


def _with_weights(operation: Operation, weights: Value | None, builder: Builder) -> Operation:
    """Say what is known of the weights, if all tasks have the same, and how precisely to multiply by them."""
    precision = "bf16" if builder.halves else "f32"
    return replace(operation, constant_weights=bool(weights and weights.constant is not None), precision=precision)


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
        threads=builder.shared.threads,
    )
    site = Site(operation, tuple(value.name for value in node.inputs if value is not None))
    functions = filter(None, (operation.function, *operation.post_ops))
    applied = ["relu" if function == RELU else function.algorithm.partition("_")[2] for function in functions]
    detail = f"oneDNN {operation.kind}" + " in bf16" * (operation.precision == "bf16")
    builder.draft.engine = "onednn"
    builder.launch(bound(launch, site), detail + (f" with {', '.join(applied)}" if applied else ""), flops)
