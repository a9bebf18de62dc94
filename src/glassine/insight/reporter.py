"""One page about a model: its graph, the plan that it became, and where the time goes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from glassine.api import Model
from glassine.errors import GlassineError
from glassine.insight.explainer import Explanation, Story, explain_with
from glassine.insight.history import History
from glassine.insight.memory import Meter, measure_bandwidth
from glassine.insight.profiler import Cost, Profile, profile_with, time_runs
from glassine.insight.tables import format_bytes, format_seconds
from glassine.ir import Graph, Node, Origin, pin
from glassine.ir.viewer import Box, Picture, draw, page
from glassine.runtime import Plan, Step
from glassine.runtime.liveness import storage_of

_MOST_SPANS = 5000
"""A long loop would give the timeline more marks than a browser draws smoothly."""


def report(model: Model, feed: Mapping[str, Any], *, title: str | None = None, runs: int | None = None) -> str:
    """Profile `model` on `feed`, and return the HTML of a page that needs no network."""
    watches = time_runs(model, feed, runs)
    history = History(model, watches[0].executor.plan, explain=True)
    timed, told = profile_with(watches, history), explain_with(history, [fate.node for fate in history.fates])
    costs = dict(zip(timed.plan.walk(), timed.steps))

    drawn = _with_sizes(history.source, feed)
    before, node_boxes = draw(drawn, "Your model")
    boxes_of: dict[Origin, list[int]] = {}
    for node, box in node_boxes.items():
        for origin in node.origins:
            boxes_of.setdefault(origin, []).append(box)
    for node in _not_run(drawn, costs):
        if node in node_boxes:
            before.boxes[node_boxes[node]].did_not_run = True
    for story in told.stories:
        for box in boxes_of.get(story.fate.node, ()):
            _tell(before.boxes[box], story)

    after, step_boxes = _draw_plan(timed.plan, costs, Meter(watches[0].executor))
    for step, box in step_boxes.items():
        after.boxes[box].links = links = [other for origin in step.origins for other in boxes_of.get(origin, ())]
        for other in links:
            before.boxes[other].links.append(box)
        if links:  # a step's time counts once, for the node that it is named after
            before.boxes[links[0]].seconds += costs[step].seconds
            after.boxes[box].scope = before.boxes[links[0]].scope

    time = format_seconds(timed.seconds).replace("us", "µs")
    summary = (
        f"{time} a run on {timed.threads} thread{'s' * (timed.threads > 1)} · "
        f"{len(timed.fates):,} nodes in {len(timed.steps):,} steps · values peak at {format_bytes(timed.memory.peak)}"
    )
    extras = {"summary": summary, "facts": _overview(timed, told), "run": _run(timed, costs, step_boxes)}
    return page(title or history.source.name or "model", [before, after], **extras)


def _with_sizes(graph: Graph, feed: Mapping[str, Any]) -> Graph:
    """Return `graph` typed for this feed, since numbers read better than formulas."""
    with contextlib.suppress(GlassineError):
        return pin(graph, {x.name: np.shape(feed[x.name]) for x in graph.inputs if x.has_shape and x.name in feed})
    return graph


def _not_run(graph: Graph, costs: Mapping[Step, Cost]) -> set[Node]:
    """Return the nodes in branches that were not taken and in loops that had no iterations."""
    steps_of: dict[Origin, list[Step]] = {}
    for step in costs:
        for origin in step.origins:
            steps_of.setdefault(origin, []).append(step)

    def calls(node: Node) -> list[int]:
        # The step of a branch or a loop runs whether or not the nodes in it do.
        steps = (step for origin in node.origins for step in steps_of.get(origin, ()))
        return [costs[step].calls for step in steps if node.regions or not step.regions]

    # A view or a folded node has no step to tell by, but a region runs either all of its steps or none.
    regions = (region for node in graph.walk() for region in node.regions)
    skipped = (region for region in regions if any(counts and not any(counts) for counts in map(calls, region)))
    return {node for region in skipped for node in region.walk() if not any(calls(node))}


def _tell(box: Box, story: Story) -> None:
    fate = story.fate
    happened = [f'Its step is "{fate.by}".' if box.did_not_run and fate.status == "step" else f"It {fate}."]
    happened += map(str, story.edits)
    box.facts = {"What became of it": happened, "Near misses": list(map(str, story.misses))} | box.facts
    box.is_idle = story.fate.status != "step"


def _draw_plan(plan: Plan, costs: Mapping[Step, Cost], meter: Meter) -> tuple[Picture, dict[Step, int]]:
    picture, boxes = Picture("Compiled plan", noun="step"), dict[Step, int]()
    slots = meter.slots
    writers: dict[str, list[int]] = {}

    def ports(names: tuple[str | None, ...]) -> list[str]:
        return [f"{name}: {meter.type_of(name) or '?'}" for name in names if name]

    def connect(names: tuple[str | None, ...], box: int) -> None:
        sources = (other for name in names if name for other in writers.get(storage_of(name, slots), ()))
        picture.edges += [(other, box, False) for other in dict.fromkeys(sources)]

    def place(steps: tuple[Step, ...]) -> None:
        for step in steps:
            for region in step.regions:
                place(region.steps)
            facts = {"Kernel": [f"{step.kind}: {step.detail}", *_speed(costs[step])]}
            facts |= {"Inputs": ports(step.inputs), "Outputs": ports(step.outputs)}
            drawn = Box(step.name, step.operator, (), facts, costs[step].seconds, did_not_run=not costs[step].calls)
            box = boxes[step] = picture.add(drawn)
            connect((*step.inputs, *(name for region in step.regions for name in region.outputs)), box)
            picture.edges += [(boxes[other], box, True) for other in step.after if other in boxes]
            for name in filter(None, step.outputs):
                writers.setdefault(storage_of(name, slots), []).append(box)

    for name in plan.inputs:
        writers[name] = [picture.add(Box(name, "Input", facts={"Outputs": ports((name,))}))]
    place(plan.steps)
    return picture, boxes


def _speed(cost: Cost) -> list[str]:
    if not cost.calls:
        return []
    speed = [f"{cost.gflops:,.1f} GFLOP/s, {cost.share_of_peak:.0%} of the peak"] if cost.flops else []
    return [*speed, f"{format_bytes(cost.bytes)} read and written" + (f" in {cost.calls:,} calls" * (cost.calls > 1))]


def _run(timed: Profile, costs: Mapping[Step, Cost], boxes: Mapping[Step, int]) -> dict[str, Any]:
    spans = [(boxes[step], lane, start / 1e9, end / 1e9) for step, lane, start, end in timed.timeline[:_MOST_SPANS]]
    working = {step: cost for step, cost in costs.items() if cost.flops and cost.bytes and cost.seconds}
    is_whole = len(spans) == len(timed.timeline)
    return {
        "seconds": timed.seconds if is_whole else spans[-1][-1],
        "note": "the median run" if is_whole else f"the first {len(spans):,} of {len(timed.timeline):,} calls",
        "runs": timed.runs,
        "spans": spans,
        "enclosing": [box for step, box in boxes.items() if step.regions],
        "peaks": dict(timed.peaks),
        "bandwidth": measure_bandwidth(timed.threads) / 1e9,
        "points": [(boxes[step], cost.flops / cost.bytes, cost.gflops) for step, cost in working.items()],
    }


def _overview(timed: Profile, told: Explanation) -> dict[str, list[str]]:
    return {
        "Near misses": list(map(str, told.misses)),
        "Steps in NumPy": [f"{kernel.step}: {kernel.choice}" for kernel in told.fallbacks],
        "Alive at the memory peak": [f"{format_bytes(size)}: {name}" for name, size in timed.memory.alive.items()],
    }
