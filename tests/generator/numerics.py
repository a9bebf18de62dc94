"""Recipes that rely on the promise about numbers."""

from generator import recipes
from generator.awkward import LOWEST
from generator.builder import code, is_static
from generator.recipes import activation, reduced


def matrix(b, dtype="float32"):
    return b.input((b.choose("n", "n", 7), b.choose(4, 33, 64)), dtype)


def picture(b):
    x = b.input((b.choose(1, "n"), b.choose(8, 16), b.choose(6, "s"), 9))
    b.at_least(1, x.shape[2])
    return x


def layer(b, x, pattern):
    """Return a product that is wide enough for every fast kernel."""
    if x.rank == 4:
        w = b.patterned((b.choose(16, 32), x.shape[1], 3, 3), pattern, x.dtype, 0.1)
        return b.node("Conv", x, w, pads=[1] * 4, shape=(x.shape[0], w.shape[0], *x.shape[2:]))
    w = b.patterned((x.shape[-1], b.choose(4, 32, 64)), pattern, x.dtype, 0.2)
    return b.node("MatMul", x, w, shape=(*x.shape[:-1], w.shape[1]))


def source(b):
    """Return raw data or, now and then, what a layer has made of it."""
    x = b.choose(matrix, picture)(b)
    return b.node("Relu", layer(b, x, b.choose("dense", "whole"))) if b.chance(0.15) else x


def wide_layer(b, x=None):
    y = layer(b, x or source(b), b.choose("dense", "dense", "ignoring", "ignoring", "sparse", "select", "whole"))
    return [y, b.node("Relu", y)] if b.chance(0.4) else y


def stepped(b, y):
    """Return a function of `y` that jumps at whole numbers or halves."""
    op = b.choose("Floor", "Floor", "Ceil", "Round", "Sign", "Equal", "Less", "Greater", "Cast")
    if op == "Cast":
        return b.node(op, y, to=code("int64"), dtype="int64")
    if op in ("Equal", "Less", "Greater"):
        return b.node(op, y, b.constant(b.choose(0, 1, 2), y.dtype), dtype="bool")
    return b.node(op, y)


def exact_steps(b, x=None):
    """Count or select, scale by a number whose reciprocal rounds, and take a step."""
    y = layer(b, x or source(b), b.choose("whole", "ones", "select")) if x or b.chance(0.75) else b.pick()
    for _ in range(b.choose(0, 1, 1, 2)):
        op, number = b.choose(("Div", b.unit), ("Div", b.unit), ("Mul", 1 / b.unit), ("Mul", 0.1), ("Sub", 1))
        y = b.node(op, y, b.constant(number, y.dtype))
    return stepped(b, y)


def cancelling(b):
    """Subtract products that are equal once rounded, as a variance does, and go on to where a residue would show."""
    x = b.input((b.size(), b.size(), b.choose(1, 2, "s"))) if b.chance() else b.pick(rank=1)
    if b.chance():
        b.at_least(1, x.shape[-1])
        mean, power = (reduced(b, "ReduceMean", y, [-1]) for y in (x, b.node("Mul", x, x)))
        rest = b.node("Sub", power, b.node("Mul", mean, mean))
    else:
        size = b.node("Abs", x)
        rest = b.node("Sub", b.node("Mul", x, x), b.node("Mul", size, size))
    op = b.choose("Sqrt", "Sqrt", "Log", "Div", "step")
    if op == "Div":
        return b.node(op, b.constant(1, "f"), b.node("Add", rest, b.constant(1e-9, "f")), shape=rest.shape)
    return stepped(b, rest) if op == "step" else b.node(op, rest)


def replaced_values(b):
    """Take out NaNs, or whatever a mask excludes, ahead of a layer."""
    x, zero = source(b), b.constant(0, "f")
    dropped = b.node("IsNaN", x, dtype="bool") if b.chance() else b.input(x.shape[b.between(0, 1) :], "bool")
    kept = b.node("Where", dropped, zero, x, shape=x.shape, dtype=x.dtype)
    return [kept, layer(b, kept, "dense")] if b.chance() else kept


def masked_attention(b):
    """Spell attention with its masks as fills, as sums, or as both."""
    batch, heads, depth = b.choose(1, "n"), b.choose(1, 2), b.choose(4, 8)
    queries, keys = b.choose("m", "s"), b.choose("s", "s", 70)
    b.at_least(1, keys)
    q, k, v = (b.input((batch, heads, length, depth)) for length in (queries, keys, keys))
    scores = b.node("MatMul", q, recipes.transpose(b, k, (0, 1, 3, 2)), shape=(batch, heads, queries, keys))
    for step in b.random.sample(("scale", "fill", "fill", "add"), b.between(1, 3)):
        if step == "scale":
            scores = b.node(b.choose("Mul", "Div"), scores, b.constant(depth**0.5, "f"))
            continue
        mask = b.input(b.choose((batch, 1, 1, keys), (batch, 1, queries, 1), (queries, keys)), "bool")
        low = b.constant(b.choose(LOWEST, LOWEST, -float("inf"), -1e30, -1e9, -1e4), "f")
        if step == "add":
            scores = b.node("Add", scores, b.node("Where", mask, b.constant(0, "f"), low, dtype="float32"))
        else:
            scores = b.node("Where", mask, *b.random.sample([scores, low], 2), shape=scores.shape, dtype="float32")
    weights = b.node("Softmax", scores, axis=-1)
    if b.chance(0.2):
        dead = b.node("IsNaN", weights, dtype="bool")
        weights = b.node("Where", dead, b.constant(0, "f"), weights, dtype="float32")
    return b.node("MatMul", weights, v, shape=q.shape)


def half_layer(b):
    """Scale a float16 layer by what its weights could not hold, although its results can."""
    if b.chance(0.25):
        return exact_steps(b, matrix(b, "float16"))
    x = b.pick(rank=2, where=lambda x: x.rank == 2 and is_static(x.shape[1]) and x.shape[1]) if b.chance(0.2) else None
    x = b.node("Cast", x, to=code("float16"), dtype="float16") if x else matrix(b, "float16")
    w = b.constant(b.data((x.shape[1], 32), "float16", b.choose(0.01, 0.2)))
    y = b.node("MatMul", x, w, shape=(x.shape[0], 32))
    y = b.node("Mul", y, b.constant((abs(b.data(32)) + 0.5) * b.choose(1e-6, 1e-5, 1, 30), "float16"))
    y = b.node(b.choose("Relu", "Tanh"), y) if b.chance(0.3) else y
    return [y, b.node("Cast", y, to=code("float32"), dtype="float32")]


RECIPES = (wide_layer, wide_layer, exact_steps, exact_steps, cancelling, replaced_values, masked_attention, half_layer)


def per_sample_layers(b):
    """Make the whole model one whose first axis, "n", only counts samples."""
    x = b.input(b.choose(("n", b.choose(33, 64)), ("n", b.choose(16, 64), 6, 6)))
    y = layer(b, x, "dense")
    if b.chance():
        y = activation(b, y)
    if b.chance(0.3):
        y = b.choose(
            lambda: layer(b, y, "dense"),
            lambda: b.node("Softmax", y, axis=-1),
            lambda: reduced(b, "ReduceMean", y, list(range(1, y.rank))),
        )()
    return y


def deep_product(b):
    """Make the whole model one long sum."""
    x = b.input((8, b.choose(512, 4096)))
    return b.node("MatMul", x, b.constant(b.data((x.shape[1], 32), scale=0.02)), shape=(8, 32))
