"""Name scopes: the modules of the program that a model was exported from."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from glassine.ir.graph import Node

_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"
"""PyTorch's newer exporter numbers its nodes, and lists here each enclosing module's full name, then the node's."""


def scope_of(node: Node) -> tuple[str, ...]:
    """Return the scopes that `node` lies in, outermost first."""
    if modules := list(filter(None, re.findall(r"'([^']*)'", node.metadata.get(_TORCH_SCOPES, ""))[:-1])):
        return tuple(inner.removeprefix(f"{outer}.") for outer, inner in zip(["", *modules], modules))
    name = node.name or next((origin.name for origin in node.origins), "")
    return tuple(filter(None, name.split("/")[:-1]))
