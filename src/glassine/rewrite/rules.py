"""Rules: passes that say what a node can be replaced with, and leave the editing to the driver."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from glassine.errors import OptionError, PassError, did_you_mean
from glassine.ir import Constant, Input, Node, Op, Value
from glassine.ir.order import sort
from glassine.rewrite.commit import discard, substitute
from glassine.rewrite.driver import Pass, Visit, flatten, name_of
from glassine.rewrite.edit import is_needed
from glassine.rewrite.matching import Bindings, Number, matches, trace_pattern


class RuleSet:
    """Rules and node passes, in the order that they are tried on a node. Sets join with `+` and shrink with `-`."""

    def __init__(self, *passes: Pass | Iterable[Any]) -> None:
        self._passes = tuple(dict.fromkeys(flatten(passes)))

    def __iter__(self) -> Iterator[Pass]:
        return iter(self._passes)

    def __len__(self) -> int:
        return len(self._passes)

    def __add__(self, other: Pass | Iterable[Any]) -> RuleSet:
        return RuleSet(self, other)

    def __radd__(self, other: Pass | Iterable[Any]) -> RuleSet:
        return RuleSet(other, self)

    def __sub__(self, other: str | Pass | Iterable[Any]) -> RuleSet:
        names = [name_of(single) for single in self]
        if isinstance(other, str) and other not in names:
            raise OptionError(f'there is no pass "{other}"' + did_you_mean(other, names))
        unwanted = [single for single in self if name_of(single) == other] if isinstance(other, str) else flatten(other)
        return RuleSet(single for single in self if single not in unwanted)

    def __repr__(self) -> str:
        return f"RuleSet({', '.join(map(name_of, self))})"


class Rule:
    """A pass made by `rule` from a function of the node."""

    def __init__(self, function: Callable[..., Any], roots: Iterable[Op], reach: int) -> None:
        self.function, self.roots, self.reach = function, frozenset(roots), reach
        self.__name__, self.__doc__ = function.__name__, function.__doc__

    def __call__(self, node: Node, visit: Visit) -> None:
        if is_needed(node):
            result = self._attempt(visit, node)
            if result is not None or visit.added:
                substitute(node, result, visit)

    def __add__(self, other: Pass | Iterable[Any]) -> RuleSet:
        return RuleSet(self, other)

    def __radd__(self, other: Pass | Iterable[Any]) -> RuleSet:
        return RuleSet(other, self)

    def __repr__(self) -> str:
        return f"<rule {self.__name__}>"

    def _attempt(self, visit: Visit, /, *arguments: Any, **captures: Any) -> Any:
        try:
            return self.function(*arguments, **captures)
        except BaseException:
            discard(visit.added)
            raise


class _PatternRule(Rule):
    """A rule whose function takes what a pattern captured."""

    def __init__(self, function: Callable[..., Any], pattern: Callable[..., Any], shared: bool, reach: int) -> None:
        self.pattern, wildcards = trace_pattern(pattern)
        self.shared = shared
        root = self.pattern.producer
        depths: dict[Node, int] = {}
        for node in sort([root]):
            depths[node] = max((depths[before] + 1 for before in node.predecessors), default=0)
        super().__init__(function, [root.op], max(depths[root], reach))
        self.inner = [node for node in depths if node is not root and node.op not in (Input, Number, Constant)]
        self.operands = {before.op for before in root.predecessors} - {Input, Number}
        stated = [value for node in depths for value in node.attributes.values() if isinstance(value, Value)]
        self.parameters: dict[str, tuple[Value | None, str]] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            wildcard, annotation = wildcards.get(name), parameter.annotation
            if name != "root" and (wildcard is None or not (wildcard.uses or wildcard in stated)):
                raise PassError(f'rule "{self.__name__}" takes "{name}", which its pattern does not capture')
            self.parameters[name] = wildcard, annotation.__name__ if isinstance(annotation, type) else str(annotation)
        self.optional = [wildcard for wildcard, kind in self.parameters.values() if wildcard and "None" in kind]

    def __call__(self, node: Node, visit: Visit) -> None:
        plausible = visit.explain or self.operands <= {value.producer.op for value in node.inputs if value}
        if not plausible or not is_needed(node):
            return
        failures: list[tuple[int, str]] | None = [] if visit.explain else None
        matched = False
        for bound in matches(self.pattern.producer, node, optional=self.optional, failures=failures):
            matched = True
            result = self._find_escape(node, bound) or self._capture(node, bound)
            if isinstance(result, dict):
                result = self._attempt(visit, **result)
            result = "its condition is not met" if result is None else result
            if substitute(node, result, visit, index=self.pattern.index):
                return
        if failures and not matched:
            progress, reason = max(failures, key=lambda failure: failure[0])
            if progress > 1 and 2 * progress > len(self.inner):  # more than its root, and about half of the rest
                visit.decline(node, reason)

    def _find_escape(self, root: Node, bound: Bindings) -> str | None:
        """Name an inner value that is needed outside the match, so that the rewrite would compute it twice."""
        inner = [] if self.shared else [bound[node] for node in self.inner]
        for value in (value for node in inner for value in node.outputs):
            if value.exports:
                return f'the result of {value.producer} is also the graph\'s output "{next(iter(value.exports))}"'
            if outsider := next((user for user, _ in value.uses if user is not root and user not in inner), None):
                return f"the result of {value.producer} is also read by {outsider}"
        return None

    def _capture(self, root: Node, bound: Bindings) -> dict[str, Any] | str:
        """Return the function's arguments, or the reason why a capture is not what its annotation asks for."""
        arguments = {}
        for name, (wildcard, kind) in self.parameters.items():
            found = root if wildcard is None else bound[wildcard]
            if isinstance(found, Value) and ("ndarray" in kind or kind.startswith("float")):
                if found.constant is None:
                    return f'"{name}" is not a constant: it comes from {found.producer}'
                if kind.startswith("float") and found.constant.size != 1:
                    return f'"{name}" is {found.type}, not a single number'
                found = float(found.constant.item()) if kind.startswith("float") else found.constant
            arguments[name] = found
        return arguments


def rule(
    *roots: Op | Callable[..., Any], shared: bool = False, reach: int | None = None
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function that returns the replacement for a node: a value, an array, or a tuple of them.

    To decline it returns `None`, or a string that says why. It builds nodes but edits none: the driver rewires the
    uses, carries control edges and origins over, and erases whatever ends up unused.

    `@rule(Add, Mul)` calls the function with each node of those operators; `@rule()` with every node. `reach` says how
    many levels of producers it looks at, so that it is tried again when one of them changes.

    `@rule(lambda x: Neg(Neg(x)))` calls it with the captures that its parameters name, and `root` for the node itself.
    A parameter annotated `np.ndarray` or `float` captures only a constant; with `| None`, its input may be left out.
    A match whose inner values are needed elsewhere is refused unless `shared` lets them survive beside the replacement.
    """
    operators = [root for root in roots if isinstance(root, Op)]
    if len(operators) < len(roots) and (len(roots) > 1 or not callable(roots[0])):
        raise PassError("a rule takes either operators or one pattern, which is a function that calls operators")

    def define(function: Callable[..., Any]) -> Rule:
        if len(operators) < len(roots):
            return _PatternRule(function, roots[0], shared, reach or 0)
        return Rule(function, operators, (8 if roots else 1) if reach is None else reach)

    return define
