"""Strided views of memory: a kernel's operands, and its loads and stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import DType, boolean, i32, i64, u8
from glassine.errors import SchemaError
from glassine.jit import ir
from glassine.jit.control import Lanes, variable, when
from glassine.jit.emitter import emitter
from glassine.jit.ir import POINTER, WORD
from glassine.jit.numbers import Index, Number, llvm_type, mangled, number, select, vector

ALIGNMENT = CACHE_LINE = 64


def dense_strides(shape: Sequence[Dim]) -> Shape:
    """Return the strides, in elements, of a row-major array."""
    strides: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def odd_lines(words: Dim) -> Dim:
    """Round a row of 32-bit words up to an odd number of cache lines, so that neighbouring rows fall in other sets."""
    per_line = CACHE_LINE // 4
    return (dims.ceildiv(words, per_line) // 2 * 2 + 1) * per_line


@dataclass(frozen=True)
class Tensor:
    """A view of the slot named `base`, or inside a kernel of the memory at that address. Strides count elements.

    In a kernel, a full index loads or stores: a scalar, or a vector if one index is `Lanes` or a vector of positions.
    Idle lanes load zero and store nothing. A partial index gives a smaller view. Nothing is bounds-checked.
    """

    base: Any
    dtype: DType
    shape: tuple[Any, ...]  # sizes; inside a kernel, run-time numbers too
    strides: tuple[Any, ...]
    offset: Any = 0

    @staticmethod
    def dense(base: Any, dtype: DType, shape: Sequence[Any]) -> Tensor:
        """Return the row-major view of `base`."""
        return Tensor(base, dtype, tuple(shape), dense_strides(shape))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return dims.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense_strides(self.shape)))

    def transposed(self, *axes: int) -> Tensor:
        """Return the view whose axes are these of this one."""
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def sliced(self, axis: int, start: Any, count: Any, step: Dim = 1) -> Tensor:
        """Return the view of `count` positions along `axis`."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return Tensor(self.base, self.dtype, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def expanded(self, shape: Sequence[Dim]) -> Tensor:
        """Return the view broadcast to `shape`. A size that may be 1 at run time gets a stride that is then 0."""
        extra = len(shape) - self.rank
        strides = [
            0 if size == 1 else stride if size == wanted else dims.if_zero(size - 1, 0, stride)
            for size, stride, wanted in zip(self.shape, self.strides, shape[extra:])
        ]
        return replace(self, shape=tuple(shape), strides=(*[0] * extra, *strides))

    def reshaped(self, *shape: Dim) -> Tensor | None:
        """Return the same elements under another shape, or `None` if no strides can describe that."""
        if self.is_dense or self.size == 0:
            return replace(self, shape=shape, strides=dense_strides(shape))
        old = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        strides: list[Dim] = []
        extent: Dim = 1  # of the run of old axes that lie end to end and are being dealt out
        dealt: Dim = 1
        unit: Dim = 1
        for size in reversed(shape):
            if dealt == extent and size != 1 and old:
                (extent, unit), dealt = old.pop(), 1
            strides.append(unit * dealt)
            dealt = dealt * size
            while dealt != 0 and extent % dealt != 0:
                if not old or old[-1][1] != unit * extent:
                    return None
                extent = extent * old.pop()[0]
        return replace(self, shape=shape, strides=tuple(strides[::-1])) if not old and dealt == extent else None

    def viewed_as(self, *shape: Dim) -> Tensor:
        """Do `reshaped` where the strides are known to allow it."""
        view = self.reshaped(*shape)
        assert view is not None, f"{self} cannot be viewed as {shape}"
        return view

    def unsqueezed(self, axis: int) -> Tensor:
        """Insert an axis of size 1 so that it becomes `axis`, which may count from the end."""
        axis %= self.rank + 1
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def address(self, *indices: Index) -> Number:
        """Return the address of an element; missing indices are 0."""
        return Number(emitter().builder.convert("ptrtoint", self._pointer(self._position(indices)), WORD), i64)

    def prefetch(self, *indices: Index, level: int = 1) -> None:
        """Ask for an element's cache line to be brought to cache `level`. It need not exist."""
        hints = [number(hint, i32).ir for hint in (0, 4 - level, 1)]
        emitter().intrinsic("llvm.prefetch.p0", ir.VOID, [self._pointer(self._position(indices)), *hints])

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        position = self._position(indices)
        if len(indices) < self.rank:
            return Tensor(self.base, self.dtype, self.shape[len(indices) :], self.strides[len(indices) :], position)
        loaded = self._load(position)
        return loaded != 0 if self.dtype is boolean else loaded

    def __setitem__(self, index: Any, value: Any) -> None:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != self.rank:
            raise SchemaError(f"a store to a tensor of rank {self.rank} needs {self.rank} indices, not {len(indices)}")
        self.mark_written()
        self._store(self._position(indices), number(value, self.dtype).to(self._stored))

    def mark_written(self) -> None:
        """Declare that the kernel writes this tensor. Only a write through `address` needs to."""
        if not isinstance(self.base, Number):
            emitter().written[self.base] = None

    @property
    def _stored(self) -> DType:
        return u8 if self.dtype is boolean else self.dtype

    def _position(self, indices: Sequence[Any]) -> Any:
        if len(indices) > self.rank:
            raise SchemaError(f"{len(indices)} indices are too many for a tensor of rank {self.rank}")
        position, run = self.offset, None
        for index, stride in zip(indices, self.strides):
            if isinstance(index, Lanes):
                run = index * stride
            elif not (isinstance(stride, int) and stride == 0):
                position = position + index * stride
        if run is not None and isinstance(position, Number) and position.width > 1:
            return position + run.indices
        return position if run is None else run + position

    def _pointer(self, position: Any) -> ir.Value:
        active = emitter()
        if isinstance(self.base, Number):
            base = active.builder.convert("inttoptr", self.base.ir, POINTER)
        else:
            base = active.argument(self.base, POINTER)
        position = number(position)
        return active.builder.element_address(llvm_type(self._stored), base, position.ir, position.width)

    def _load(self, position: Any) -> Number:
        builder, dtype = emitter().builder, self._stored
        if isinstance(position, Number) and position.width > 1:
            return self._masked("gather", position, _active_mask(position.width), number(0, dtype))
        run = position if isinstance(position, Lanes) else Lanes(position, 1)
        count = run.width if run.count is None else run.count
        if isinstance(run.step, int) and run.step == 0:
            repeated = self._load(run.start).splat(run.width)
            return repeated if run.count is None else select(run.mask, repeated, 0)
        contiguous = isinstance(run.step, int) and run.step == 1
        if not isinstance(count, int):
            access, where = ("load", run.start) if contiguous else ("gather", run.indices)
            return self._masked(access, where, run.mask, number(0, dtype))
        if not contiguous:
            return vector([self._load(run.start + run.step * i) if i < count else 0 for i in range(run.width)], dtype)
        loaded = builder.load(llvm_type(dtype, count), self._pointer(run.start), dtype.itemsize)
        part = Number(loaded, dtype, count)
        if count == run.width:
            return part
        return part.shuffle([min(i, count) for i in range(run.width)], number(0, dtype).splat(count))

    def _store(self, position: Any, value: Number) -> None:
        if isinstance(position, Number) and position.width > 1:
            self._masked("scatter", position, _active_mask(position.width), value)
            return
        run = position if isinstance(position, Lanes) else Lanes(position, 1)
        count = run.width if run.count is None else run.count
        contiguous = isinstance(run.step, int) and run.step == 1
        value = value.splat(run.width)
        if not isinstance(count, int):
            access, where = ("store", run.start) if contiguous else ("scatter", run.indices)
            self._masked(access, where, run.mask, value)
        elif contiguous:
            part = value if count == run.width else value.shuffle(range(count))
            emitter().builder.store(part.ir, self._pointer(run.start), value.dtype.itemsize)
        else:
            for lane in range(count):
                self._store(run.start + run.step * lane, value.lane(lane))

    def _masked(self, access: str, position: Any, mask: Number, value: Number) -> Number:
        """Load with `value` in the idle lanes, or store `value`."""
        if mask.width == 1:
            result = variable(value)
            with when(mask):
                if access in ("load", "gather"):
                    result.set(self._load(position))
                else:
                    self._store(position, value)
            return result.snapshot()
        value, pointer = value.splat(mask.width), self._pointer(position)
        pointers = "p0" if access in ("load", "store") else f"v{mask.width}p0"
        name = f"llvm.masked.{access}.{mangled(value.dtype, value.width)}.{pointers}"
        if access in ("load", "gather"):
            return value.like(emitter().intrinsic(name, value.ir.type, [pointer, mask.ir, value.ir]))
        emitter().intrinsic(name, ir.VOID, [value.ir, pointer, mask.ir])
        return value


