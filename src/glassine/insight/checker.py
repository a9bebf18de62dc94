"""Find the node where a model's results go wrong.

Every value that the optimised run stores is copied out of it, and the user's own graph is then replayed twice. From
those copies, which judges each step on the inputs that it really had, and so finds a *local* fault however early
rounding has drifted. And from the model's inputs alone, which shows how far it has drifted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from glassine.api import Model, compile
from glassine.api.capture import Sampler, inputs_for
from glassine.api.replay import Replay, Samples, enclosing, owners_of
from glassine.dtypes import DType
from glassine.errors import GlassineError, OptionError
from glassine.insight.agreement import Standard, relative_error
from glassine.insight.bisection import Culprit, Suspect, find_culprit
from glassine.insight.cuts import parts_ending_in
from glassine.insight.history import recipe_of
from glassine.insight.nonfinite import NonFiniteTracker
from glassine.insight.peer import onnxruntime_values
from glassine.insight.summary import Statistics, statistics_of
from glassine.ir import Constant, Graph, Input, Node, Origin, Value
from glassine.ops import If

JUDGES = {"reference": "the reference", "onnxruntime": "ONNX Runtime"}

_STEP_ROUNDING = 1e-4
"""What one f32 step may be off by. Winograd convolutions, the worst, reach about a tenth of it."""


@dataclass(frozen=True)
class Finding:
    """One place where the numbers go wrong.

    A "fault" is a step that is wrong on its own inputs. With "rounding" no step is, and yet an output has drifted too
    far. A "disagreement" is a node that ONNX Runtime and the reference compute differently.
    """

    kind: Literal["nan", "infinity", "fault", "rounding", "disagreement"]
    node: Origin
    problem: str
    result: Statistics
    inputs: tuple[Statistics, ...]
    inside: tuple[Origin, ...] = ()
    """The branches and loops around the node, from the innermost."""
    iteration: int | None = None
    """In a loop, how often the node had run before."""
    error: float | None = None
    step: str | None = None
    culprit: Culprit | None = None
    """For a fault, the rewrite that brought it in. Without one, the step's kernel is at fault."""

    def __str__(self) -> str:
        around = "".join(f" in {origin}" for origin in self.inside)
        when = "" if self.iteration is None else f", in iteration {self.iteration},"
        return f"{self.node}{around}{when} {self.problem}"


@dataclass(frozen=True)
class Check:
    """The result of `check`."""

    findings: tuple[Finding, ...]
    compared: int
    """How many values of the optimised run were compared."""
    step_error: float
    """The largest relative L2 error of a step on its own inputs."""
    output_error: float
    """The largest of an output."""
    _diagnosis: _Diagnosis = field(repr=False, compare=False)

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.findings

    def smallest(self) -> tuple[Graph, dict[str, Any]]:
        """Return the smallest sub-model found to show the first finding as well, and the feed that shows it."""
        if self.ok:
            raise OptionError("the check found nothing, so there is no failing sub-model")
        return self._diagnosis.smallest(self.findings[0])

    def __str__(self) -> str:
        passed = f"Nothing found in {self.compared:,} values: steps are within {self.step_error:.1e} on their own "
        return "\n".join(map(str, self.findings)) or f"{passed}inputs, and outputs within {self.output_error:.1e}."


def check(
    model: Model, feed: Mapping[str, Any], *, against: str = "reference", tolerance: float | None = None
) -> Check:
    """Run `model` on `feed`, and find the first NaN and the first node where it parts from the unoptimised model.

    Args:
        against: "reference" for the NumPy references, or "onnxruntime".
        tolerance: The relative L2 error that counts as parting. By default it follows from the precision.
    """
    if against not in JUDGES:
        raise OptionError(f'a model is checked against "reference" or "onnxruntime", not {against!r}')
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise OptionError(f"tolerance must be a number above 0, not {tolerance!r}")
    return _Diagnosis(model, feed, against, tolerance).diagnose()


class _Gap(NamedTuple):
    """How far apart two runs are in one value."""

    value: Value
    turn: int
    error: float


