"""Recipes in which values share memory, or tempt the compiler to let them."""

from generator import recipes
from generator.builder import is_static
from generator.recipes import ANY, activation, replaced, resized

END = 2**62


def sliced(b, x, axis, start, end, step=1):
    size = resized(b, x.shape[axis], lambda n: len(range(n)[start:end:step]))
    bounds = (b.ints([number]) for number in (start, end, axis, step))
    return b.node("Slice", x, *bounds, shape=replaced(x.shape, axis, size))


def flipped(b, x, axis):
    return b.node("Slice", x, *(b.ints([number]) for number in (-1, -END, axis, -1)))


def joined(b, parts, axis):
    sizes = [part.shape[axis] for part in parts]
    size = sum(sizes) if is_static(*sizes) else b.derived(sum(map(b.bound, sizes)))
    return b.node("Concat", *parts, axis=axis, shape=replaced(parts[0].shape, axis, size))


def computed(b, x):
    """Return a cheap function of `x`, which has storage of its own."""
    return b.choose(
        lambda: b.node(b.choose("Relu", "Neg", "Abs"), x),
        lambda: b.node(b.choose("Add", "Mul"), x, b.partner(x)),
        lambda: activation(b, x),
    )()


def reused(b):
    """Read one value several times in a node, also through views that meet its elements in another order."""
    x = b.pick(rank=1)
    x = computed(b, x) if b.chance(0.7) else x
    views = [lambda: x, lambda: flipped(b, x, b.axis(x))]
    if x.rank >= 2 and x.shape[-1] == x.shape[-2]:
        views.append(lambda: recipes.transpose(b, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    if is_static(x.shape[-1]) and x.shape[-1]:
        views.append(lambda: sliced(b, x, -1, 0, 1))
    if x.rank >= 2 and b.chance(0.2):
        mirrored = recipes.transpose(b, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return [x, b.node("MatMul", x, mirrored, shape=(*x.shape[:-1], x.shape[-2]))]
    y = x
    for _ in range(b.between(1, 3)):
        y = b.node(b.choose("Add", "Sub", "Mul", "Max"), *b.random.sample([y, b.choose(*views)()], 2), shape=x.shape)
    return [x, y]


def views_of_views(b):
    stages = [b.pick(ANY, rank=2)]
    for _ in range(b.between(2, 4)):
        view = b.choose(recipes.slicing, recipes.slicing, recipes.transpose, recipes.reshape, recipes.split)
        stages.append(b.on(stages[-1], view))
    return stages[1:]


def own_slices(b):
    """Join a value with slices of itself, as circular and mirrored padding do."""
    x = b.on(b.pick(rank=1), recipes.matmul) if b.chance(0.2) else computed(b, b.pick(rank=1))
    axis = b.choose(*(axis for axis, size in enumerate(x.shape) if b.bound(size) >= 8 or axis == x.rank - 1))
    pieces = (
        lambda: sliced(b, x, axis, -b.choose(1, 2, 8), END),
        lambda: sliced(b, x, axis, 0, b.choose(1, 2, 8)),
        lambda: sliced(b, x, axis, 1, END, 2),
        lambda: flipped(b, x, axis),
        lambda: computed(b, x),
    )
    parts = [x] * b.choose(0, 1, 1, 1, 2) + [b.choose(*pieces)() for _ in range(b.between(1, 2))]
    return [x, joined(b, b.random.sample(parts, len(parts)), axis)]


def nested_concats(b):
    """Join joined values, with parts that belong to several results and are read again afterwards."""
    x = b.pick(rank=1)
    axis, pool = b.axis(x), [computed(b, x) for _ in range(b.between(2, 3))]
    for _ in range(b.between(2, 3)):
        pool.append(joined(b, b.random.sample([pool[-1], b.choose(x, *pool)], 2), axis))
    return [*pool, computed(b, b.choose(*pool))]


def joined_layers(b):
    """Join the results of layers, each of which may write its part in place."""
    x = b.input((b.choose(1, 2, "n"), b.choose(8, 16), b.choose(3, 8, "s"), b.choose(3, 8)))
    b.at_least(1, x.shape[2])
    channels, same = x.shape[1], {"kernel_shape": [3, 3], "pads": [1] * 4}

    def convolved(op):
        shape = (channels, channels, 3, 3)
        return b.node(op, x, b.input(shape) if b.chance(0.4) else b.weight(shape, scale=0.1), **same)

    layers = (
        lambda: convolved("Conv"),
        lambda: convolved("ConvTranspose"),
        lambda: b.node(b.choose("MaxPool", "AveragePool"), x, **same),
        lambda: b.node("MatMul", x, b.weight((x.shape[3], x.shape[3]))),
        lambda: b.node("Softmax", x, axis=-1),
    )
    layer = b.choose(*layers)()
    parts = [computed(b, layer) if b.chance(0.3) else layer, b.choose(lambda: computed(b, x), lambda: x)()]
    return [*parts[:1], joined(b, b.random.sample(parts, 2), b.choose(1, 1, 1, 0, 2, 3))]


RECIPES = (reused, reused, views_of_views, own_slices, own_slices, nested_concats, joined_layers)
