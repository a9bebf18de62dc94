"""The functions that register operators on demand. `ir.lookup` calls them when it misses a name.

They let the graph find operators without knowing where they are defined, and a cached model start without them.
"""

from collections.abc import Callable

OPERATOR_PROVIDERS: list[Callable[[], object]] = []