class _Diagnosis:
    """One run of a model, and its comparisons with the references."""

    def __init__(self, model: Model, feed: Mapping[str, Any], against: str, tolerance: float | None) -> None:
        self.recipe = recipe_of(model)
        self.graph, self.feed, self.against, self.tolerance = self.recipe.graph(), feed, against, tolerance
        self.owners = owners_of(self.graph)
        sampler = Sampler(self.graph, list)
        outputs = model.run(feed, observers=[sampler])
        self.inputs = inputs_for(self.graph, feed)
        self.taps, self.general = sampler.taps, sampler.plan is not model.plan
        computed = {name: x for name, x in self.graph.outputs.items() if x.producer.op not in (Input, Constant)}
        self.samples = sampler.samples | {value: [outputs[name]] for name, value in computed.items()}
        self.standard = Standard.of(self.graph, self.recipe.options.precision)
        self.places: dict[Finding, tuple[Value, int]] = {}

    def diagnose(self, *, bisect: bool = True) -> Check:
        tracker = NonFiniteTracker(self.graph)
        gaps, fault = self.judge_steps(self.samples, tracker)
        findings = []
        if (onset := tracker.first) and not (fault and onset.value is fault.value):
            kind, made = ("nan", "NaN") if onset.is_nan else ("infinity", "an infinity")
            problem = f"turns finite inputs into {made}" if onset.had_finite_inputs else f"is the first to give {made}"
            findings.append(self.finding(kind, onset.value, onset.turn, problem))
        if fault:
            findings.append(self.describe_fault(fault, bisect))
        if self.against == "reference":
            drift = self.drift_from_reference()
        else:
            drift, disputed = self.drift_from_peer()
            if disputed:
                problem = f"is computed differently by ONNX Runtime and the reference, by {disputed.error:.1e}"
                findings.append(self.finding("disagreement", *disputed[:2], problem, error=disputed.error))
        outputs = set(self.graph.outputs.values())
        output_error = max((gap.error for gap in drift if gap.value in outputs), default=0.0)
        if not findings:
            findings += self.describe_drift(drift, output_error)
        return Check(tuple(findings), len(drift), max((gap.error for gap in gaps), default=0.0), output_error, self)

    def judge_steps(self, samples: Samples, tracker: NonFiniteTracker | None = None) -> tuple[list[_Gap], _Gap | None]:
        """Return how far each sample is from what the references make of those before it, and the first too far."""
        gaps: list[_Gap] = []
        faults: list[_Gap] = []
        random: set[Value | None] = set()  # these two reach from a node as far as the next samples
        coarse: set[Value | None] = set()

        def visit(node: Node, operands: list[Any], results: list[Any], turn: int) -> None:
            is_random = _draws(node) or not random.isdisjoint(node.inputs)
            is_coarse = any(map(_is_narrow, (*operands, *results))) or not coarse.isdisjoint(node.inputs)
            held = list(results)
            for index, value in enumerate(node.outputs):
                if turn >= len(samples.get(value, ())):
                    random.update([value] * is_random)
                    coarse.update([value] * is_coarse)
                    continue
                held[index] = samples[value][turn]
                if not is_random:
                    gaps.append(_Gap(value, turn, relative_error(held[index], results[index])))
                    faults.extend(gaps[-1:] if gaps[-1].error > self.step_tolerance(is_coarse) else ())
            if tracker is not None:
                tracker.visit(node, operands, held, turn)

        try:
            Replay(self.graph, visit=visit).run(self.inputs, samples)
        except GlassineError:
            if not faults:  # after one, the samples need not fit the graph
                raise
        return gaps, next(iter(faults), None)

    def step_tolerance(self, is_coarse: bool) -> float:
        if is_coarse or self.recipe.options.precision != "f32":
            return self.tolerance or self.standard.tolerance / 3
        return self.tolerance or _STEP_ROUNDING

    def draws(self) -> Samples:
        """Return the random numbers of the run, so that a replay can use the same."""
        return {value: held for value, held in self.samples.items() if _draws(value.producer)}

    def drift_from_reference(self) -> list[_Gap]:
        gaps, draws = [], self.draws()

        def visit(node: Node, operands: list[Any], results: list[Any], turn: int) -> None:
            for value, result in zip(node.outputs, results):
                if turn < len(self.samples.get(value, ())) and value not in draws:
                    gaps.append(_Gap(value, turn, relative_error(self.samples[value][turn], result)))

        Replay(self.graph, visit=visit).run(self.inputs, draws)
        return gaps

    def drift_from_peer(self) -> tuple[list[_Gap], _Gap | None]:
        """Return how far the run is from ONNX Runtime's, and the first node where that is from the reference."""
        held = [x for node in self.graph for x in node.outputs if x in self.samples and x.origins]
        names = {next(iter(value.origins)): value for value in held}
        feed = {x.name: array for x, array in zip(self.graph.inputs, self.inputs) if x.name in self.feed}
        theirs = {names[name]: [x] for name, x in onnxruntime_values(self.recipe, feed, names).items()}
        gaps = [_Gap(value, 0, relative_error(self.samples[value][0], x)) for value, (x,) in theirs.items()]
        return gaps, self.judge_steps(theirs)[1]

    def describe_fault(self, fault: _Gap, bisect: bool) -> Finding:
        value, turn, error = fault
        culprit, problem = None, f"is off by {error:.1e} on its own inputs"
        if error == math.inf:
            problem = "differs from the reference in its shape, its NaNs or its infinities, on its own inputs"
        if bisect and value.origins:
            right = Replay(self.graph, [value]).run(self.inputs, self.draws()).get(value, [])[turn : turn + 1]
            suspect = Suspect(value, turn, lambda held: relative_error([held], right) > min(error, 1) / 2)
            culprit = find_culprit(self.recipe, self.graph, self.feed, suspect, general=self.general)
        if culprit is not None:
            problem += f'; rule "{culprit.rule}" changed the result when it rewrote {culprit.node or "a constant"}'
        elif bisect and value in self.taps:
            step = self.taps[value].step
            problem += f'; no rewrite explains that, so suspect the kernel of step "{step.name}" ({step.detail})'
        return self.finding("fault", value, turn, problem, error=error, culprit=culprit)

    def describe_drift(self, drift: Sequence[_Gap], output_error: float) -> Iterator[Finding]:
        limit = self.tolerance or self.standard.tolerance
        drawn = [value for node in self.graph.walk() if _draws(node) for value in node.outputs]
        has_same_draws = not drawn or (self.against == "reference" and all(x in self.samples for x in drawn))
        if output_error > limit and has_same_draws:
            value, turn, error = next(gap for gap in drift if gap.error > limit)
            problem = (
                f"is where the run first parts from {JUDGES[self.against]}, by {error:.1e}; every step is right on "
                f"its own inputs, so this is accumulated rounding, which grows to {output_error:.1e} in the outputs"
            )
            yield self.finding("rounding", value, turn, problem, error=error)

    def finding(self, kind: Any, value: Value, turn: int, problem: str, **details: Any) -> Finding:
        node, around = value.producer, list(enclosing(value.producer, self.owners))
        *operands, result = statistics_of([*node.inputs, value], self.recall([*node.inputs, value], turn))
        repeats = any(outer.op is not If for outer in around)
        found = Finding(kind, _origin(node), problem, result, tuple(operands), tuple(map(_origin, around)), **details)
        step = self.taps[value].step.name if value in self.taps else None
        found = replace(found, iteration=turn if repeats else None, step=step)
        self.places[found] = value, turn
        return found

    def recall(self, values: Sequence[Value | None], turn: int) -> list[Any]:
        """Return what `values` held in the run."""
        found = Replay(self.graph, list(filter(None, values))).run(self.inputs, self.samples)
        return [next(iter(found.get(value, [])[turn:]), None) if value else None for value in values]

    def smallest(self, finding: Finding) -> tuple[Graph, dict[str, Any]]:
        value, turn = self.places[finding]
        options = {name: x for name, x in vars(self.recipe.options).items() if name not in ("shapes", "target")}
        for part, cuts in parts_ending_in(value):
            part.info["opsets"] = self.graph.info.get("opsets", {})
            feed = {x.name: array for x, array in zip(part.inputs, self.recall(cuts, turn))}
            try:
                again = _Diagnosis(compile(part, **options), feed, self.against, self.tolerance).diagnose(bisect=False)
            except GlassineError:
                continue  # a cut may hide a size or a constant that the part needs
            if any((other.kind, other.node) == (finding.kind, finding.node) for other in again.findings):
                return part, feed
        return self.recipe.source.graph(), dict(self.feed)


def _origin(node: Node) -> Origin:
    return next(iter(node.origins), Origin(-1, node.name, node.op.name))


def _draws(node: Node) -> bool:
    """Say whether a node may give other results each time. Dropout does only when it is told to train."""
    return node.op.has("random") and (node.op.name != "Dropout" or len(node.inputs) > 2)


def _is_narrow(held: Any) -> bool:
    return isinstance(held, np.ndarray) and held.dtype.kind not in "bO" and DType.of(held.dtype).bits < 32
