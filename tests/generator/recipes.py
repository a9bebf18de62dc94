"""Ways to grow a random model. Each takes the `Builder`, adds a few nodes, and returns the new values."""

import math

import numpy as np

from generator.builder import Tensor, code, is_static, require

RECIPES = []
INTEGERS = ("int32", "int64")
NUMBERS = ("float32", *INTEGERS)
ANY = ()


def recipe(weight):
    def register(function):
        RECIPES.extend([function] * weight)
        return function

    return register


def replaced(shape, axis, *sizes):
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def resized(b, size, rule):
    """Return the size that `rule`, which never falls, makes of `size`."""
    return rule(size) if is_static(size) else b.derived(max(rule(b.bound(size)), 0))


def activation(b, x):
    newer = [op for op, since in (("HardSwish", 14), ("Mish", 18), ("Gelu", 20)) if b.opset >= since]
    op = b.choose("Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "Elu", "HardSigmoid", "Softplus", "Clip", *newer)
    if op == "Clip":
        return b.node(op, x, b.constant(-0.5, "f") if b.chance() else None, b.constant(1.5, "f"))
    return b.node(op, x)


def epilogue(b, y):
    """Follow a product with what fusion looks for, and return every stage."""
    stages = [y]
    for _ in range(b.between(0, 3)):
        y = activation(b, y) if b.chance(0.4) else b.node(b.choose("Add", "Add", "Mul", "Sub"), y, b.partner(y))
        stages.append(y)
    return stages


@recipe(5)
def unary(b):
    x = b.pick()
    if b.chance(0.4):
        return activation(b, x)
    if b.chance(0.25):
        positive = b.node("Add", b.node("Abs", x), b.constant(0.5, "f"))
        return b.node(b.choose("Sqrt", "Log", "Reciprocal"), positive)
    return b.node(b.choose("Abs", "Neg", "Erf", "Exp", "Sin", "Cos", "Floor", "Ceil", "Round", "Sign", "Identity"), x)


@recipe(6)
def binary(b):
    x = b.pick(NUMBERS)
    op = b.choose(
        "Add", "Add", "Sub", "Mul", "Mul", "Div", *(("Max", "Min", "Pow") if x.dtype == "float32" else ["Mod"])
    )
    if op == "Pow":
        return b.node(op, x, b.constant(b.choose(1, 2, 3), "f"))
    if op in ("Div", "Mod"):
        return b.node(op, x, b.node("Add", b.node("Abs", b.weight(x.shape[-1:], x.dtype)), b.constant(2, x.dtype)))
    if b.chance(0.2):  # each side stretches the other
        shape = [b.size() if size == 1 else size for size in (1, *x.shape)]
        other = b.weight([new if old == 1 else 1 for old, new in zip((1, *x.shape), shape)], x.dtype)
        return b.node(op, x, other, shape=shape)
    return b.node(op, *b.random.sample([x, b.partner(x)], 2), shape=x.shape)


@recipe(2)
def select(b):
    x = b.pick(NUMBERS)
    mask = b.node(b.choose("Less", "Greater", "Equal"), x, b.partner(x), dtype="bool")
    if b.chance():
        mask = b.node(b.choose("And", "Or", "Xor"), b.node("Not", mask), b.partner(mask))
    return [mask, b.node("Where", mask, b.partner(x), x, dtype=x.dtype)]


@recipe(2)
def cast(b):
    x, to = b.pick(ANY), b.choose("float32", "float32", "float32", "float64", "bool", *INTEGERS)
    if x.dtype.startswith("float") and to in INTEGERS:  # out of range, the result is undefined
        x = b.node("Mul", b.node("Tanh", b.node("Cast", x, to=1, dtype="float32")), b.constant(7.5, "f"))
    return b.node("Cast", x, to=code(to), dtype=to)


@recipe(5)
def matmul(b):
    x, n = b.pick(rank=1), b.choose(b.size(0.1), b.size(0.1), 64, 70)
    k, scale = x.shape[-1], b.bound(x.shape[-1] or 1) ** -0.5
    if x.rank == 2 and b.chance():
        flip, y = b.between(0, 1), Tensor("", (x.shape[0], n))
        w = b.weight((n, k) if flip else (k, n), scale=scale)
        scales = {"alpha": b.choose(1.0, 0.5), "beta": b.choose(1.0, 2.0)}
        return epilogue(b, b.node("Gemm", x, w, b.partner(y), shape=y.shape, transB=flip, **scales))
    batch = [size if b.chance(0.7) else 1 for size in x.shape[:-2]] if b.chance(0.3) else []
    w = b.weight((*batch, k, n), scale=scale)
    return epilogue(b, b.node("MatMul", x, b.node("Tanh", w) if b.chance(0.15) else w, shape=(*x.shape[:-1], n)))


def window(b, x, dilates):
    """Return the attributes of a sliding window that fits `x`, and the spatial sizes of its result."""
    kernel = [b.choose(1, 2, 3, 3, 5) for _ in x.shape[2:]]
    strides = [b.choose(1, 1, 2, 3) for _ in kernel]
    if b.chance(0.2):
        b.at_least(1, *x.shape[2:])
        strides = list(map(min, strides, kernel))
        sizes = [resized(b, size, lambda n, s=s: -(-n // s)) for size, s in zip(x.shape[2:], strides)]
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": b.choose("SAME_UPPER", "SAME_LOWER")}, sizes
    dilations = [b.choose(1, 1, 1, 2) if dilates else 1 for _ in kernel]
    pads, sizes = [b.choose(0, k // 2, k // 2, k - 1) for k in kernel * 2], []
    for axis, (size, k, s, d) in enumerate(zip(x.shape[2:], kernel, strides, dilations)):
        reach = (k - 1) * d + 1 - pads[axis] - pads[axis + len(kernel)]
        b.at_least(max(reach, d), size)
        sizes.append(resized(b, size, lambda n, s=s, reach=reach: (n - reach) // s + 1))
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": pads,
        "dilations": dilations if dilates else None,
    }, sizes


def image(b):
    return b.pick(rank=3, where=lambda x: is_static(x.shape[1]) and x.shape[1] > 0)


@recipe(7)
def convolution(b):
    x = image(b)
    channels = x.shape[1]
    group = b.choose(1, 1, channels, b.choose(*(g for g in range(1, channels + 1) if channels % g == 0)))
    filters = group * (b.choose(1, 3, 8, 16, 17, 32) if group == 1 else b.choose(1, 1, 2))
    attributes, sizes = window(b, x, dilates=True)
    kernel, bias = attributes["kernel_shape"], [b.weight([filters])] if b.chance() else []
    op, shape = "Conv", (filters, channels // group, *kernel)
    if "pads" in attributes and b.chance(0.3):
        op, shape = "ConvTranspose", (channels, filters // group, *kernel)
        extra = attributes["output_padding"] = [b.between(0, s - 1) for s in attributes["strides"]]
        for axis, (size, k, s, d) in enumerate(
            zip(x.shape[2:], kernel, attributes["strides"], attributes["dilations"])
        ):
            rest = (k - 1) * d + 1 + extra[axis] - sum(attributes["pads"][axis :: len(kernel)])
            b.at_least(max(2 - rest, 1), size)
            sizes[axis] = resized(b, size, lambda n, s=s, rest=rest: (n - 1) * s + rest)
    w = b.weight(shape, scale=math.prod(shape[1:]) ** -0.5)
    y = b.node(op, x, w, *bias, shape=(x.shape[0], filters, *sizes), group=group, **attributes)
    return [y, *epilogue(b, batch_norm(b, y))] if b.chance(0.25) else epilogue(b, y)


@recipe(3)
def pool(b):
    x, op = image(b), b.choose("MaxPool", "AveragePool")
    if b.chance(0.25):
        b.at_least(1, *x.shape[2:])
        return b.node(f"Global{op}", x, shape=(*x.shape[:2], *[1] * (x.rank - 2)))
    attributes, sizes = window(b, x, dilates=op == "MaxPool")
    include = b.between(0, 1) if op == "AveragePool" else None
    return b.node(op, x, shape=(*x.shape[:2], *sizes), count_include_pad=include, **attributes)


@recipe(1)
def batch_norm(b, x=None):
    x = x or image(b)
    variance = b.constant(abs(b.data(x.shape[1])) + 0.5)
    return b.node("BatchNormalization", x, *(b.weight(x.shape[1:2]) for _ in range(3)), variance)


def reduced(b, op, x, axes, keep=1):
    gone = {axis % x.rank for axis in axes}
    shape = [1 if axis in gone else size for axis, size in enumerate(x.shape) if keep or axis not in gone]
    return b.on_axes(op, x, axes, 13 if op == "ReduceSum" else 18, shape=shape, keepdims=keep)


@recipe(2)
def layer_norm(b):
    x = b.pick(rank=1)
    axis = -1 if b.chance(0.7) else b.axis(x)
    b.at_least(1, *x.shape[axis:])
    gain, shift = b.weight(x.shape[axis:]), b.weight(x.shape[axis:])
    if b.opset >= 17 and b.chance(0.6):
        return b.node("LayerNormalization", x, gain, shift, axis=axis, epsilon=1e-2)
    centred = b.node("Sub", x, reduced(b, "ReduceMean", x, [axis]))
    variance = reduced(b, "ReduceMean", b.node("Pow", centred, b.constant(2, "f")), [axis])
    unit = b.node("Div", centred, b.node("Sqrt", b.node("Add", variance, b.constant(1e-2, "f"))))
    return [centred, b.node("Add", b.node("Mul", unit, gain), shift)]


@recipe(2)
def softmax(b):
    x = b.pick(rank=1)
    return b.node(b.choose("Softmax", "Softmax", "LogSoftmax"), x, axis=b.axis(x))


@recipe(3)
def reduction(b):
    x = b.pick(NUMBERS, rank=1)
    axes = b.random.sample(range(x.rank), b.between(1, x.rank))
    op = b.choose(
        "Sum", "Max", "Min", "ArgMax", "ArgMin", *(("Mean", "L2", "LogSumExp") if x.dtype == "float32" else ())
    )
    if op not in ("Sum", "L2"):
        b.at_least(1, *(x.shape[axis] for axis in axes))
    if op.startswith("Arg"):
        require(x.dtype != "int64")
        return b.node(op, x, axis=axes[0], shape=replaced(x.shape, axes[0], 1), dtype="int64")
    return reduced(b, f"Reduce{op}", x, axes, b.between(0, 1))


@recipe(3)
def transpose(b, x=None, perm=None):
    x = x or b.pick(ANY, rank=2)
    perm = perm or b.random.sample(range(x.rank), x.rank)
    return b.node("Transpose", x, perm=perm, shape=[x.shape[axis] for axis in perm])


@recipe(3)
def reshape(b):
    """Merge two axes, with the target worked out from the shape as exporters do it, or add an axis."""
    x = b.pick(ANY, rank=1)
    axis = b.between(0, x.rank - 1)
    if axis == x.rank - 1:
        axis = b.between(0, x.rank)
        return b.on_axes("Unsqueeze", x, [axis], 13, shape=(*x.shape[:axis], 1, *x.shape[axis:]))
    if b.opset < 14:
        b.at_least(1, *x.shape)
    shape = b.node("Shape", x, shape=[x.rank], dtype="int64")
    sizes = [b.node("Gather", shape, b.ints([index]), shape=[1]) for index in range(x.rank)]
    pair = x.shape[axis : axis + 2]
    merged = math.prod(pair) if is_static(*pair) else b.derived(math.prod(map(b.bound, pair)))
    sizes[axis : axis + 2] = [b.node("Mul", *sizes[axis : axis + 2])]
    target = b.node("Concat", *sizes, axis=0, shape=[x.rank - 1])
    result = (*x.shape[:axis], merged, *x.shape[axis + 2 :])
    return b.node("Reshape", x, target, shape=result, allowzero=1 if b.opset >= 14 else None)


@recipe(2)
def slicing(b):
    x = b.pick(ANY, rank=1)
    axis, step = b.axis(x), b.choose(1, 1, 2, 3, -1, -2)
    start, end = (b.choose(0, 1, -3), b.choose(-1, 4, 2**62)) if step > 0 else (b.choose(-1, 3), b.choose(0, -(2**62)))
    size = x.shape[axis]
    size = len(range(size)[start:end:step]) if is_static(size) else b.derived(b.bound(size))
    bounds = (b.ints([number]) for number in (start, end, axis, step))
    return b.node("Slice", x, *bounds, shape=replaced(x.shape, axis, size))


@recipe(2)
def concat(b):
    x = b.pick(ANY, rank=1)
    axis, extra = b.axis(x), b.choose(1, 3, 8)
    parts = [x] * b.between(1, 2) + [b.weight(replaced(x.shape, axis, extra), x.dtype)]
    size = resized(b, x.shape[axis], lambda n: n * (len(parts) - 1) + extra)
    return b.node("Concat", *b.random.sample(parts, len(parts)), axis=axis, shape=replaced(x.shape, axis, size))


@recipe(1)
def split(b):
    x = b.pick(ANY, rank=1)
    axis = b.axis(x)
    require(is_static(x.shape[axis]) and x.shape[axis] > 1)
    first = b.between(1, x.shape[axis] - 1)
    sizes = [first, x.shape[axis] - first]
    types = [(replaced(x.shape, axis, size), x.dtype) for size in sizes]
    if b.opset >= 13:
        return b.several("Split", [x, b.ints(sizes)], types, axis=axis)
    return b.several("Split", [x], types, axis=axis, split=sizes)


@recipe(2)
def pad(b):
    x, mode = b.pick(NUMBERS, rank=1), b.choose("constant", "constant", "edge", "reflect", "wrap")
    require(mode != "wrap" or b.opset >= 19)
    pads = [b.choose(0, 0, 1, 2) for _ in x.shape * 2]
    for axis, size in enumerate(x.shape if mode != "constant" else ()):
        b.at_least(1 + max(pads[axis :: x.rank]) * (mode == "reflect"), size)
    if mode == "constant" and b.chance(0.3):
        pads[axis := b.between(0, 2 * x.rank - 1)] = -1
        b.at_least(1, x.shape[axis % x.rank])
    grown = [sum(pads[axis :: x.rank]) for axis in range(x.rank)]
    shape = [resized(b, size, lambda n, more=more: n + more) if more else size for size, more in zip(x.shape, grown)]
    return b.node("Pad", x, b.ints(pads), b.constant(b.choose(0, 3), x.dtype), mode=mode, shape=shape)


@recipe(2)
def repeat(b):
    x = b.pick(ANY, rank=1)
    if b.chance():
        shape = [b.choose(1, 3, 8) if size == 1 else size for size in (1, *x.shape)]
        return b.node("Expand", x, b.ints([size if is_static(size) else 1 for size in shape]), shape=shape)
    axis = b.axis(x)
    shape = replaced(x.shape, axis, resized(b, x.shape[axis], lambda n: 2 * n))
    return b.node("Tile", x, b.ints(replaced([1] * x.rank, axis, 2)), shape=shape)


@recipe(4)
def indexing(b):
    x = b.pick(ANY, rank=1)
    op = b.choose("Gather", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
    axis = 0 if op.endswith("ND") else b.axis(x)
    reach = x.shape[axis] if is_static(x.shape[axis]) else 2
    b.at_least(max(reach, 1), x.shape[axis])
    if op == "Gather":
        indices = b.ints(b.numbers.integers(-reach, reach, b.choose((), (1,), (5,), (2, 3))))
        return b.node(op, x, indices, axis=axis, shape=replaced(x.shape, axis, *indices.shape))
    distinct = b.numbers.permutation(reach)[: b.between(1, reach)]
    shape = replaced(x.shape, axis, len(distinct))
    updates = [b.weight(shape, x.dtype)] if op.startswith("Scatter") else []
    if op.endswith("ND"):
        return b.node(op, x, b.ints(distinct[:, None]), *updates, shape=x.shape if updates else shape)
    require(is_static(*shape))
    indices = b.ints(np.broadcast_to(distinct.reshape(replaced([1] * x.rank, axis, -1)), shape))
    return b.node(op, x, indices, *updates, axis=axis, shape=x.shape if updates else shape)


@recipe(2)
def resize(b):
    x = b.pick(rank=4, where=lambda x: x.rank == 4)
    b.at_least(2, *x.shape[2:])
    b.at_least(1, *x.shape[:2])
    scales = [b.choose(0.5, 1, 1.5, 2, 2) for _ in range(2)]
    sizes = [resized(b, size, lambda n, s=s: int(n * s)) for size, s in zip(x.shape[2:], scales)]
    mode = b.choose("nearest", "linear", "cubic")
    places = b.choose("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    inputs = (x, b.constant([], "f"), b.constant([1, 1, *scales], "f"))
    return b.node("Resize", *inputs, mode=mode, coordinate_transformation_mode=places, shape=(*x.shape[:2], *sizes))


@recipe(3)
def scan_or_search(b):
    x, op = b.pick(NUMBERS, rank=1), b.choose("CumSum", "TopK", "NonZero")
    axis, k = b.axis(x), b.between(1, 3)
    if op == "CumSum":
        return b.node(op, x, b.ints(axis), exclusive=b.between(0, 1), reverse=b.between(0, 1))
    if op == "NonZero":
        mask = b.node("Greater", x, b.constant(0, x.dtype), dtype="bool")
        found = b.derived(math.prod(map(b.bound, x.shape)))
        return b.node(op, mask, shape=(x.rank, found), dtype="int64")
    b.at_least(k, x.shape[axis])
    types = [(replaced(x.shape, axis, k), dtype) for dtype in (x.dtype, "int64")]
    return b.several(op, [x, b.ints([k])], types, axis=axis, largest=b.between(0, 1))


@recipe(3)
def sized_by_data(b):
    """Cut, pad or repeat by a number from 0 to 3 that only a run knows."""
    x, op = b.pick(ANY, rank=1), b.choose("Slice", "Pad", "Tile", "Expand", "Range", "Compress")
    axis = b.between(0, x.rank - 1)
    most = b.bound(x.shape[axis])

    def grown(bound):
        return replaced(x.shape, axis, b.derived(bound))

    if op == "Compress":
        return b.node(op, x, b.input([x.shape[axis]], "bool"), axis=axis, shape=grown(most))
    count = b.node("Mod", b.input([1], "int64"), b.ints([4]))

    def listed(filler, length, place):
        before, after = (b.ints([filler] * n) for n in (place, length - place - 1))
        return b.node("Concat", before, count, after, axis=0, shape=[length])

    if op == "Slice":
        start = b.choose(count, b.ints([0]), b.node("Neg", count))
        return b.node(op, x, start, b.choose(count, b.ints([-1]), b.ints([2**62])), b.ints([axis]), shape=grown(most))
    if op == "Pad":
        require(x.dtype != "bool")
        return b.node(op, x, listed(0, 2 * x.rank, axis + b.choose(0, x.rank)), shape=grown(most + 3))
    if op == "Tile":
        return b.node(op, x, listed(1, x.rank, axis), shape=grown(3 * most))
    if op == "Expand":
        return b.node(op, x, listed(1, x.rank + 1, 0), shape=(b.derived(3), *x.shape))
    return b.node(op, b.ints(0), b.node("Gather", count, b.ints(0), shape=()), b.ints(1), shape=[b.derived(3)])


@recipe(1)
def image_norm(b):
    x = image(b)
    b.at_least(1, *x.shape)
    inputs = (x, b.weight(x.shape[1:2]), b.weight(x.shape[1:2]))
    if b.opset >= 21 and b.chance():
        groups = b.choose(*(g for g in range(1, x.shape[1] + 1) if x.shape[1] % g == 0))
        return b.node("GroupNormalization", *inputs, num_groups=groups, epsilon=1e-2)
    return b.node("InstanceNormalization", *inputs, epsilon=1e-2)


@recipe(1)
def einsum(b):
    x = b.pick(rank=2)
    require(b.opset >= 12)
    sizes = dict(zip("abcde", x.shape), z=b.size())
    own = list(sizes)[:-1]
    other = b.random.sample([*b.random.sample(own, b.between(1, 2)), "z"], 2)
    result = [label for label in b.random.sample([*own, "z"], x.rank + 1) if label in own + other and b.chance(0.7)]
    equation = f"{''.join(own)},{''.join(other)}->{''.join(result)}"
    weight = b.weight([sizes[label] for label in other], scale=0.2)
    return b.node("Einsum", x, weight, equation=equation, shape=[sizes[label] for label in result])


@recipe(2)
def recurrent(b):
    x = b.pick(rank=3, where=lambda x: x.rank == 3 and is_static(x.shape[2]))
    b.at_least(1, *x.shape)
    (steps, batch, width), hidden = x.shape, b.choose(1, 4, 9, 16)
    op, gates = b.choose(("LSTM", 4), ("GRU", 3))
    direction, ways = b.choose(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    w, r = (b.constant(b.data((ways, gates * hidden, n), scale=n**-0.5)) for n in (width, hidden))
    bias, start = b.weight((ways, 2 * gates * hidden)), b.weight((ways, batch, hidden)) if b.chance() else None
    types = [((steps, ways, batch, hidden), x.dtype), ((ways, batch, hidden), x.dtype)]
    reset = b.between(0, 1) if op == "GRU" else None
    inputs = [x, w, r, bias, None, start]
    return b.several(op, inputs, types, hidden_size=hidden, direction=direction, linear_before_reset=reset)


@recipe(3)
def attention(b):
    x = b.pick(rank=3, where=lambda x: x.rank == 3 and is_static(x.shape[2]))
    b.at_least(1, *x.shape)
    (batch, length, width), heads, depth = x.shape, b.choose(1, 2, 3), b.choose(4, 8, 20)

    def projected(*perm):
        y = b.node(
            "MatMul", x, b.weight((width, heads * depth), scale=width**-0.5), shape=(batch, length, heads * depth)
        )
        return transpose(
            b, b.node("Reshape", y, b.ints([0, 0, heads, depth]), shape=(batch, length, heads, depth)), perm
        )

    q, k, v = projected(0, 2, 1, 3), projected(0, 2, 3, 1), projected(0, 2, 1, 3)
    scores = b.node("MatMul", q, k, shape=(batch, heads, length, length))
    scores = b.node("Div", scores, b.constant(depth**0.5, "f"))
    weights = b.node("Softmax", b.node("Add", scores, b.partner(scores)) if b.chance() else scores, axis=-1)
    mixed = transpose(b, b.node("MatMul", weights, v, shape=q.shape), (0, 2, 1, 3))
    return [weights, b.node("Reshape", mixed, b.ints([0, 0, heads * depth]), shape=(batch, length, heads * depth))]


@recipe(1)
def branch(b):
    x = b.pick(rank=1)
    total = reduced(b, "ReduceSum", x, list(range(x.rank)), keep=0)
    condition = b.node("Greater", total, b.constant(0.25, "f"), dtype="bool")
    then = b.region([], lambda: [activation(b, x)])
    otherwise = b.region([], lambda: [b.node("Mul", x, b.partner(x))])
    return b.node("If", condition, then_branch=then, else_branch=otherwise, shape=x.shape, dtype=x.dtype)


@recipe(1)
def loop(b):
    x, trips = b.pick(), b.between(1, 4)
    count, going = Tensor(b.name("i"), (), "int64"), Tensor(b.name("go"), (), "bool")
    state = Tensor(b.name("state"), x.shape)

    def body():
        step = b.node("Add", b.node("Mul", state, b.partner(x)), b.node("Cast", count, to=1, dtype="float32"))
        return [b.node("Identity", going), b.node("Tanh", step), b.node("Sub", state, x)]

    types = [(x.shape, x.dtype), ((trips, *x.shape), x.dtype)]
    return b.several("Loop", [b.ints(trips), b.constant(True), x], types, body=b.region([count, going, state], body))
