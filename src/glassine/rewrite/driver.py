"""The node-pass driver: one queue that takes every node through the passes, predecessors first, until nothing changes.

A node is *admitted* once it has been queued, and *ready* when all its predecessors are admitted. A round ends when
nothing more can be admitted; the nodes that passes asked to see again start the next.
"""

from __future__ import annotations

import heapq
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from glassine import ir
from glassine.dims import Symbol
from glassine.dtypes import TensorType, Type
from glassine.errors import GlassineError, GraphError, OptionError, PassError
from glassine.ir import Constant, Graph, Node, Op, Origin
from glassine.ir.order import has_side_effects
from glassine.rewrite import edit
from glassine.rewrite.report import ConvergenceError, NearMiss, Report, Rewrite

Pass: TypeAlias = "Callable[[Node, Visit], None]"
"""A function of the node being visited and the `Visit`. Its `__name__` is what errors and the journal show.

It may have the attributes `roots`, the operators that it is for, and `reach`, how many levels of producers it looks at.
"""


_Allow: TypeAlias = "Callable[[int, str, Node], bool]"
_oversight: ContextVar[tuple[bool, _Allow | None] | None] = ContextVar("oversight", default=None)


@contextmanager
def overseen(*, explain: bool = False, allow: _Allow | None = None) -> Iterator[None]:
    """Give every `drive` within the block these two options, so that a tool can look into a whole pipeline."""
    token = _oversight.set((explain, allow))
    try:
        yield
    finally:
        _oversight.reset(token)


def drive(
    graph: Graph,
    passes: Pass | Iterable[Any],
    *,
    sweep: bool = True,
    max_rounds: int = 1000,
    max_visits: int | None = None,
    max_depth: int = 64,
    on_limit: Literal["error", "warn"] = "error",
    reinfer: bool = True,
    verify: bool = False,
    explain: bool = False,
    allow: Callable[[int, str, Node], bool] | None = None,
) -> Report:
    """Run `passes` (rules, rule sets and node passes) on every node of `graph` and its regions, in place.

    `sweep` reaches the nodes that passes add or cut off. `max_visits` defaults to 1000 for each node. `reinfer` brings
    the types downstream of a replacement up to date. `verify` checks the graph after every pass that edits it.
    `explain` records near misses. `allow(index, rule, node)` is asked before each rewrite, for bisecting them.
    """
    flat = flatten(passes)
    explain, allow = _oversight.get() or (explain, allow)
    if not flat:
        raise OptionError("the driver needs at least one pass")
    if on_limit not in ("error", "warn"):
        raise OptionError(f'on_limit must be "error" or "warn", not {on_limit!r}')
    max_visits = 1000 * _size(graph, max_depth) if max_visits is None else max_visits
    run = _Run(flat, sweep, max_rounds, max_visits, max_depth, reinfer, verify, explain, allow)
    try:
        Visit(run, graph, 0).drive()
    except ConvergenceError as error:
        if on_limit == "error":
            raise
        warnings.warn(str(error), RuntimeWarning, stacklevel=2)
    finally:
        run.report.near_misses = list(run.misses.values())
    return run.report


def flatten(passes: Pass | Iterable[Any]) -> list[Pass]:
    """List the single passes in any nesting of lists and rule sets."""
    if callable(passes) and not isinstance(passes, Op | type):
        return [passes]
    if isinstance(passes, str) or not isinstance(passes, Iterable):
        raise OptionError(f"{passes!r} is not a pass: give a rule, a rule set or a function of (node, visit)")
    return [single for part in passes for single in flatten(part)]


def name_of(single: Pass) -> str:
    """Return the name under which a pass appears in errors and in the journal."""
    return getattr(single, "__name__", None) or type(single).__name__


@dataclass
class _Run:
    """The state shared by the drives of a graph and of its regions."""

    passes: list[Pass]
    sweep: bool
    max_rounds: int
    max_visits: int
    max_depth: int
    reinfer: bool
    verify: bool
    explain: bool
    allow: Callable[[int, str, Node], bool] | None
    report: Report = field(default_factory=Report)
    misses: dict[tuple[str, Node], NearMiss] = field(default_factory=dict)
    proposals: int = 0
    index: dict[Op, tuple[list[Pass], int]] = field(default_factory=dict)

    def passes_for(self, op: Op) -> tuple[list[Pass], int]:
        """Return the passes that apply to `op`, and the farthest that any of them looks upstream."""
        if op not in self.index:
            chosen = [single for single in self.passes if op in (getattr(single, "roots", None) or (op,))]
            self.index[op] = chosen, max((getattr(single, "reach", 1) for single in chosen), default=-1)
        return self.index[op]


