"""How graphs, plans and built files refer to a node of the user's model."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """A node of the user's model. Names may repeat or be missing, so `index` identifies it."""

    index: int
    name: str
    op: str

    def __str__(self) -> str:
        return f'{self.op} "{self.name}"'
