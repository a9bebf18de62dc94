"""Named places for values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from glassine.errors import GraphError, did_you_mean


class Workspace(MutableMapping[str, Any]):
    """Slots by name. A slot that exists but is empty holds `None`.

    It holds a plan's inputs and outputs and what Python steps give. What native steps write lies in the arenas of an
    executor, where observers can see it.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.slots: dict[str, Any] = dict(values or {})

    def create(self, name: str) -> None:
        """Add an empty slot, unless there is a slot of that name."""
        self.slots.setdefault(name, None)

    def __getitem__(self, name: str) -> Any:
        if name not in self.slots:
            raise MissingSlotError(f'the workspace has no slot "{name}"' + did_you_mean(name, self.slots))
        return self.slots[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.slots[name] = value

    def __delitem__(self, name: str) -> None:
        del self.slots[name]

    def __contains__(self, name: object) -> bool:
        return name in self.slots

    def __iter__(self) -> Iterator[str]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)


class MissingSlotError(GraphError, KeyError):
    """A workspace has no slot of some name."""

    __str__ = GraphError.__str__
