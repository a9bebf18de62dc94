"""An assembled plan: plain data that every executor of the plan shares.

Every instruction that can stop has a *request*, which tells Python what the stop means. Numbers in requests are
registers unless they say otherwise.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from glassine.dims import Symbol
from glassine.guards import Guard
from glassine.jit.compiler import Code
from glassine.jit.launch import Launch, Resident
from glassine.runtime.plan import Plan, Slot, Step


class FilledSlot(NamedTuple):
    """A slot that Python fills, and where the sizes of its array go, if its rank is known."""

    name: str
    sizes: range | None


class Compute(NamedTuple):
    """Run a Python step. `before` and `after` are the slots to empty then."""

    step: Step
    results: tuple[FilledSlot | None, ...]
    predicted_bytes: int
    before: tuple[str, ...]
    after: tuple[str, ...]


class Member(NamedTuple):
    """One step of a `Stretch`: its first instruction, the members it waits for, and the slots that die with it."""

    entry: int
    waits: tuple[int, ...]
    dying: tuple[str, ...]


class Stretch(NamedTuple):
    """Run these consecutive steps in parallel, as far as their hazards allow."""

    members: tuple[Member, ...]


class Grow(NamedTuple):
    """Make an arena hold `size` bytes, and with `keep`, what it holds now."""

    arena: int
    size: int
    keep: bool


class Edge(NamedTuple):
    """The start or the end of `Program.steps[step]`."""

    step: int
    starts: bool


class Poll(NamedTuple):
    """Check the deadline, cancellation and signals."""


class LaunchFailure(NamedTuple):
    """A launch failed: the one described at `register` or, if `indirect`, at the register that it holds."""

    register: int
    indirect: bool


class GuardFailure(NamedTuple):
    """A guard does not hold. `known` are the symbols that have values."""

    guard: Guard
    known: tuple[Symbol, ...]


class SizeMismatch(NamedTuple):
    """A run-time size differs from the expected one. `problem` has a {} for each of `shown`."""

    where: str
    problem: str
    shown: tuple[int, ...]


Request: TypeAlias = Compute | Stretch | Grow | Edge | Poll | LaunchFailure | GuardFailure | SizeMismatch


@dataclass(frozen=True, eq=False)
class Program:
    """The instructions of a plan and of those nested in it, and how to set up the registers that they run on."""

    FORMAT_VERSION: ClassVar[int] = 1
    """The version of its serialised form, `cache.records`. A program of another version is compiled again."""

    plan: Plan
    instructions: np.ndarray
    requests: Mapping[int, Request]
    """By position. An instruction that stops without one has overflowed."""
    registers: np.ndarray
    """What the registers hold at first."""
    pointers: np.ndarray
    """The registers that hold another's offset, to be turned into its address."""
    codes: tuple[tuple[int, Code | Resident], ...]
    """The registers that hold the address of native code, or of an object that it uses."""
    launches: Mapping[int, tuple[Step, Launch]]
    steps: tuple[Step, ...]
    flags: int
    """The first of two registers for each of `steps`, which make its start and its end stop."""
    slots: Mapping[str, Slot]
    inputs: tuple[FilledSlot, ...]
    """The plan's inputs, then any other slot that it reads without having written it."""
    symbols: Mapping[Symbol, int]
    addresses: Mapping[str, int]
    """The register with the address of each storage slot that native code or a view reads."""
    constants: Mapping[str, np.ndarray]
    """Read-only, and dense if they have an address."""
    homes: Mapping[str, int]
    """The arena of each storage slot that lies in one."""
    exclusive: Mapping[str, int]
    """The arena of each output that has one to itself, and so need not be copied."""
    borrowed: frozenset[str]
    """The inputs of loop bodies, whose addresses change from one iteration to the next."""
    arenas: tuple[int, ...]
    transient: tuple[str, ...]
    """The slots that Python steps fill and that no value stays in after a run."""
    interpreter: Code
    worker: Code
    """What the pool's threads run. With these two, a program that is read from disk needs no compiler."""
