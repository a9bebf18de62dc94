"""Symbolic sizes: integer polynomials in canonical form, so that `==` means "equal for every input".

A `Dim` is a plain `int` or an `Expr`. An expression is a sum of products of atoms; an atom is a `Symbol`, which stands
for a size in [0, MAX_SIZE], or an operation that a polynomial cannot express. `a != b` only means "not known to be
equal". Expressions have no `<`: ask `bounds` or `is_at_most`, which admit that they may not know.

Equal expressions are one object (hash-consing), so a size is a DAG. Written out as a tree it may be exponentially
larger: walk it with `operations_in`, which visits each operation once, and never by plain recursion.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias, overload

MAX_SIZE = 1 << 48

_LONGEST_TEXT = 120
"""An operation whose arguments take more characters than this prints without them."""

_RELAXATIONS = 4
"""How many operations in a row `bounds` looks into. Each may double its work."""

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"


class Atom:
    """An indivisible factor of an expression. Its `key` identifies it and sorts it among the others."""

    __slots__ = ("__weakref__", "_hash", "high", "key", "low", "symbols")

    def __init__(self, key: str, low: int, high: int, symbols: tuple[Symbol, ...]) -> None:
        self.key, self.low, self.high, self.symbols = key, low, high, symbols
        self._hash = hash(key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def dim(self) -> Expr:
        """The expression that is just this atom."""
        return Expr((((self,), 1),))


class Symbol(Atom):
    """A size known only at run time. Symbols that print the same `name` are distinct if their `tag` differs."""

    __slots__ = ("name", "tag")

    def __init__(self, name: str, tag: str = "") -> None:
        self.name, self.tag = name, tag
        super().__init__(f"{name!r}{tag!r}", 0, MAX_SIZE, (self,))

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.tag)

    def __repr__(self) -> str:
        return self.name


class Apply(Atom):
    """One of the `OPERATIONS` applied to sizes."""

    __slots__ = ("_text", "arguments", "depth", "estimates", "operation")

    def __init__(self, operation: str, arguments: Shape, low: int, high: int) -> None:
        self.operation, self.arguments = operation, arguments
        key = f"~{operation}({','.join(map(_key, arguments))})"
        super().__init__(_shortened(key), low, high, symbols_of(*arguments))
        self.depth: int = 1 + max((inner.depth for inner in _operations_of(*arguments)), default=0)
        self.estimates: dict[int, int] = {}
        listed = ", ".join(map(str, arguments))
        self._text = f"{operation}({listed if len(listed) <= _LONGEST_TEXT else '...'})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Apply, (self.operation, self.arguments, self.low, self.high)

    def __repr__(self) -> str:
        return self._text


_Product: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not a constant: sorted pairs of a product of atoms and its non-zero coefficient."""

    __slots__ = ("__weakref__", "_bounds", "_hash", "symbols", "terms")

    terms: tuple[tuple[_Product, int], ...]
    symbols: tuple[Symbol, ...]
    _hash: int
    _bounds: tuple[int, int] | None

    def __new__(cls, terms: tuple[tuple[_Product, int], ...]) -> Expr:
        self = _expressions.get(terms)
        if self is None:
            self = super().__new__(cls)
            self.terms, self._hash, self._bounds = terms, hash(terms), None
            self.symbols = tuple(dict.fromkeys(s for product, _ in terms for atom in product for s in atom.symbols))
            _expressions[terms] = self  # threads that race here make twins, which still compare equal
        return self

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression consists of, if it is no more than that."""
        (product, coefficient), *others = self.terms
        return product[0] if not others and coefficient == 1 and len(product) == 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return NotImplemented
        return self if other == 0 else _collect((*self.terms, *_terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Expr):
            return _collect((tuple(sorted(p + q)), a * b) for p, a in self.terms for q, b in other.terms)
        if not _is_dim(other):
            return NotImplemented
        factor = operator.index(other)
        return self if factor == 1 else factor and Expr(tuple((p, a * factor) for p, a in self.terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other) if _is_dim(other) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floordiv(self, other) * other if _is_dim(other) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return other - floordiv(other, self) * self

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero is known only at run time")

    def __repr__(self) -> str:
        text = ""
        for product, coefficient in sorted(self.terms, key=lambda term: not term[0]):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not product) + list(map(str, product))
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]


_expressions: weakref.WeakValueDictionary[tuple[tuple[_Product, int], ...], Expr] = weakref.WeakValueDictionary()


def symbol(name: str, tag: str = "") -> Expr:
    """Return the size called `name`."""
    return Symbol(name, tag).dim


def as_symbol(dim: Dim | None) -> Symbol | None:
    """Return the symbol that `dim` consists of, if it is no more than that."""
    atom = dim.atom if isinstance(dim, Expr) else None
    return atom if isinstance(atom, Symbol) else None


def fixed(dims: Iterable[Dim]) -> tuple[int, ...]:
    """Return `dims`, which must all be numbers."""
    numbers = []
    for dim in dims:
        assert not isinstance(dim, Expr), f"{dim} is known only at run time"
        numbers.append(dim)
    return tuple(numbers)


def symbols_of(*dims: Dim) -> tuple[Symbol, ...]:
    """Return the symbols that `dims` mention, each once."""
    return tuple(dict.fromkeys(found for dim in dims if isinstance(dim, Expr) for found in dim.symbols))


def operations_in(dim: Dim, done: Container[Any] = ()) -> list[Apply]:
    """Return the operations in `dim`, each once and after those in its arguments. Those `done` are not entered."""
    found: dict[Apply, None] = {}
    pending = _operations_of(dim)
    while pending:
        if (atom := pending.pop()) not in found and atom not in done:
            found[atom] = None
            pending += _operations_of(*atom.arguments)
    return sorted(found, key=lambda atom: atom.depth)


def bounds(dim: Dim) -> tuple[int, int]:
    """Return a least and a greatest value that `dim` never passes."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        dim._bounds = _least(dim, _RELAXATIONS), -_least(-dim, _RELAXATIONS)
    return dim._bounds


