"""Graphs as one offline web page. The layout is dagre's (version 3.1.5, MIT licence), which is included unchanged."""

from __future__ import annotations

import html
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassine.ir.scopes import scope_of
from glassine.ir.text import describe_attributes

if TYPE_CHECKING:
    from glassine.ir.graph import Graph, Node, Value


@dataclass
class Box:
    """One node of a picture."""

    name: str
    op: str
    scope: tuple[str, ...] = ()
    facts: dict[str, list[str]] = field(default_factory=dict)
    """What the details pane lists, by heading."""
    seconds: float = 0.0
    is_idle: bool = False
    """It does no work when the model runs."""
    links: list[int] = field(default_factory=list)
    """Its counterparts in the page's other picture."""
    did_not_run: bool = False
    """It lies in a branch that was not taken, or in a loop without iterations."""


@dataclass
class Picture:
    """Boxes, and edges between them: from, to, and whether it is a control edge."""

    title: str
    boxes: list[Box] = field(default_factory=list)
    edges: list[tuple[int, int, bool]] = field(default_factory=list)
    noun: str = "node"
    """What the page calls one of its boxes."""
    constants: dict[str, list[int]] = field(default_factory=dict)
    """The boxes that read each weight or Constant, which has no box, under each of its names."""

    def add(self, box: Box) -> int:
        """Append a box and return its number."""
        self.boxes.append(box)
        return len(self.boxes) - 1


def draw(graph: Graph, title: str) -> tuple[Picture, dict[Node, int]]:
    """Return the picture of `graph`, and the box of each node. Constants are listed with the nodes that read them."""
    picture, boxes = Picture(title), dict[Any, int]()
    stand_ins: dict[Value, Value | None] = {}

    def place(region: Graph, around: tuple[str, ...], shared: tuple[str, ...]) -> None:
        for node in region:
            is_plain_constant = node.op.name == "Constant" and not (node.control_successors or node.output.exports)
            if is_plain_constant or not stand_ins.keys().isdisjoint(node.outputs):
                continue
            own = scope_of(node)
            scope = around + (own[len(shared) :] if own[: len(shared)] == shared else own)
            name = node.name or next((origin.name for origin in node.origins), "")
            name = name or next((value.name for value in node.outputs), "")
            boxes[node] = picture.add(Box(name, node.op.name, scope, _facts(node)))
            for label, inner in node.attributes.items():
                if any(inner is held for held in node.regions):
                    stand_ins.update(zip(inner.inputs[::-1][: inner.captures], node.inputs[::-1]))
                    place(inner, (*scope, f"{name.rpartition('/')[2] or node.op.name}: {label}"), own)

    def source(value: Value | None) -> Node | None:
        while value in stand_ins:
            value = stand_ins[value]
        return None if value is None else value.producer

    place(graph, (), ())
    constants = {node: _names_of(node) for node in graph.walk() if node.op.name == "Constant" and node not in boxes}
    picture.constants = {name: [] for names in constants.values() for name in names}
    for node, box in boxes.items():
        captures = max((region.captures for region in node.regions), default=0)
        results = (value for region in node.regions for value in region.outputs.values())
        read = dict.fromkeys(map(source, (*node.inputs[: len(node.inputs) - captures], *results)))
        picture.edges += [(boxes[other], box, False) for other in read if other in boxes]
        for name in dict.fromkeys(name for other in read if other in constants for name in constants[other]):
            picture.constants[name].append(box)
        picture.edges += [(boxes[other], box, True) for other in node.control_predecessors if other in boxes]
    return picture, boxes


def _names_of(constant: Node) -> list[str]:
    value = constant.output
    names = (constant.name, *(origin.name for origin in constant.origins), value.name, *value.origins)
    return [name for name in names if name]


def _facts(node: Node) -> dict[str, list[str]]:
    def port(value: Value) -> str:
        return f"{value.name or '(unnamed)'}: {value.type or '?'}" + (
            ", constant" * (value.producer.op.name == "Constant")
        )

    inputs, outputs = ([port(value) for value in side if value is not None] for side in (node.inputs, node.outputs))
    return {"Inputs": inputs, "Outputs": outputs, "Attributes": describe_attributes(node)}


def page(title: str, pictures: list[Picture], **extras: Any) -> str:
    """Return the page. Nothing from the model is ever markup: it travels as JSON and is set as text."""
    content = json.dumps({"title": title, "pictures": pictures, **extras}, default=vars, separators=(",", ":"))
    parts = {"title": html.escape(title), "data": content.replace("<", "\\u003c")}

    def part(name: str) -> str:
        return parts[name] if name in parts else Path(__file__).with_name(name).read_text(encoding="utf-8")

    return re.sub(r"\{\{([\w.]+)\}\}", lambda found: part(found[1]), part("page.html"))


def embedded(graph: Graph) -> str:
    """Return `graph` as a frame for a notebook."""
    whole = html.escape(page(graph.name or "graph", [draw(graph, "Graph")[0]]))
    whole = whole.encode("ascii", "xmlcharrefreplace").decode()  # the page around it may be in any encoding
    return f'<iframe sandbox="allow-scripts" style="width:100%;height:560px;border:0" srcdoc="{whole}"></iframe>'
