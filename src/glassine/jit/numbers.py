"""Run-time numbers, scalar or vector, with Python's operators.

Python numbers and symbolic sizes mix freely with them and take their dtype; a scalar beside a vector is repeated.
Float arithmetic may fuse a multiply with an add and is otherwise exact IEEE: infinities and NaNs behave.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from glassine import dims
from glassine.dtypes import DType, boolean, f32, f64, i64
from glassine.errors import SchemaError
from glassine.jit.emitter import emitter

Operand: TypeAlias = "Number | dims.Expr | int | float"
Index: TypeAlias = "Number | dims.Expr | int"

_LANE = ir.IntType(32)
_CONTRACT = ("contract",)


def is_native(dtype: DType) -> bool:
    """Say whether kernels can compute with `dtype`."""
    return dtype in (f32, f64, boolean) or (dtype.is_integer and dtype.bits >= 8)


def llvm_type(dtype: DType, width: int = 1) -> ir.Type:
    """Return the register type of `width` elements."""
    if not is_native(dtype):
        raise SchemaError(f"kernels cannot compute with {dtype}")
    floats = {f32: ir.FloatType(), f64: ir.DoubleType()}
    scalar = floats.get(dtype) or ir.IntType(1 if dtype is boolean else dtype.bits)
    return scalar if width == 1 else ir.VectorType(scalar, width)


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
        a, b = unify(a, b)
        builder = emitter().builder
        if a.dtype.is_float:
            return a.like(getattr(builder, floating)(a.ir, b.ir, flags=_CONTRACT))
        return a.like(getattr(builder, signed if a.dtype.kind == "int" else unsigned or signed)(a.ir, b.ir))

    commutes = signed in ("add", "mul", "and_", "or_", "xor")
    return apply, apply if commutes else lambda b, a: apply(*unify(a, b))


def _comparison(relation: str) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Number:
        a, b = unify(a, b)
        builder = emitter().builder
        if a.dtype.is_float:
            emit = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            emit = builder.icmp_signed if a.dtype.kind == "int" else builder.icmp_unsigned
        return Number(emit(relation, a.ir, b.ir), boolean, a.width)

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
        return self.like(self.ir)

    __add__, __radd__ = _arithmetic("fadd", "add", neutral=0)
    __sub__, __rsub__ = _arithmetic("fsub", "sub", neutral=0)
    __mul__, __rmul__ = _arithmetic("fmul", "mul", neutral=1)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv", "udiv")
    __floordiv__, __rfloordiv__ = _arithmetic("", "sdiv", "udiv", neutral=1)
    __mod__, __rmod__ = _arithmetic("frem", "srem", "urem")
    __and__, __rand__ = _arithmetic("", "and_")
    __or__, __ror__ = _arithmetic("", "or_")
    __xor__, __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl")
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __neg__(self) -> Number:
        return self.like(emitter().builder.fneg(self.ir)) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Number:
        return self ^ -1

    def __abs__(self) -> Number:
        return self.intrinsic("fabs") if self.dtype.is_float else select(self < 0, -self, self)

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
        if self.dtype.is_float and dtype.is_integer:
            # Through a wide signed integer, so that narrow types wrap as in C. Unfrozen, the arbitrary value is poison.
            wide = dtype if dtype.bits == 64 else i64 if dtype.name == "u32" else DType.of("int32")
            convert = builder.fptosi if wide.kind == "int" else builder.fptoui
            return _freeze(Number(convert(self.ir, llvm_type(wide, self.width)), wide, self.width)).to(dtype)
        if self.dtype.is_float:
            convert = builder.fpext if dtype.bits > self.dtype.bits else builder.fptrunc
        elif dtype.is_float:
            convert = builder.sitofp if signed else builder.uitofp
        elif dtype.bits < self.dtype.bits:
            convert = builder.trunc
        else:
            convert = builder.sext if signed else builder.zext
        return Number(convert(self.ir, wanted), dtype, self.width)

    def view(self, dtype: DType) -> Number:
        """Read the same bits as `dtype`; the width changes to keep their number."""
        width = self.width * self.dtype.bits // dtype.bits
        return Number(emitter().builder.bitcast(self.ir, llvm_type(dtype, width)), dtype, width)

    def splat(self, width: int) -> Number:
        """Repeat a scalar `width` times. A vector of that width stays as it is."""
        if self.width == width:
            return self.snapshot()
        if self.width != 1:
            raise SchemaError(f"vectors of {self.width} and {width} elements do not mix")
        value, kind = self.ir, llvm_type(self.dtype, width)
        if isinstance(value, ir.Constant):
            return Number(_Splat(kind, value), self.dtype, width)
        builder = emitter().builder
        first = builder.insert_element(kind(ir.Undefined), value, _LANE(0))
        return Number(builder.shuffle_vector(first, first, ir.VectorType(_LANE, width)(None)), self.dtype, width)

    def lane(self, index: int) -> Number:
        """Return one element of a vector."""
        value = self.ir
        return Number(value if self.width == 1 else emitter().builder.extract_element(value, _LANE(index)), self.dtype)

    def shuffle(self, picks: Sequence[int], other: Number | None = None) -> Number:
        """Return the elements `picks` of this vector followed by `other`."""
        if len(picks) == 1:
            return self.lane(picks[0]) if other is None or picks[0] < self.width else other.lane(picks[0] - self.width)
        if self.width == 1:
            return vector([self if other is None or pick == 0 else other for pick in picks])
        value, mask = self.ir, ir.VectorType(_LANE, len(picks))(list(picks))
        shuffled = emitter().builder.shuffle_vector(value, value if other is None else other.ir, mask)
        return Number(shuffled, self.dtype, len(picks))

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
        return self.fold(lambda a, b: a | b)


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
        return Number(kind(values), parts[0].dtype, len(parts))
    result = kind(ir.Undefined)
    for index, value in enumerate(values):
        result = emitter().builder.insert_element(result, value, _LANE(index))
    return Number(result, parts[0].dtype, len(parts))


def select(condition: Number | bool, then: Any, otherwise: Any) -> Any:
    """Return `then` where `condition` holds and `otherwise` elsewhere. Both are computed."""
    if not isinstance(condition, Number):
        return then if condition else otherwise
    a, b = unify(then, otherwise)
    width = max(a.width, condition.width)
    return Number(emitter().builder.select(condition.ir, a.splat(width).ir, b.splat(width).ir), a.dtype, width)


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


class _Splat(ir.Constant):
    """A constant vector of equal elements, in LLVM's short spelling: printing every lane is slow."""

    def __init__(self, kind: ir.Type, element: ir.Constant) -> None:
        self.type, self.constant = kind, element

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


class _Freeze(ir.Instruction):
    """The one instruction that llvmlite's builder lacks."""

    def descr(self, text: list[str]) -> None:
        text.append(f"freeze {self.type} {self.operands[0].get_reference()}\n")


def _freeze(x: Number) -> Number:
    builder = emitter().builder
    frozen = _Freeze(builder.block, x.ir.type, "freeze", [x.ir])
    builder._insert(frozen)
    return x.like(frozen)