In: TypeAlias = Tensor
"""A kernel's input."""
Out: TypeAlias = Tensor
"""A kernel's output."""


def _active_mask(width: int) -> Number:
    tail = emitter().tail
    return tail.mask if tail is not None and tail.width == width else number(True).splat(width)


def memory(address: Index, dtype: DType = i64) -> Tensor:
    """Return the memory at `address` as a vector of no particular length."""
    return Tensor(number(address), dtype, (dims.MAX_SIZE,), (1,))


def scratch(dtype: DType, *shape: Dim) -> Tensor:
    """Return uninitialised, aligned memory that belongs to the running task."""
    active = emitter()
    start = Number(active.function.parameters[3], i64) + active.scratch
    active.scratch = active.scratch + dims.round_up(dims.prod(shape) * dtype.itemsize, ALIGNMENT)
    return Tensor.dense(start, dtype, shape)


def local(dtype: DType, *shape: int) -> Tensor:
    """Return uninitialised, aligned memory on the stack, for a routine, which has no scratch. Keep it small."""
    prologue = emitter().prologue
    cell = prologue.effect(POINTER, f"alloca i8, i64 {dims.prod(shape) * dtype.itemsize}, align {ALIGNMENT}")
    return Tensor.dense(Number(prologue.convert("ptrtoint", cell, WORD), i64), dtype, shape)


