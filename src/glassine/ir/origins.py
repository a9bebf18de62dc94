"""The nodes and values of the user's model, and finding them by name."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from glassine.errors import OptionError, did_you_mean
from glassine.ir.graph import Constant, Graph, Input, Origin


def origins_of(graph: Graph) -> list[Origin]:
    """List the nodes of the user's model, those of regions included, in the order of the file."""
    found = {*graph.info.get("origins", ()), *(origin for node in graph.walk() for origin in node.origins)}
    return sorted(found, key=lambda origin: origin.index)


def adopt(graph: Graph) -> None:
    """Give origins to the nodes and values that were added to `graph` by hand, as if read from a file."""
    index = max((origin.index + 1 for origin in origins_of(graph)), default=0)
    captured = {x for node in graph.walk() for r in node.regions for x in r.inputs[len(r.inputs) - r.captures :]}
    for node in graph.walk():
        if not node.origins and node.op not in (Input, Constant):
            node.origins[Origin(index, node.name or f"{node.op.name}_{index}", node.op.name)] = None
            index += 1
        stem = next((origin.name for origin in node.origins), "")
        for value in node.outputs:
            exported = next(iter(value.exports), "") if node.graph is graph else ""
            name = value.name or exported or (stem and f"{stem}_output_{value.index}")
            if name and not value.origins and value not in captured:
                value.origins[name] = None


def select_nodes(patterns: str | Iterable[str], graph: Graph) -> list[str]:
    """Return the names of the user's nodes that `patterns` stand for."""
    return select(patterns, dict.fromkeys(origin.name for origin in origins_of(graph)), "node") if patterns else []


def select(patterns: str | Iterable[str], names: Collection[str], kind: str) -> list[str]:
    """Return the `names` that each pattern stands for: itself if it is one, else those that it matches as a glob."""
    chosen: dict[str, None] = {}
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise OptionError(f"a {kind} is named by a string, not by {pattern!r}")
        matched = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matched:
            raise OptionError(f'the model has no {kind} "{pattern}"' + did_you_mean(pattern, names))
        chosen |= dict.fromkeys(matched)
    return list(chosen)
