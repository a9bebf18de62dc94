import operator
import pickle
import random

import pytest

from glassine import dims

n, m = dims.symbol("n"), dims.symbol("m")

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (lambda a, b: a // dims.maximum(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: a // dims.minimum(b, -2), lambda a, b: a // min(b, -2)),
    (lambda a, b: a % (b * b + 1), lambda a, b: a % (b * b + 1)),
    (dims.minimum, min),
    (dims.maximum, max),
    (lambda a, b: dims.if_zero(a, b, a + 1), lambda a, b: a + 1 if a else b),
]
POINTS = [(a, b) for a in (0, 1, 2, 7, 64) for b in (0, 1, 3, 10)]


def random_size(rng, depth):
    """Return an expression, and its value at each of the points as plain integers compute it."""
    if not depth or rng.random() < 0.2:
        number = rng.randint(-3, 8)
        return rng.choice([(n, [a for a, _ in POINTS]), (m, [b for _, b in POINTS]), (number, [number] * len(POINTS))])
    symbolic, plain = rng.choice(OPERATIONS)
    (a, left), (b, right) = random_size(rng, depth - 1), random_size(rng, depth - 1)
    return symbolic(a, b), list(map(plain, left, right))


@pytest.mark.parametrize("seed", range(5))
def test_simplification_bounds_and_comparisons_agree_with_integers(seed):
    rng = random.Random(seed)
    for _ in range(150):
        (size, expected), (other, others) = random_size(rng, 4), random_size(rng, 2)
        halfway = [(dims.substitute(size, {n.atom: a}), b) for a, b in POINTS]
        assert [dims.substitute(part, {m.atom: b}) for part, b in halfway] == expected, size
        low, high = dims.bounds(size)
        assert low <= min(expected) and max(expected) <= high, size
        assert not dims.is_at_most(size, other) or all(map(operator.le, expected, others)), (size, other)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((n + 1) * (n - 1), n * n - 1),
        (n - n, 0),
        (n * 0, 0),
        (n * m * 12 // (m * 4), 3 * n),
        ((2 * n + 1) // 2, n),
        (dims.ceildiv(dims.ceildiv(n, 2), 2), dims.ceildiv(n, 4)),
        (4 * n % 2, 0),
        (dims.minimum(n, n + 1, m), dims.minimum(m, n)),
        (dims.maximum(n, 0), n),
        (dims.stretch(n, 1, m, n), dims.stretch(m, n)),
        (dims.stretch(n, 5), 5),
        (-(-n // 8), dims.ceildiv(n, 8)),
        (n + (7 - n % 7) % 7, dims.round_up(n, 7)),
        (dims.maximum(dims.round_up(n, 16) - n, 0), -n % 16),
        (dims.minimum(n, dims.round_up(n, 16)), n),
        (dims.minimum(n // 2, n), n // 2),
        (dims.maximum(dims.maximum(n, m) - n, 0), dims.maximum(n, m) - n),
        (dims.if_zero(n - m, n, m), m),
    ],
)
def test_equal_sizes_have_one_form(a, b):
    assert a == b and hash(a) == hash(b) and type(a) is type(b)


def test_what_is_not_known_is_not_claimed():
    assert n != dims.symbol("n", "another")
    assert not dims.is_at_most(n, m) and not dims.is_at_most(m, n)
    with pytest.raises(TypeError, match="only at run time"):
        bool(n)


def test_an_operation_can_be_replaced_as_a_whole():
    capped = dims.minimum(n, 512)
    assert dims.substitute(dims.maximum(capped, m) * 2, {capped.atom: m}) == 2 * m


def test_sizes_print_as_formulas_and_survive_pickling():
    size = 3 - n * m * 2 + n // 4
    assert str(size) == "-2*m*n + floordiv(n, 4) + 3"
    assert pickle.loads(pickle.dumps(size)) == size


def test_equal_expressions_are_one_object():
    size = dims.minimum(n // 3, m) * m + 1
    assert size is 1 + m * dims.minimum(m, n // 3) is pickle.loads(pickle.dumps(size))


def test_a_remainder_is_bounded_by_its_divisor():
    assert dims.bounds(n % 8) == dims.bounds(-(n // 4 + m) % 8) == (0, 7)


def test_deep_nesting_stays_cheap():
    size = n
    for _ in range(400):
        size = dims.if_zero(size - 1, size + m, size)
    assert dims.substitute(size, {n.atom: 1, m.atom: 4}) == 5
    assert len(dims.operations_in(size)) == 400 and dims.estimate(size, 1) == 2
    assert len(str(size)) < 200