def memo() -> Tensor:
    """Return a word that is 0 in a thread's first task of a launch, and then stays as the thread leaves it.

    So does all its scratch, which lets tasks share what they have prepared. Ask for it before any other scratch.
    """
    assert emitter().scratch == 0
    return scratch(i64, 1)


@contextmanager
def when_new(note: Tensor, indices: Sequence[Index], extents: Sequence[Dim]) -> Iterator[None]:
    """Run the body unless the thread's last task had the same indices, which the `memo` called `note` remembers."""
    identity = 1 + sum(index * stride for index, stride in zip(indices, dense_strides(extents)))
    with when(note[0] != identity):
        note[0] = identity
        yield


def coalesce(tensors: Sequence[Tensor], keep: int = 0) -> list[Tensor]:
    """Give tensors of one shape as few axes as they allow, but at least one. The last `keep` axes are left alone."""
    free = tensors[0].rank - keep
    shape: list[Dim] = []
    strides: list[list[Dim]] = []
    for axis, size in enumerate(tensors[0].shape[:free]):
        column = [tensor.strides[axis] for tensor in tensors]
        if size != 1 and shape and all(outer == inner * size for outer, inner in zip(strides[-1], column)):
            shape[-1], strides[-1] = shape[-1] * size, column
        elif size != 1:
            shape.append(size)
            strides.append(column)
    if not shape:
        shape, strides = [1], [[1] * len(tensors)]
    return [
        replace(tensor, shape=(*shape, *tensor.shape[free:]), strides=(*own, *tensor.strides[free:]))
        for tensor, own in zip(tensors, zip(*strides))
    ]


def split_axis(x: Tensor, axis: int, parts: Dim, each: Dim) -> Tensor:
    """View an axis as two: so many `parts`, of `each` elements."""
    shape = (*x.shape[:axis], parts, each, *x.shape[axis + 1 :])
    return replace(x, shape=shape, strides=(*x.strides[:axis], x.strides[axis] * each, *x.strides[axis:]))