class Visit:
    """The driver's interface for passes. There is one for each graph or region being driven."""

    def __init__(self, run: _Run, graph: Graph, depth: int) -> None:
        self.graph, self.report, self.explain = graph, run.report, run.explain
        self.after_subgraphs = False
        """Whether this is the second visit of a node that owns regions, after they were driven."""
        self.state: dict[Any, Any] = {}
        """Where passes keep what they learn about this graph, each under a key of its own."""
        self.added: list[Node] = []
        """The nodes that the running pass has added."""
        self._run, self._depth = run, depth
        self._pass: Pass = run.passes[0]
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._queue: deque[Node] = deque()
        self._admitted: set[Node] = set()
        self._awaited: dict[Node, list[Node]] = {}  # the predecessors not yet seen to be admitted
        self._visited: dict[Node, int] = {}  # with the number of the last visit
        self._edited: dict[Node, None] = {}  # the candidates for the next sweep
        self._requests: list[Node] = []
        self._pending: dict[Node, None] = {}
        self._touched: dict[Node, int] = {}  # with the number of the visit that touched it
        self._doomed: dict[Node, None] = {}
        self._stale: set[Node] = set()
        self._retype: list[tuple[int, int, Node]] = []  # a heap of the stale nodes whose visit is past
        self._lost: set[Symbol] = set()
        self._live: dict[Node, None] = {}  # the nodes that the results depended on when the drive began

    @property
    def name(self) -> str:
        """The name of the running pass."""
        return name_of(self._pass)

    def revisit(self, node: Node) -> None:
        """Ask to see `node` again. The request is dropped if the node is not ready when the pass returns."""
        self._requests.append(node)

    def mark_deleted(self, node: Node) -> None:
        """Take `node` out of the graph. Its outputs must be unused by the time that the pass returns."""
        if node.graph is None or node in self._doomed:
            return
        if node.graph is not self.graph:
            raise GraphError(f"{node} is not in the graph being driven")
        self.record(node, removed=(*node.origins, *edit.origins_within(node)), erased=int(node.op is not Constant))
        if any(value.is_used for value in node.outputs):
            self._doomed[node] = None
        else:
            edit.erase(node)

    def remove(self, node: Node, io_map: Sequence[int], *, allow_dangling: bool = False) -> None:
        """Isolate `node`, mark it deleted and ask to see its former neighbours again."""
        if node.graph not in (None, self.graph):
            raise GraphError(f"{node} is not in the graph being driven")
        before, after = node.predecessors, node.successors
        edit.isolate(node, io_map, allow_dangling=allow_dangling)
        self.mark_deleted(node)
        self._requests += (*before, *after)
        self.touch(after)

    def touch(self, nodes: Iterable[Node], *, downstream: bool = True) -> None:
        """Say that `nodes` changed: they are seen again, and so is each node `downstream` whose passes reach them."""
        for node in nodes:
            if node in self._visited:
                if downstream:
                    self._touched[node] = self.report.visits
                else:
                    self._pending[node] = None

    def retype(self, nodes: Iterable[Node]) -> None:
        """Infer the types of `nodes` again before any pass sees them. Changes spread to their consumers."""
        for node in nodes if self._run.reinfer else ():
            if node not in self._stale:
                self._stale.add(node)
                if node in self._visited:
                    heapq.heappush(self._retype, (self._visited[node], self._position[node], node))

    def allows(self, node: Node) -> bool:
        """Ask the caller's `allow` hook whether the running pass may rewrite `node`."""
        run = self._run
        run.proposals += 1
        return run.allow is None or run.allow(run.proposals - 1, self.name, node)

    def record(
        self,
        node: Node,
        *,
        removed: Iterable[Origin] = (),
        absorbed: Iterable[Origin] = (),
        erased: int = 0,
        added: int = 0,
    ) -> None:
        """Enter in the journal that the running pass rewrote `node`."""
        taken = tuple(absorbed) if self.explain else ()
        self.report.journal.append(Rewrite(self.name, tuple(node.origins), tuple(removed), erased, added, taken))
        self._run.misses.pop((self.name, node), None)

    def decline(self, node: Node, reason: str) -> None:
        """Note why the running pass left `node` alone, if near misses were asked for."""
        if self.explain:
            self._run.misses[self.name, node] = NearMiss(self.name, node, tuple(node.origins), reason)

    def drive(self) -> None:
        """Run the rounds. Only the driver calls this."""
        guards = len(self.graph.guards)
        self._live = _live_nodes(self.graph) if any(node.guards for node in self.graph.nodes) else {}
        edits = self.report.edits
        self.graph.listeners.append(self._on_edit)
        try:
            with ir.building(self.graph):
                self._run_rounds()
        finally:
            self.graph.listeners.remove(self._on_edit)
            unvisited = [node for node in self.graph.nodes if node not in self._visited]
            self.report.unvisited += unvisited
            if self.report.edits != edits:
                self._keep_bypassed_guards()
            if self._lost or len(self.graph.guards) > guards:
                self._tidy_guards()
        if unvisited and self._run.sweep:
            raise GraphError(f"the graph has a cycle, so no pass could reach {_list(unvisited)}")
        while node := next((n for n in unvisited if n in self._stale), None):
            self._infer(node)

    def _run_rounds(self) -> None:
        run, graph, queue = self._run, self.graph, self._queue
        starts = [node for node in graph.nodes if self._is_ready(node)]
        rounds = 0
        while starts:
            if rounds == run.max_rounds:
                raise self._limit(f"{rounds} rounds", starts)
            rounds += 1
            if not self._depth:
                self.report.rounds = rounds
            self._admitted.update(starts)
            queue.extend(starts)
            while queue or (run.sweep and self._sweep()):
                node = queue.popleft()
                self._pending.pop(node, None)
                if node.graph is graph:
                    self._admit(node.successors)
                    self._visit_with_regions(node)
            self._spread_touches()
            starts = [node for node in self._pending if node.graph is graph]
            self._pending.clear()

    def _admit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._admitted and node.graph is self.graph and self._is_ready(node):
                self._admitted.add(node)
                self._queue.append(node)

    def _is_ready(self, node: Node) -> bool:
        # What is left is remembered, so that a node with many inputs costs their number, not its square.
        awaited = self._awaited.pop(node, None) or node.predecessors
        while awaited and (awaited[-1] in self._admitted or awaited[-1].op.has("back_edge")):
            awaited.pop()
        if awaited:
            self._awaited[node] = awaited
        return not awaited

    def _sweep(self) -> bool:
        edited, self._edited = self._edited, {}
        self._admit(sorted(edited, key=self._position.__getitem__))
        return bool(self._queue)

    def _spread_touches(self) -> None:
        """Ask for each node that has not been visited since something within reach of its passes changed."""
        level, self._touched = self._touched, {}
        spread: dict[Node, int] = {}
        for distance in range(max(getattr(single, "reach", 1) for single in self._run.passes) + 1):
            following: dict[Node, int] = {}
            for node, when in level.items():
                if node.graph is not self.graph or spread.get(node, -1) >= when:
                    continue
                spread[node] = when
                if self._visited.get(node, 0) <= when and distance <= self._run.passes_for(node.op)[1]:
                    self._pending[node] = None
                for value in node.outputs:
                    for user, _ in value.uses:
                        following[user] = max(when, following.get(user, 0))
            level = following

    def _visit_with_regions(self, node: Node) -> None:
        if node in self._stale:
            self._infer(node)
            self._infer_visited()
        self._visit(node)
        if node.graph is self.graph and node.attributes and (regions := node.regions):
            if self._depth == self._run.max_depth:
                raise PassError(f"the regions of {node} are nested more than {self._depth} deep")
            for region in regions:
                if "error" not in region.info:  # else it cannot run with these inputs, and its types are stale
                    Visit(self._run, region, self._depth + 1).drive()
            self.after_subgraphs = True
            self._visit(node)
            self.after_subgraphs = False

    def _visit(self, node: Node) -> None:
        report = self.report
        if report.visits >= self._run.max_visits:
            raise self._limit(f"{report.visits} visits", [node, *self._queue, *self._pending])
        self._visited[node] = report.visits = report.visits + 1
        for self._pass in self._run.passes_for(node.op)[0]:  # noqa: B020
            edits = report.edits
            try:
                self._pass(node, self)
                if report.edits != edits or self._requests or self._doomed:
                    self._settle(report.edits != edits)
            except ConvergenceError:
                raise
            except Exception as error:
                problem = error if isinstance(error, GlassineError) else f"{type(error).__name__}: {error}"
                raise PassError(f'pass "{self.name}" failed on {node}: {problem}') from error
            if self._retype:
                self._infer_visited()
            if node.graph is None:
                break

    def _settle(self, edited: bool) -> None:
        """Carry out what the pass that has just returned asked for."""
        self.added.clear()
        doomed, self._doomed = [node for node in self._doomed if node.graph is not None], {}
        for node in doomed:
            node.disconnect()
        for node in doomed:
            edit.erase(node)
        for node in self._requests:
            if node.graph is self.graph and node not in self._pending and self._is_ready(node):
                self._pending[node] = None
        self._requests.clear()
        if self._run.verify and (edited or doomed):
            ir.verify(self.graph)

    def _on_edit(self, node: Node) -> None:
        self.report.edits += 1
        self._awaited.pop(node, None)
        if node.graph is not self.graph:
            self._lost.update(node.symbols)
            if node in self._live:
                del self._live[node]
                self.graph.guards += node.guards
            return
        if node not in self._position:
            self._position[node] = len(self._position)
            self.added.append(node)
        if node not in self._admitted:
            self._edited[node] = None

    def _infer_visited(self) -> None:
        """Update the stale nodes whose visit is past. The others wait for theirs, which keeps the work linear."""
        while self._retype:
            node = heapq.heappop(self._retype)[-1]
            if node in self._stale:
                self._infer(node)
                self.touch([node])

    def _infer(self, node: Node) -> None:
        self._stale.discard(node)
        if node.graph is not self.graph or node.op.schema is None:
            return
        types, symbols = [value.type for value in node.outputs], node.symbols
        self.graph.infer(node)
        self._lost.update(set(symbols) - set(node.symbols))
        for value, before in zip(node.outputs, types):
            if tells_more(value.type, before):
                self.retype(value.consumers)

    def _keep_bypassed_guards(self) -> None:
        """Keep the guards of the nodes that passes have cut off from the results without erasing them."""
        if guarded := [node for node in self._live if node.guards]:
            live = _live_nodes(self.graph)
            self.graph.guards += [guard for node in guarded if node not in live for guard in node.guards]

    def _tidy_guards(self) -> None:
        """Keep each guard once, and none on a size that no node measures any more."""
        lost = self._lost.difference(symbol for node in self.graph.nodes for symbol in node.symbols)
        kept = {(g.left, g.relation, g.right, g.assumed): g for g in self.graph.guards[::-1]}
        self.graph.guards = [guard for guard in kept.values() if lost.isdisjoint(guard.symbols)][::-1]

    def _limit(self, reached: str, pending: Iterable[Node]) -> ConvergenceError:
        self.report.converged = False
        live = [node for node in dict.fromkeys(pending) if node.graph is self.graph]
        message = f"the passes did not converge in {reached}; still pending: {_list(live)}"
        if busy := Counter(rewrite.rule for rewrite in self.report.journal[-100:]):
            message += "; the last rewrites were by " + ", ".join(f'"{name}"' for name, _ in busy.most_common(4))
        return ConvergenceError(message, self.report, live)


def tells_more(new: Type | None, old: Type | None) -> bool:
    """Say whether what was inferred from `old` is out of date now that the type is `new`."""
    if new != old:
        return new is not None
    if not isinstance(new, TensorType) or not isinstance(old, TensorType) or old.constant is not None:
        return False
    if new.contents is None or old.contents is None or new.constant is not None:
        return new.contents is not None or old.contents is not None
    return bool(new.contents.tolist() != old.contents.tolist())


def _live_nodes(graph: Graph) -> dict[Node, None]:
    """Return the nodes that the outputs and side effects depend on. Unlike `ir.order`, it accepts a cycle."""
    pending = [value.producer for value in graph.outputs.values()]
    pending += filter(has_side_effects, graph.nodes)
    live: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) not in live:
            live[node] = None
            pending += node.predecessors
    return live


def _size(graph: Graph, depth: int) -> int:
    regions = (region for node in graph.nodes if node.op is not Constant for region in node.regions)
    return len(graph) + (sum(_size(region, depth - 1) for region in regions) if depth > 0 else 0)


def _list(nodes: Sequence[Node]) -> str:
    return ", ".join(map(str, nodes[:8])) + (f" and {len(nodes) - 8} more" if len(nodes) > 8 else "")
