"""Why a step got its kernel, as data. All prose about the choice is made from this."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Bid:
    """What one candidate answered for a node: a cost, or a reason why it cannot or may not take the node."""

    candidate: str
    format: str = ""
    """The number format, if it is a product."""
    cycles: float = 0
    """The expected cycles of one core in a typical run. They are compared only among the bids for one node."""
    reason: str = ""

    def __str__(self) -> str:
        who = f"{self.candidate} in {self.format}" if self.format else self.candidate
        if self.reason or self.cycles == math.inf:
            return f"{who}: {self.reason or 'it is a last resort'}"
        return f"{who}: about {self.cycles:,.0f} cycles" if self.cycles else who


@dataclass(frozen=True)
class Decision:
    """The bid that won a step, what it runs, and the bids that lost."""

    winner: Bid
    kernel: str
    precision: str = "f32"
    """What the factors of its products are rounded to: "f32", "bf16" or "int8"."""
    notes: tuple[str, ...] = ()
    losers: tuple[Bid, ...] = ()
    units: str = "f32"
    """The number format whose peak rate bounds it, such as "f32" or "bf16 tiles"."""

    def __str__(self) -> str:
        kernel = f"int8 {self.kernel}" if self.precision == "int8" else self.kernel
        return ", ".join((kernel, *self.notes, *["in bf16"] * (self.precision == "bf16")))
