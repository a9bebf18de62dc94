"""The cost of the passes on ever larger graphs."""

from benchmarks.suites import Settings
from benchmarks.table import Table


def growth(settings: Settings) -> list[Table]:
    """How the work of the passes grows with the size of the graph."""
    from benchmarks.growth import growth_table

    return [growth_table()]
