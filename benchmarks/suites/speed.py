"""Latency: against the peers, and between glassine's own executors and backends."""

import sys
from dataclasses import replace

from benchmarks.engines import Engine
from benchmarks.probe import Probe
from benchmarks.race import NUMPY_STEPS, ROUND_SECONDS, race
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column, ratio_column
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import EVERYTHING, F32, FURTHER, QUANTIZED, Workload

OVER_FASTER = "over the faster"
OVER_ONEDNN = "jit over onednn"
SHARE_OF_PEAK = "share of peak"

_SURVEY_PATIENCE = 45
_CHOICES = [{}, {"executor": "serial"}, {"executor": "dag"}, {"backend": "jit"}, {"backend": "onednn"}]


def speed(settings: Settings) -> list[Table]:
    """The f32 workloads against ONNX Runtime and OpenVINO."""
    return [_against_peers("Speed", settings.workloads(F32), settings)]


def further(settings: Settings) -> list[Table]:
    """The same race on models that nothing is tuned for."""
    return [_against_peers("Further models", settings.workloads(FURTHER), settings)]


def quantized(settings: Settings) -> list[Table]:
    """The same race on int8 files."""
    return [_against_peers("Quantised models", settings.workloads(QUANTIZED), settings)]


def executors(settings: Settings) -> list[Table]:
    """Each executor and backend of glassine, beside its automatic choice."""
    engines = [
        replace(engine, options=options)
        for engine in settings.engines(["glassine"])
        for options in ([{}] if engine.is_peer else _CHOICES)
    ]
    table = Table(f"Executors and backends, ms, {settings.conditions}", [Column(engine.label) for engine in engines])
    for workload in settings.workloads({name: EVERYTHING[name] for name in ("branches", "resnet50", "minilm-128")}):
        with table.row(workload.name):
            race(table, workload, engines, settings.rounds)
    return [table]


def backends(settings: Settings) -> list[Table]:
    """Our kernels against oneDNN's on every f32 workload: the evidence for what backend="auto" picks."""
    (ours,) = replace(settings, libraries=["glassine"]).engines()
    engines = [replace(ours, options={"backend": backend}) for backend in ("jit", "onednn")]
    columns = [*(Column(engine.label) for engine in engines), ratio_column(OVER_ONEDNN)]
    table = Table(f"Backends, ms, {settings.conditions}", columns)
    for workload in settings.workloads(F32):
        with table.row(workload.name):
            race(table, workload, engines, settings.rounds)
            jit, onednn = (table.number(workload.name, engine.label) for engine in engines)
            table.put_ratio(workload.name, OVER_ONEDNN, onednn, jit)
    return [table]


SUITES = (speed, further, quantized, executors, backends)


def survey(title: str, workloads: list[Workload], settings: Settings, seconds: float = ROUND_SECONDS) -> Table:
    """Race the peers with every feed checked and NumPy steps counted. An engine that hangs soon fails its cell."""
    engines = [replace(engine, patience=_SURVEY_PATIENCE) for engine in settings.engines()]
    peers = [engine.label for engine in engines if engine.is_peer]
    columns = [*(Column(engine.label) for engine in engines), ratio_column(OVER_FASTER), count_column(NUMPY_STEPS)]
    table = Table(f"{title}, ms, {settings.conditions}", columns)
    for workload in workloads:
        with table.row(row := workload.name):
            race(table, workload, engines, settings.rounds, seconds, thorough=True)
            faster = min(filter(None, (table.number(row, peer) for peer in peers)), default=None)
            table.put_ratio(row, OVER_FASTER, faster, table.number(row, "glassine"))
    return table


def _against_peers(title: str, workloads: list[Workload], settings: Settings) -> Table:
    engines = settings.engines()
    peers = [engine.label for engine in engines if engine.is_peer]
    ours = next((engine for engine in engines if not engine.is_peer), None)
    table = Table(f"{title}, ms, {settings.conditions}", [Column(engine.label) for engine in engines])
    if ours:
        table.columns += [ratio_column(f"over {peer}") for peer in peers]
    if ours and len(peers) > 1:
        table.columns.append(ratio_column(OVER_FASTER))

    for workload in workloads:
        with table.row(workload.name):
            race(table, workload, engines, settings.rounds)
            if ours:
                _put_speedups(table, workload.name, ours.label, peers)
    if ours and any(workload.gflop for workload in workloads) and (peak := _peak(ours, settings.rounds)):
        _put_shares(table, workloads, ours.label, peak)
    return table


def _put_speedups(table: Table, row: str, ours: str, peers: list[str]) -> None:
    times = {peer: time for peer in peers if (time := table.number(row, peer))}
    for peer, time in times.items():
        table.put_ratio(row, f"over {peer}", time, table.number(row, ours))
    table.put_ratio(row, OVER_FASTER, min(times.values(), default=None), table.number(row, ours))


def _put_shares(table: Table, workloads: list[Workload], ours: str, peak: float) -> None:
    table.title += f", FMA peak {peak:.0f} GFLOP/s"
    table.columns.append(Column(SHARE_OF_PEAK, "{:.0%}".format))
    for workload in workloads:
        if workload.gflop:
            table.put_ratio(
                workload.name, SHARE_OF_PEAK, 1e3 * workload.gflop / peak, table.number(workload.name, ours)
            )


def _peak(engine: Engine, tries: int) -> float | None:
    """The best of several measurements, because the peak can dip for a while."""
    try:
        with Worker(engine) as worker:
            return max(worker.call(Probe.peak_gflops) for _ in range(tries))
    except EngineError as error:
        print(f"cannot measure the FMA peak: {error}", file=sys.stderr)
        return None
