"""Kernels: Python functions that run once, at compile time, and emit native code."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeAlias

from glassine.dims import Dim
from glassine.dtypes import DType, i64
from glassine.jit import targets
from glassine.jit.compiler import Code
from glassine.jit.control import give
from glassine.jit.emitter import Emitter, emitter, emitting
from glassine.jit.ir import WORD
from glassine.jit.numbers import Index, Number, number
from glassine.jit.sharing import planned_threads
from glassine.jit.targets import Target
from glassine.jit.tensor import Tensor

P = ParamSpec("P")


@dataclass(frozen=True)
class Address:
    """A kernel argument: the address of a slot's data, plus `offset` bytes."""

    slot: str
    offset: Dim = 0
    written: bool = False


@dataclass(frozen=True)
class Resident:
    """A kernel argument: the `address` of an object, which is asked again in each process that unpickles it."""

    owner: Any

    @property
    def address(self) -> int:
        """Where the object is, for as long as it lives."""
        return int(self.owner.address)


Argument: TypeAlias = "Address | Resident | Dim"


@dataclass(frozen=True)
class Launch:
    """A kernel bound to slots and sizes.

    The code is `void(block, begin, end, scratch)` and does iterations [begin, end) of `iterations`. The block holds the
    address of a zeroed failure record, then `arguments`. Each thread needs its own aligned `scratch` bytes.
    """

    name: str
    code: Code
    arguments: tuple[Argument, ...]
    iterations: Dim = 1
    cost: Dim = 0
    """Roughly how many CPU cycles one iteration takes."""
    scratch: Dim = 0
    failures: tuple[str, ...] = ()
    """The messages that the failure record may point at."""
    keep: object = None
    """Whatever must stay alive while the launch may run."""


_target: ContextVar[Target | None] = ContextVar("target", default=None)


@contextmanager
def compiling_for(target: Target) -> Iterator[None]:
    """Compile for `target` within this block."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def target() -> Target:
    """Return the target being compiled for."""
    return _target.get() or targets.current()


def requested_target() -> Target | None:
    """Return the target that `compiling_for` or the environment asks for, if either does."""
    return target() if _target.get() or os.environ.get(targets.SETTING) else None


class Kernel(Generic[P]):
    """A function in the kernel language. Its operands are the `Tensor`s among its arguments; the rest are constants."""

    def __init__(self, body: Callable[P, None]) -> None:
        self.body = body
        functools.update_wrapper(self, body)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        """Emit the body into the kernel being traced."""
        self.body(*arguments, **keywords)

    def launch(self, *arguments: P.args, **keywords: P.kwargs) -> Launch:
        """Trace the kernel for these operands. Calls that differ only in their slots share one trace."""
        operands: list[Tensor] = []
        call = _anonymous((arguments, tuple(keywords.items())), operands)
        try:
            hash(call)
        except TypeError:
            traced = _trace.__wrapped__(self, target(), planned_threads(), call, "")
        else:
            # 0, 0.0 and -0.0 are equal, but not as constants.
            traced = _trace(self, target(), planned_threads(), call, repr(call))

        def bind(argument: Argument) -> Argument:
            if not isinstance(argument, Address):
                return argument
            operand = operands[int(argument.slot)]
            return Address(operand.base, operand.offset * operand.dtype.itemsize, argument.written)

        return dataclasses.replace(traced, arguments=tuple(map(bind, traced.arguments)))


def kernel(body: Callable[P, None]) -> Kernel[P]:
    """Mark a function as a kernel. `range` unrolls; `loop`, `lanes` and `parallel` become native loops."""
    return Kernel(body)


def routine(body: Callable[..., Any]) -> Callable[[], Code]:
    """Mark a function of words as a plain native function. Calling the result gives its code, kept for good."""

    @functools.cache
    def build(chosen: Target) -> Code:
        with emitting(Emitter(chosen, len(inspect.signature(body).parameters))) as active:
            result = body(*(Number(word, i64) for word in active.function.parameters))
            if result is not None:
                give(result)
            return Code.of(active)

    return functools.wraps(body)(lambda: build(target()))


def invoke(code: Code, *arguments: Index) -> Number:
    """Call a routine from the function being traced. It is compiled once, however many kernels call it."""
    active = emitter()
    active.callees[code] = None
    return Number(active.intrinsic(code.symbol, WORD, [number(argument, i64).ir for argument in arguments]), i64)


@functools.lru_cache(maxsize=512)
def _trace(traced: Kernel[Any], chosen: Target, _threads: int, call: Any, _spelling: str) -> Launch:
    arguments, keywords = call
    with emitting(Emitter(chosen, 4)) as active:
        traced.body(*arguments, **dict(keywords))
        code = Code.of(active)
    passed = tuple(Address(key, 0, key in active.written) if isinstance(key, str) else key for key in active.arguments)
    iterations, cost = active.work or (1, 0)
    return Launch(traced.body.__name__, code, passed, iterations, cost, active.scratch, tuple(active.failures))


def _anonymous(argument: Any, operands: list[Tensor]) -> Any:
    """Return `argument` with each tensor in it numbered instead of named, and listed in `operands`."""
    if isinstance(argument, Tensor):
        operands.append(argument)
        return Tensor(str(len(operands) - 1), argument.dtype, argument.shape, argument.strides)
    if isinstance(argument, tuple | list):
        return tuple(_anonymous(part, operands) for part in argument)
    if dataclasses.is_dataclass(argument) and not isinstance(argument, type | DType):
        fields = {f.name: _anonymous(getattr(argument, f.name), operands) for f in dataclasses.fields(argument)}
        return type(argument)(**fields)
    return argument
