"""What a seed stands for: a model, the inputs of several runs, and how to compile it."""

from dataclasses import dataclass, field

import onnx
from forcing import KERNELS

from generator import aliasing, numerics, recipes
from generator.awkward import AwkwardBuilder
from generator.builder import Builder

RUNS = 4
ROTATION = (None, "paired", "winograd", "direct", "paired", "winograd", "dots", "onednn", None)
"""The kernel to force, by the seed. One that this machine lacks is left out, and all else stays the same."""
WIDE_INPUTS = {"paired": numerics.matrix, "winograd": numerics.picture}
"""The inputs of layers that a forced kernel can take. Other recipes seldom make one that is wide enough."""


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: list
    options: dict = field(default_factory=dict)
    """Keywords of `glassine.compile`."""
    kernel: str | None = None
    is_batched: bool = False
    """Whether the first axis of every input and output only counts samples."""


def plain_case(seed):
    """Return a model of a few to a few dozen nodes with ordinary values, on which all runtimes should agree."""
    b = Builder(seed)
    wanted = b.between(1, 12)
    while len(b.nodes) < wanted:
        b.attempt(b.choose(*recipes.RECIPES))
    return Case(b.model(), [b.feed() for _ in range(3)])


def generate(seed):
    """Return a case that looks for trouble."""
    b = AwkwardBuilder(seed)
    kernel, options = ROTATION[seed % len(ROTATION)], {"threads": b.choose(1, 2, 3)}
    options["backend"] = b.choose("auto", "auto", "auto", "jit", "jit", "onednn" if "onednn" in KERNELS else "auto")
    if kernel == "onednn" and kernel in KERNELS and options["backend"] != "auto":
        options["backend"] = "onednn"
    elif kernel is not None and options["backend"] == "onednn":
        options["backend"] = "auto"
    if b.chance(0.2):
        options["strict"] = True
    if b.chance(0.1):
        options["executor"] = "dag"

    whole = b.choose(numerics.deep_product, *[numerics.per_sample_layers] * 3, *[None] * 46)
    is_batched = whole is numerics.per_sample_layers
    if is_batched:
        b.at_least(8, "n")
        options["precision"] = b.choose("f32", "f32", "int8")
    if not whole and kernel in WIDE_INPUTS and b.chance(0.3):
        first = b.choose(numerics.wide_layer, numerics.wide_layer, numerics.exact_steps)
        b.attempt(lambda b: first(b, WIDE_INPUTS[kernel](b)))
    wanted = 1 if whole else b.between(1, 7)
    while len(b.nodes) < wanted:
        b.attempt(whole or b.choose(*b.choose(recipes.RECIPES, recipes.RECIPES, aliasing.RECIPES, numerics.RECIPES)))
    model = b.model() if whole else b.with_odd_outputs(b.model())
    return Case(model, b.feeds(RUNS), options, kernel if kernel in KERNELS else None, is_batched)