def is_at_most(a: Dim, b: Dim) -> bool:
    """Say whether `a <= b` is known to hold for every input."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if _least(b - a, _RELAXATIONS) >= 0:
        return True
    return any(is_at_most(part, b) for part in _parts("min", a) if part != a) or any(
        is_at_most(a, part) for part in _parts("max", b) if part != b
    )


def prod(dims: Iterable[Dim]) -> Dim:
    """Return the product of `dims`."""
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def floordiv(a: Dim, b: Dim) -> Dim:
    """Return `a // b`.

    If a symbolic divisor turns out to be zero, that gives zero, unless it cancelled: n // n is 1.
    """
    if not isinstance(b, Expr):
        return _divide_by_constant(a, int(b)) if isinstance(a, Expr) else int(a) // int(b)
    if (quotient := _divide_exactly(a, b)) is not None:
        return quotient
    (low, high), (least, _) = bounds(a), bounds(b)
    reach = max(-low, high)
    return Apply("floordiv", (a, b), 0 if low >= 0 and least >= 0 else -reach, reach).dim


@overload
def ceildiv(a: int, b: int) -> int: ...
@overload
def ceildiv(a: Dim, b: Dim) -> Dim: ...
def ceildiv(a: Dim, b: Dim) -> Dim:
    """Return `a / b` rounded up, for a positive `b`."""
    return floordiv(a + b - 1, b)


@overload
def round_up(a: int, multiple: int) -> int: ...
@overload
def round_up(a: Dim, multiple: int) -> Dim: ...
def round_up(a: Dim, multiple: int) -> Dim:
    """Return the least multiple of `multiple` that is at least `a`."""
    return ceildiv(a, multiple) * multiple


def minimum(*dims: Dim) -> Dim:
    """Return the least of `dims`."""
    return _extreme("min", min, dims, is_at_most)


def maximum(*dims: Dim) -> Dim:
    """Return the greatest of `dims`."""
    return _extreme("max", max, dims, lambda a, b: is_at_most(b, a))


def if_zero(test: Dim, then: Dim, otherwise: Dim) -> Dim:
    """Return `then` where `test` is zero and `otherwise` elsewhere."""
    low, high = bounds(test)
    if low == high == 0 or then == otherwise:
        return then
    if low > 0 or high < 0:
        return otherwise
    if then - otherwise in (test, -test):  # they are equal where `test` is zero
        return otherwise
    ends = (*bounds(then), *bounds(otherwise))
    return Apply("if_zero", (test, then, otherwise), min(ends), max(ends)).dim


def stretch(*dims: Dim) -> Dim:
    """Return the size that `dims` broadcast to, given that they do broadcast: any that is not 1."""
    parts = [part for part in dict.fromkeys(part for dim in dims for part in _parts("stretch", dim)) if part != 1]
    if len(parts) < 2 or any(isinstance(part, int) for part in parts):
        return next((part for part in parts if isinstance(part, int)), parts[0] if parts else 1)
    return Apply("stretch", tuple(sorted(parts, key=_key)), 0, max(bounds(part)[1] for part in parts)).dim


def float_product(a: Dim, b: Dim) -> Dim:
    """Return `a * b` as float32 arithmetic gives it: each factor, and the result, is rounded to 24 bits."""
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return _round_to_float(_round_to_float(a) * _round_to_float(b))
    low, high = bounds(a * b)
    return Apply("float_product", (a, b), 2 * min(low, 0), 2 * max(high, 0)).dim


OPERATIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": lambda a, b: 0 if b == 0 else floordiv(a, b),
    "min": minimum,
    "max": maximum,
    "if_zero": if_zero,
    "stretch": stretch,
    "float_product": float_product,
}


def substitute(dim: Dim, known: Mapping[Any, Dim]) -> Dim:
    """Return `dim` with each atom in `known` replaced, and simplified: an `int` if all its symbols are known."""
    if not isinstance(dim, Expr) or not known:
        return dim
    done: dict[Atom, Dim] = {}

    def of_dim(dim: Dim) -> Dim:
        if not isinstance(dim, Expr) or not any(a in known or a in done for product, _ in dim.terms for a in product):
            return dim
        return sum(factor * prod(map(of_atom, product)) for product, factor in dim.terms)

    def of_atom(atom: Atom) -> Dim:
        return known[atom] if atom in known else done.get(atom, atom.dim)

    for atom in operations_in(dim, known):
        if (arguments := tuple(map(of_dim, atom.arguments))) != atom.arguments:
            result = OPERATIONS[atom.operation](*arguments)
            done[atom] = known.get(result.atom, result) if isinstance(result, Expr) else result
    return of_dim(dim)


def estimate(dim: Dim, typical: int = 64) -> int:
    """Guess `dim` for a cost model, taking every symbol to be `typical`."""
    if not isinstance(dim, Expr):
        return int(dim)
    pending = _operations_of(dim)
    while pending:  # each operation keeps its estimates, so a size costs only what is new in it
        atom = pending[-1]
        if missing := [inner for inner in _operations_of(*atom.arguments) if typical not in inner.estimates]:
            pending += missing
        elif typical not in pending.pop().estimates:
            arguments = (estimate(argument, typical) for argument in atom.arguments)
            (atom.estimates[typical],) = fixed([OPERATIONS[atom.operation](*arguments)])
    return sum(
        factor * math.prod(atom.estimates[typical] if isinstance(atom, Apply) else typical for atom in product)
        for product, factor in dim.terms
    )


def _operations_of(*dims: Dim) -> list[Apply]:
    """Return the outermost operations in `dims`."""
    terms = (term for dim in dims if isinstance(dim, Expr) for term in dim.terms)
    return [atom for product, _ in terms for atom in product if isinstance(atom, Apply)]


@functools.lru_cache(maxsize=1 << 14)
def _least(dim: Dim, budget: int) -> int:
    """Return a lower bound of `dim`.

    The ranges of its terms alone miss that `n - 8*(n // 8)` is small. So the deepest operation that is a term by itself
    gives way to its arguments, which may then cancel against the other terms.
    """
    if not isinstance(dim, Expr):
        return dim
    low = 0
    for product, factor in dim.terms:
        ends = [factor, factor]
        for atom in product:
            corners = [end * limit for end in ends for limit in (atom.low, atom.high)]
            ends = [min(corners), max(corners)]
        low += ends[0]
    linear = [(p[0], factor) for p, factor in dim.terms if len(p) == 1 and isinstance(p[0], Apply)]
    if not budget or not linear or sum(bool(product) for product, _ in dim.terms) < 2:
        return low
    atom, factor = max(linear, key=lambda term: term[0].depth)
    rest = dim - factor * atom.dim
    match atom.operation, atom.arguments:
        case "floordiv", (a, int(b)):  # b * (a // b) lies between a - b + 1 and a
            return max(low, ceildiv(_least(b * rest + factor * (a - b + 1 if factor > 0 else a), budget - 1), b))
        case "min" | "max", parts:
            pick = min if (atom.operation == "min") == (factor > 0) else max
            return max(low, pick(_least(rest + factor * part, budget - 1) for part in parts))
        case "if_zero", (_, *parts):
            return max(low, min(_least(rest + factor * part, budget - 1) for part in parts))
    return low


def _round_to_float(number: int) -> int:
    return int(struct.unpack("f", struct.pack("f", number))[0])


def _is_dim(candidate: object) -> bool:
    return isinstance(candidate, (int, Expr)) or (hasattr(candidate, "__index__") and not hasattr(candidate, "__len__"))


def _terms(dim: Dim) -> tuple[tuple[_Product, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), operator.index(dim)),)


def _collect(terms: Iterable[tuple[_Product, int]]) -> Dim:
    total: dict[_Product, int] = {}
    for product, coefficient in terms:
        total[product] = total.get(product, 0) + coefficient
    kept = sorted(term for term in total.items() if term[1])
    return Expr(tuple(kept)) if kept and kept[-1][0] else total.get((), 0)


def _key(dim: Dim) -> str:
    return "+".join("*".join((str(factor), *(atom.key for atom in product))) for product, factor in _terms(dim))


def _shortened(key: str) -> str:
    """Shorten a long key to its digest: nested operations would otherwise double it at each level."""
    if len(key) < 200:
        return key
    import hashlib

    return "~" + hashlib.blake2b(key.encode(), digest_size=16).hexdigest()


def _parts(operation: str, dim: Dim) -> Shape:
    atom = dim.atom if isinstance(dim, Expr) else None
    return atom.arguments if isinstance(atom, Apply) and atom.operation == operation else (dim,)


def _extreme(operation: str, pick: Callable[..., int], dims: Shape, beats: Callable[[Dim, Dim], bool]) -> Dim:
    kept: list[Dim] = []
    for part in (part for dim in dims for part in _parts(operation, dim)):
        if not any(beats(other, part) for other in kept):
            kept = [other for other in kept if not beats(part, other)] + [part]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept))
    return Apply(operation, tuple(sorted(kept, key=_key)), pick(lows), pick(highs)).dim


def _divide_by_constant(a: Expr, b: int) -> Dim:
    if b <= 0:
        return floordiv(-a, -b) if b else 0 // b
    whole = _collect((product, factor // b) for product, factor in a.terms if not product or factor % b == 0)
    rest = a - whole * b
    if not isinstance(rest, Expr):
        return whole
    if rest.terms[-1][1] < 0:  # one form for the ways to round up: -(-x // b) is (x + b - 1) // b
        return whole - floordiv(b - 1 - rest, b)
    common = math.gcd(b, *(factor for product, factor in rest.terms if product))
    rest, b = _collect((product, factor // common) for product, factor in rest.terms), b // common
    # Strided layers nest divisions: (x // m + c) // b is (x + c*m) // (m*b).
    offset = dict(_terms(rest)).get((), 0)
    if len(inner := _parts("floordiv", rest - offset)) == 2 and isinstance(inner[1], int):
        return whole + floordiv(inner[0] + offset * inner[1], inner[1] * b)
    low, high = bounds(rest)
    return whole + (low // b if low // b == high // b else Apply("floordiv", (rest, b), low // b, high // b).dim)


def _divide_exactly(a: Dim, b: Expr) -> Dim | None:
    """Long division by leading terms; `None` if it leaves a remainder."""

    def leading(dim: Dim) -> tuple[_Product, int]:
        return max(_terms(dim), key=lambda term: (len(term[0]), term[0]))

    divisor, scale = leading(b)
    quotient: Dim = 0
    while a != 0:
        product, coefficient = leading(a)
        left = list(product)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % scale:
            return None
        term = _collect([(tuple(left), coefficient // scale)])
        quotient, a = quotient + term, a - term * b
    return quotient
