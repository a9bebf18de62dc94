"""Fills the cache of models."""

from benchmarks.suites import Settings
from benchmarks.table import Table, count_column
from benchmarks.workloads import EVERYTHING


def fetch(settings: Settings) -> list[Table]:
    """Download or export every model now. Other suites do so on first use."""
    table = Table("Models", [count_column("MB")], corner="Model")
    for name, model in {workload.model.name: workload.model for workload in settings.workloads(EVERYTHING)}.items():
        with table.row(name):
            table.put(name, "MB", model.path().stat().st_size / 1e6)
    return [table]
