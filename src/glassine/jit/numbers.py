"""Run-time numbers, scalar or vector, with Python's operators.

Python numbers and symbolic sizes mix freely with them and take their dtype; a scalar beside a vector is repeated.
Float arithmetic may fuse a multiply with an add and is otherwise exact IEEE: infinities and NaNs behave.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from glassine import dims
from glassine.dtypes import DType, boolean, f32, f64, i64
from glassine.errors import SchemaError
from glassine.jit import ir
from glassine.jit.emitter import emitter

Operand: TypeAlias = "Number | dims.Expr | int | float"
Index: TypeAlias = "Number | dims.Expr | int"

_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


def is_native(dtype: DType) -> bool:
    """Say whether kernels can compute with `dtype`."""
    return dtype in (f32, f64, boolean) or (dtype.is_integer and dtype.bits >= 8)


@functools.cache
def llvm_type(dtype: DType, width: int = 1) -> ir.Type:
    """Return the register type of `width` elements."""
    if not is_native(dtype):
        raise SchemaError(f"kernels cannot compute with {dtype}")
    return ir.Type({f32: "float", f64: "double", boolean: "i1"}.get(dtype, f"i{dtype.bits}")).times(width)


def mangled(dtype: DType, width: int = 1) -> str:
    """Return the suffix by which intrinsics name a type."""
    scalar = "i1" if dtype is boolean else f"{'f' if dtype.is_float else 'i'}{dtype.bits}"
    return scalar if width == 1 else f"v{width}{scalar}"


def _arithmetic(floating: str, signed: str, unsigned: str = "", *, neutral: int | None = None) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> Number:
        if isinstance(b, int) and b == neutral and not a.dtype.is_float:
            return a.snapshot()
        if not isinstance(b, Number | dims.Expr | int | float):
            return NotImplemented
        if not isinstance(b, Number) or a.dtype is not b.dtype or a.width != b.width:
            a, b = unify(a, b)
        kind = a.dtype.kind
        operation = f"{floating} contract" if kind == "float" else signed if kind == "int" else unsigned or signed
        return a.like(emitter().builder.binary(operation, a.ir, b.ir))

    commutes = signed in ("add", "mul", "and", "or", "xor")
    return apply, apply if commutes else lambda b, a: apply(*unify(a, b))


def _comparison(relation: str) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Number:
        a, b = unify(a, b)
        if a.dtype.is_float:
            test = "fcmp u" if relation == "!=" else "fcmp o"
        else:
            test = "icmp " if relation in ("==", "!=") else "icmp s" if a.dtype.kind == "int" else "icmp u"
        holds = emitter().builder.binary(test + _RELATIONS[relation], a.ir, b.ir, ir.BIT.times(a.width))
        return Number(holds, boolean, a.width)

    return compare


class Number:
    """`width` elements of one dtype, in a register. On integers `//` and `%` round toward zero, as the CPU does."""

    __slots__ = ("_ir", "dtype", "width")

    def __init__(self, value: ir.Value, dtype: DType, width: int = 1) -> None:
        self._ir, self.dtype, self.width = value, dtype, width

    @property
    def ir(self) -> ir.Value:
        """The LLVM value."""
        return self._ir

    def like(self, value: Any) -> Number:
        """Wrap an LLVM value of this number's type."""
        return Number(value, self.dtype, self.width)

    def snapshot(self) -> Number:
        """Return the present value, which later assignments to a variable do not change."""
        return self

    __add__, __radd__ = _arithmetic("fadd", "add", neutral=0)
    __sub__, __rsub__ = _arithmetic("fsub", "sub", neutral=0)
    __mul__, __rmul__ = _arithmetic("fmul", "mul", neutral=1)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv", "udiv")
    __floordiv__, __rfloordiv__ = _arithmetic("", "sdiv", "udiv", neutral=1)
    __mod__, __rmod__ = _arithmetic("frem", "srem", "urem")
    __and__, __rand__ = _arithmetic("", "and")
    __or__, __ror__ = _arithmetic("", "or")
    __xor__, __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl")
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Number:
        return self._unary("fneg") if self.dtype.is_float else 0 - self

    def __invert__(self) -> Number:
        return self ^ -1

    def __abs__(self) -> Number:
        return self.intrinsic("fabs") if self.dtype.is_float else select(self < 0, -self, self)

    def _unary(self, operation: str) -> Number:
        value = self.ir
        return self.like(emitter().builder.pure(value.type, f"{operation} {value}"))

    def __bool__(self) -> bool:
        raise SchemaError("a kernel's numbers have no value while it is traced; use `when` or `select`, not `if`")

    def intrinsic(self, name: str, *others: Operand) -> Number:
        """Apply the elementwise LLVM intrinsic `name`."""
        first, *_ = operands = unify(self, *others)
        full = f"llvm.{name}.{mangled(first.dtype, first.width)}"
        return first.like(emitter().intrinsic(full, llvm_type(first.dtype, first.width), [x.ir for x in operands]))

    def to(self, dtype: DType) -> Number:
        """Convert to `dtype`. Floats are cut toward zero; one out of range gives an arbitrary integer."""
        if dtype is self.dtype:
            return self.snapshot()
        if dtype is boolean:
            return self != 0
        builder, wanted, signed = emitter().builder, llvm_type(dtype, self.width), self.dtype.kind == "int"
        if wanted == llvm_type(self.dtype, self.width):  # LLVM's integers have no sign
            return Number(self.ir, dtype, self.width)
        if self.dtype.is_float and dtype.is_integer:
            # Through a wide signed integer, so that narrow types wrap as in C. Unfrozen, the arbitrary value is poison.
            wide = dtype if dtype.bits == 64 else i64 if dtype.name == "u32" else DType.of("int32")
            whole = builder.convert("fptosi" if wide.kind == "int" else "fptoui", self.ir, llvm_type(wide, self.width))
            return Number(whole, wide, self.width)._unary("freeze").to(dtype)
        if self.dtype.is_float:
            convert = "fpext" if dtype.bits > self.dtype.bits else "fptrunc"
        elif dtype.is_float:
            convert = "sitofp" if signed else "uitofp"
        elif dtype.bits < self.dtype.bits:
            convert = "trunc"
        else:
            convert = "sext" if signed else "zext"
        return Number(builder.convert(convert, self.ir, wanted), dtype, self.width)

    def view(self, dtype: DType) -> Number:
        """Read the same bits as `dtype`; the width changes to keep their number."""
        width = self.width * self.dtype.bits // dtype.bits
        return Number(emitter().builder.convert("bitcast", self.ir, llvm_type(dtype, width)), dtype, width)

    def splat(self, width: int) -> Number:
        """Repeat a scalar `width` times. A vector of that width stays as it is."""
        if self.width == width:
            return self.snapshot()
        if self.width != 1:
            raise SchemaError(f"vectors of {self.width} and {width} elements do not mix")
        value, kind = self.ir, llvm_type(self.dtype, width)
        if isinstance(value, ir.Constant):
            return Number(ir.Constant(kind, f"splat ({value})"), self.dtype, width)
        builder = emitter().builder
        first = builder.pure(kind, f"insertelement {kind} poison, {value}, i32 0")
        spread = builder.pure(kind, f"shufflevector {first}, {kind} poison, {ir.LANE.times(width)} zeroinitializer")
        return Number(spread, self.dtype, width)

    def lane(self, index: int) -> Number:
        """Return one element of a vector."""
        if self.width == 1:
            return self.snapshot()
        text = f"extractelement {self.ir}, i32 {index}"
        return Number(emitter().builder.pure(llvm_type(self.dtype), text), self.dtype)

    def shuffle(self, picks: Sequence[int], other: Number | None = None) -> Number:
        """Return the elements `picks` of this vector followed by `other`."""
        if len(picks) == 1:
            return self.lane(picks[0]) if other is None or picks[0] < self.width else other.lane(picks[0] - self.width)
        if self.width == 1:
            return vector([self if other is None or pick == 0 else other for pick in picks])
        mask = ir.constant_vector([ir.LANE(pick) for pick in picks])
        text = f"shufflevector {self.ir}, {(self if other is None else other).ir}, {mask}"
        return Number(emitter().builder.pure(llvm_type(self.dtype, len(picks)), text), self.dtype, len(picks))

    def fold(self, combine: Callable[[Number, Number], Number]) -> Number:
        """Combine the elements of a vector pairwise into a scalar. The width must be a power of two."""
        rest = self.snapshot()
        while (half := rest.width // 2) > 0:
            rest = combine(rest.shuffle(range(half)), rest.shuffle(range(half, 2 * half)))
        return rest

    def sum(self) -> Number:
        """Return the sum of the elements."""
        return self.fold(lambda a, b: a + b)

    def max(self) -> Number:
        """Return the greatest element."""
        return self.fold(maximum)

    def min(self) -> Number:
        """Return the least element."""
        return self.fold(minimum)

    def any(self) -> Number:
        """Say whether any element of a boolean vector is true."""
        if self.width == 1:
            return self
        name = f"llvm.vector.reduce.or.{mangled(boolean, self.width)}"
        return Number(emitter().intrinsic(name, llvm_type(boolean), [self.ir]), boolean)


def number(value: Any, dtype: DType | None = None) -> Number:
    """Return a Python number or a symbolic size as a run-time number: by default f32, i64 or bool."""
    if isinstance(value, dims.Expr):
        value = Number(emitter().argument(value), i64)
    if isinstance(value, Number):
        return value.to(dtype or value.dtype)
    dtype = dtype or (f32 if isinstance(value, float) else boolean if isinstance(value, bool) else i64)
    if dtype.is_float:
        return Number(llvm_type(dtype)(float(dtype.numpy.type(value))), dtype)
    return Number(llvm_type(dtype)(int(bool(value)) if dtype is boolean else int(value)), dtype)


def unify(*operands: Any) -> list[Number]:
    """Bring `operands` to one dtype and one width. Integers beside floats become floats; other mixes are refused."""
    typed = [x for x in operands if isinstance(x, Number)] or [number(operands[0])]
    dtype = next((x.dtype for x in typed if x.dtype.is_float), typed[0].dtype)
    if not dtype.is_float and any(isinstance(x, float) for x in operands):
        dtype = f32
    if any(x.dtype is not dtype and x.dtype.is_float == dtype.is_float for x in typed):
        raise SchemaError(f"{' and '.join(str(x.dtype) for x in typed)} do not mix in a kernel; convert with `.to`")
    width = max(x.width for x in typed)
    return [number(x, dtype).splat(width) for x in operands]


def vector(elements: Sequence[Any], dtype: DType | None = None) -> Number:
    """Return the vector of these scalars."""
    parts = [number(element, dtype) for element in elements]
    if len(parts) == 1:
        return parts[0]
    kind, values = llvm_type(parts[0].dtype, len(parts)), [part.ir for part in parts]
    if all(isinstance(value, ir.Constant) for value in values):
        return Number(ir.constant_vector(values), parts[0].dtype, len(parts))
    result = ir.Value(kind, "poison")
    for index, value in enumerate(values):
        result = emitter().builder.pure(kind, f"insertelement {result}, {value}, i32 {index}")
    return Number(result, parts[0].dtype, len(parts))


def select(condition: Number | bool, then: Any, otherwise: Any) -> Any:
    """Return `then` where `condition` holds and `otherwise` elsewhere. Both are computed."""
    if not isinstance(condition, Number):
        return then if condition else otherwise
    a, b = unify(then, otherwise)
    width = max(a.width, condition.width)
    text = f"select {condition.ir}, {a.splat(width).ir}, {b.splat(width).ir}"
    return Number(emitter().builder.pure(llvm_type(a.dtype, width), text), a.dtype, width)


def rounded(x: Number) -> Number:
    """Return `x` as a finished result: no later addition fuses with a multiplication that made it."""
    return x.intrinsic("arithmetic.fence") if x.dtype.is_float and not isinstance(x.ir, ir.Constant) else x


def at_least(x: Any, floor: Any) -> Any:
    """Raise `x` to `floor`, in one instruction. A NaN in `x` stays; one in `floor` is passed over."""
    if not isinstance(x, Number) and not isinstance(floor, Number):
        return dims.maximum(x, floor)
    x, floor = unify(x, floor)
    return select(floor > x, floor, x)


def at_most(x: Any, ceiling: Any) -> Any:
    """Lower `x` to `ceiling`, in one instruction. A NaN in `x` stays; one in `ceiling` is passed over."""
    if not isinstance(x, Number) and not isinstance(ceiling, Number):
        return dims.minimum(x, ceiling)
    x, ceiling = unify(x, ceiling)
    return select(ceiling < x, ceiling, x)


def clamp(x: Any, floor: Any, ceiling: Any) -> Any:
    """Limit `x` to [floor, ceiling]."""
    return at_most(at_least(x, floor), ceiling)


def maximum(a: Any, b: Any) -> Any:
    """Return the greater of two numbers, or NaN if either is."""
    return _keeping_nan(at_least(a, b), b)


def minimum(a: Any, b: Any) -> Any:
    """Return the lesser of two numbers, or NaN if either is."""
    return _keeping_nan(at_most(a, b), b)


def _keeping_nan(result: Any, other: Any) -> Any:
    return select(other != other, other, result) if isinstance(other, Number) and other.dtype.is_float else result
