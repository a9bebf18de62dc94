"""Put what a rule built in the place of the node that it matched, and clear away what that leaves dead.

Unlike `isolate`, this adds no control edge where there was none: such edges would keep dead arithmetic alive.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType
from glassine.errors import PassError
from glassine.ir import Constant, Input, Node, Origin, Value
from glassine.ir.order import has_side_effects
from glassine.ir.sizes import complexity
from glassine.rewrite.driver import Visit, tells_more
from glassine.rewrite.edit import erase, is_needed, origins_within, restate_guards, wait_for
from glassine.rewrite.report import ConvergenceError

_REPEATS = 32
"""One rule may rebuild one spot from the same operands this often before that is taken for a loop."""

_FEW_USES = 4
"""A value with more uses than this is inside no pattern, so losing one of them cannot let a pattern match."""


def substitute(node: Node, result: Any, visit: Visit, *, index: int = 0) -> bool:
    """For a node pass: do with `result` what is done with a rule's, and say whether it replaced `node`.

    A single value stands for output `index`. If nothing is replaced, the nodes that the pass added are erased.
    """
    if result is not None and not isinstance(result, str):
        try:
            replacements = _replacements(node, result, index, visit)
            result = _obstacle(node, replacements, visit.added)
        except PassError:
            discard(visit.added)
            raise
        if result is None and visit.allows(node):
            _commit(node, replacements, visit)
            visit.added.clear()
            return True
    if visit.added:
        discard(visit.added)
    if result is not None:
        visit.decline(node, result)
    return False


def _replacements(node: Node, result: Any, index: int, visit: Visit) -> list[Value | None]:
    given = list(result) if isinstance(result, tuple | list) else [*[None] * index, result]
    values = [visit.graph.add_constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in given]
    if not all(value is None or isinstance(value, Value) for value in values):
        raise PassError(f"a rule returns values, arrays, a reason or None, not {result!r}")
    return (values + [None] * len(node.outputs))[: len(node.outputs)]


def _obstacle(root: Node, replacements: Sequence[Value | None], built: Sequence[Node]) -> str | None:
    """Say why `replacements` cannot stand for the outputs of `root`, if so. A wrong type is an error in the rule."""
    if all(new is None or new is old for old, new in zip(root.outputs, replacements)):
        return "it gave back the node's own outputs"
    for old, new in zip(root.outputs, replacements):
        if new is None and old.is_used:
            return f"output {old.index} is in use and has no replacement"
        if new is not None:
            _check_type(old, new)
            if old.exports and root.control_predecessors and not _can_wait(new.producer, built):
                return "no node would be left to carry its control edges to the graph's output"
    return None


def _commit(root: Node, replacements: Sequence[Value | None], visit: Visit) -> None:
    """Make everything that used the outputs of `root` use `replacements`."""
    built = dict.fromkeys(visit.added)
    pairs = [(old, new) for old, new in zip(root.outputs, replacements) if new is not None and new is not old]
    readers = [_rewire(old, new, built) for old, new in pairs]
    heirs = list(dict.fromkeys(new.producer for _, new in pairs))
    inputs, awaiting = root.inputs, list(root.control_successors)
    effects = [node for node in built if has_side_effects(node)] if awaiting or root.control_predecessors else []
    for successor in awaiting:
        wait_for(successor, (heir for heir in (*heirs, *effects) if heir.op not in (Constant, Input)))
    for node in effects:
        wait_for(node, root.control_predecessors)

    survives = any(value.is_used for value in root.outputs)
    erased, awaited, bereft = _erase_dead([] if survives else [root], built)
    if awaited:
        carriers = [heir for heir in heirs if heir.graph is not None and _can_wait(heir, built)]
        others = [user for users, (_, new) in zip(readers, pairs) if new.producer not in carriers for user in users]
        for node in (*carriers, *others, *(awaiting if len(carriers) < len(heirs) else ())):
            wait_for(node, (other for other in awaited if other.graph is not None))

    dead = [node for node in erased if node not in built]
    new_nodes = [node for node in built if node.graph is not None and node.op is not Constant]
    visit.graph.guards += [guard for node in dead for guard in node.guards]
    lost = {symbol for node in erased for symbol in node.symbols}
    restate_guards(visit.graph, pairs, lost)
    for (old, new), users in zip(pairs, readers):
        if new.producer in built:
            new.producer.name = new.producer.name or root.name
            new.producer.metadata = new.producer.metadata or dict(root.metadata)
            _keep_simpler_sizes(old, new, lost)
        if tells_more(new.type, old.type):
            visit.retype(users)
        visit.touch(users)
    _touch_producers(bereft, visit)

    twins = [heir for heir in heirs if heir.op is root.op and heir.inputs == inputs and heir.op is not Constant]
    # A node copied out of a region has origins already, and does none of the work of the node that held it.
    successors = [node for node in new_nodes if not node.origins] if new_nodes else twins
    absorbed = [origin for node in dead for origin in node.origins] if successors and visit.explain else []
    removed = _pass_on_origins([root, *dead] if survives else dead, successors)
    if within := [origin for node in dead for origin in origins_within(node)]:
        kept = {origin for node in built if node.graph is not None for origin in (*node.origins, *origins_within(node))}
        kept.update(origin for twin in twins for origin in origins_within(twin))
        removed += tuple(origin for origin in within if origin not in kept)
    count = sum(node.op is not Constant for node in dead)
    visit.record(root, removed=removed, absorbed=absorbed, erased=count, added=len(new_nodes))
    if new_nodes:
        _watch_for_loop(root, new_nodes, visit)


def discard(built: list[Node]) -> None:
    """Erase what a rule built before it declined."""
    for node in built:
        node.disconnect()
    for node in built:
        if node.graph is not None:
            node.graph.erase(node)
    built.clear()


def prune(candidates: Iterable[Node], visit: Visit) -> None:
    """Erase those of `candidates` that nothing needs, then whatever only they needed, and enter that in the journal."""
    erased, _, bereft = _erase_dead([], candidates, through_control=True)
    if erased:
        _touch_producers(bereft, visit)
        removed = tuple(origin for node in erased for origin in (*node.origins, *origins_within(node)))
        count = sum(node.op is not Constant for node in erased)
        visit.record(erased[0], removed=removed, erased=count)


def _check_type(old: Value, new: Value) -> None:
    if new.graph is not old.graph:
        raise PassError(f"its replacement {new} is not in the graph")
    before, after = old.type, new.type
    fits = before is None or after is None or type(before) is type(after)
    if isinstance(before, TensorType) and isinstance(after, TensorType):
        fits = before.dtype is after.dtype
        if before.known_shape is not None and after.known_shape is not None:
            clashes = (a != b and isinstance(a, int) and isinstance(b, int) for a, b in zip(before.shape, after.shape))
            fits = fits and before.rank == after.rank and not any(clashes)
    if not fits:
        raise PassError(f"it would replace {before} with {after}")


def _can_wait(node: Node, built: Any) -> bool:
    """Say whether a node can take control edges. An older one might form a cycle, and a constant never runs."""
    return node in built and node.op is not Constant


def _rewire(old: Value, new: Value, built: dict[Node, None]) -> list[Node]:
    """Move the uses of `old`, but for those by the new nodes, and return the nodes that now read `new`."""
    graph = old.graph
    assert graph is not None
    uses = [(user, index) for user, index in old.uses if user not in built]
    for user, index in uses:
        user.set_input(index, new)
    for name in list(old.exports):
        graph.set_output(name, new)
    if not old.uses:
        graph.replace_uses(old, new)  # only the names are left to move
    return list(dict.fromkeys(user for user, _ in uses))


def _erase_dead(
    doomed: list[Node], candidates: Iterable[Node], through_control: bool = False
) -> tuple[list[Node], list[Node], list[Value]]:
    """Erase `doomed`, and transitively the unneeded among `candidates` and the producers.

    Return the nodes erased, the nodes that they waited for, and the values that they read.
    """
    erased: list[Node] = []
    awaited: dict[Node, None] = {}
    read: dict[Value, None] = {}
    pending = [*candidates, *doomed]
    while pending:
        node = pending.pop()
        if node.graph is None or (node not in doomed and (node in awaited or is_needed(node))):
            continue
        operands = [value for value in node.inputs if value is not None]
        read |= dict.fromkeys(operands)
        pending += [value.producer for value in operands]
        if through_control:
            pending += node.control_predecessors
        else:
            awaited |= node.control_predecessors
        erase(node)
        erased.append(node)
    return erased, list(awaited), list(read)


def _touch_producers(bereft: Iterable[Value], visit: Visit) -> None:
    for value in bereft:
        if value.graph is not None and value.producer.op is not Constant:
            visit.touch([value.producer], downstream=len(value.uses) <= _FEW_USES)


def _keep_simpler_sizes(old: Value, new: Value, lost: set[dims.Symbol]) -> None:
    """Both types are true of the new value, so let it have the better size on each axis."""
    if new.type is None and not lost:
        new.type = old.type
    if new.type == old.type or not old.has_shape or not new.has_shape or new.producer.symbols:
        return
    shape = tuple(
        a if complexity(a) <= complexity(b) and lost.isdisjoint(dims.symbols_of(a)) else b
        for a, b in zip(old.shape, new.shape)
    )
    new.type = TensorType(new.dtype, shape, new.tensor.contents)


def _pass_on_origins(dead: Sequence[Node], heirs: Sequence[Node]) -> tuple[Origin, ...]:
    """Give the origins of `dead` to `heirs`; if there are none, return the origins instead."""
    estates = [node.origins for node in dead]
    if not heirs:
        return tuple(dict.fromkeys(origin for estate in estates for origin in estate))
    # A long chain that merges link by link would copy its origins at every link; take the largest set over instead.
    largest = max(dead, key=lambda node: len(node.origins))
    if len(largest.origins) > 64 and largest is not dead[0] and len(heirs) == 1 and not heirs[0].origins:
        heirs[0].origins, largest.origins = largest.origins, {}
        estates = [node.origins for node in dead]
    for heir in heirs:
        for estate in estates:
            heir.origins |= estate
    return ()


def _watch_for_loop(root: Node, new_nodes: Sequence[Node], visit: Visit) -> None:
    """Count the rewrites along each line of descent, so that a loop is named long before a limit is reached."""
    lines: dict[Node, Counter[Any]] = visit.state.setdefault(_watch_for_loop, {})
    line = lines.pop(root, None) or Counter()
    lines.update(dict.fromkeys(new_nodes, line))
    inner = set(new_nodes)
    producers = (value.producer for node in new_nodes for value in node.inputs if value is not None)
    spot = visit.name, frozenset(node for node in producers if node not in inner and node.op is not Constant)
    line[spot] += 1
    if line[spot] > _REPEATS + len(new_nodes):
        names = list(dict.fromkeys(f'"{name}"' for (name, _), count in line.items() if count > _REPEATS // 2))
        who = (
            f"rules {' and '.join(names)} undo each other"
            if names[1:]
            else f"rule {names[0]} keeps matching its result"
        )
        visit.report.converged = False
        raise ConvergenceError(f"{who} at {new_nodes[-1]}", visit.report, list(new_nodes))
