"""Names for nodes and values, from the paths of the modules that computed them."""

from __future__ import annotations

import re
from collections import Counter

import torch

_ROOT = re.compile(r"^[LG]\['\w+'\]")
_ITEM = re.compile(r"(?:\._modules|\._parameters|\._buffers)?\['?([^\]']*)'?\]")
_GETATTR = re.compile(r"getattr\(([^()]*), '([^']*)'\)")


def module_paths(node: torch.fx.Node) -> dict[str, str]:
    """Return the path of each module around `node`, outermost first, by a key that identifies the call of it."""
    paths = {call: _plain(path) for call, (path, _) in (node.meta.get("nn_module_stack") or {}).items()}
    return {call: path for call, path in paths.items() if path}


def node_name(node: torch.fx.Node) -> str:
    """Return a name such as "encoder.layer.3.output.dense/addmm_7"."""
    return "/".join([*list(module_paths(node).values())[-1:], node.name])


def module_results(graph: torch.fx.Graph) -> dict[torch.fx.Node, list[str]]:
    """Name the last tensor of each call of a module by the module's path. Later calls are "path@1" and so on."""
    last: dict[tuple[str, str], torch.fx.Node] = {}
    for node in graph.nodes:
        if node.op == "call_function" and node.users and isinstance(node.meta.get("val"), torch.Tensor):
            last |= dict.fromkeys(module_paths(node).items(), node)
    names: dict[torch.fx.Node, list[str]] = {}
    calls: Counter[str] = Counter()
    for (_, path), node in last.items():
        names.setdefault(node, []).append(f"{path}@{calls[path]}" if calls[path] else path)
        calls[path] += 1
    return names


def _plain(path: str) -> str:
    """Turn the expression by which Dynamo reaches a module into a path as `named_modules` gives it."""
    while (shorter := _GETATTR.sub(r"\1.\2", path)) != path:
        path = shorter
    return _ITEM.sub(r".\1", _ROOT.sub("", path)).removeprefix(".")
