"""The internal operators that classical models are spelled in, each with its kernel."""

from __future__ import annotations

import math

import numpy as np

from glassine import dims
from glassine.dtypes import DType, TensorType, f32, f64
from glassine.ir import Node, op
from glassine.ir.op import INTERNAL
from glassine.jit import target
from glassine.kernels.classical import distances, forest, keys, scores
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate, dense
from glassine.lower.native.classical import tables
from glassine.lower.obstacles import not_computable
from glassine.ops.tail._forest import Forest
from glassine.ops.tail._scores import TRANSFORMS, paired
from glassine.ops.tail.linear_models import couple
from glassine.ops.tail.lookups import Positions

_SWEPT_BRANCHES_PER_LANE = 12
"""Up to this size, testing all of a tree's branches on vectors beats descending it (`benchmarks tables`)."""


@op(domain=INTERNAL)
def Votes(
    x: TensorType, *, trees: Forest, packed: tables.Tables, aggregate: str, base: np.ndarray, to: DType
) -> TensorType:
    """A base value plus the combined votes of the trees, for as many targets as there are base values."""
    return TensorType(to, (x.shape[0], len(base)))


@Votes.reference
def _(
    x: np.ndarray, *, trees: Forest, packed: tables.Tables, aggregate: str, base: np.ndarray, to: DType
) -> np.ndarray:
    return (trees.predict(x, aggregate)[:, : len(base)] + base).astype(to.numpy)


@candidate("trees from tables", Votes, writes=lambda node, operands: (1, 0))
def _votes(node: Node, builder: Builder) -> None:
    packed: tables.Tables = node.attributes["packed"]
    base, aggregate = node.attributes["base"], node.attributes["aggregate"]
    sizes, key_bytes = packed.trees[:, forest.END] - packed.trees[:, forest.FIRST], packed.nodes.itemsize
    most_swept = -1 if packed.is_shared else _SWEPT_BRANCHES_PER_LANE * target().lanes * 4 // key_bytes
    is_swept = sizes <= most_swept
    # Small trees want the keys in L1. Large ones want many rows for each time that they are fetched.
    block = 128 if is_swept.all() else 512
    while block > 64 and block * (len(packed.features) * key_bytes + 8 * len(base)) > target().l2_share(0.5):
        block //= 2
    nodes = packed.nodes.copy()
    nodes[:, forest.COLUMN] *= block + forest.PADDING
    cycles = np.where(is_swept, sizes // 4, 2 * packed.depth).sum() + len(sizes) * (1 + packed.votes.shape[1])
    ensemble = forest.Ensemble(
        builder.constant(nodes), builder.constant(packed.trees), builder.constant(packed.votes),
        builder.constant(packed.features), aggregate, block, most_swept, int(cycles) + 2 * len(packed.features),
    )  # fmt: skip
    builder.launch(forest.vote.launch(builder.input(0), ensemble, builder.constant(base), builder.output()))
    builder.note(f"{is_swept.sum()} swept, {(~is_swept).sum()} descended")


@op(domain=INTERNAL, dtypes={"raw": (f32, f64)})
def Scores(raw: TensorType, *, transform: str, pair: str = "") -> TensorType:
    """The scores after a post-transform. With a `pair`, one "margin" or "probability" first becomes two scores."""
    return raw.with_shape((raw.shape[0], 2 if pair else raw.shape[1]))


@Scores.reference
def _(raw: np.ndarray, *, transform: str, pair: str) -> np.ndarray:
    return TRANSFORMS[transform](paired(raw, pair)).astype(raw.dtype)


@candidate("post-transform", Scores)
def _scores(node: Node, builder: Builder) -> None:
    how, pair = node.attributes["transform"], node.attributes["pair"]
    builder.launch(scores.transform.launch(builder.input(0), builder.output(), how, pair))


@op(domain=INTERNAL, dtypes={"chances": (f32,)})
def Couple(chances: TensorType, *, classes: int) -> TensorType:
    """A probability for each class, from the chances that class i beats class j, for all i < j."""
    return f32[chances.shape[0], classes]


Couple.reference(lambda chances, *, classes: couple(chances, classes).astype(np.float32))


@candidate("pairwise coupling", Couple)
def _couple(node: Node, builder: Builder) -> None:
    builder.launch(scores.couple.launch(builder.input(0), builder.output()))


@op(domain=INTERNAL, dtypes={"x": (f32,)})
def SquaredDistances(x: TensorType, *, vectors: np.ndarray) -> TensorType:
    """The squared distance from each row to each of the vectors."""
    return f32[x.shape[0], len(vectors)]


SquaredDistances.reference(lambda x, *, vectors: np.stack([np.square(x - v).sum(1) for v in vectors], 1))


@candidate("squared distances", SquaredDistances, takes_epilogue=True)
def _distances(node: Node, builder: Builder) -> None:
    vectors, width = node.attributes["vectors"], distances.panel_width()
    padded = np.pad(vectors, [(0, -len(vectors) % width), (0, 0)])
    panels = builder.constant(padded.reshape(math.ceil(len(vectors) / width), width, -1).transpose(0, 2, 1))
    x = builder.input(0)
    builder.launch(distances.squared_distances.launch(x, panels, builder.destination()), 3 * x.size * len(vectors))


@candidate("binary search", Positions, unless=(not_computable,), reads=dense(0))
def _positions(node: Node, builder: Builder) -> None:
    x, y, listed = builder.input(0), builder.output(), np.array(node.attributes["keys"], node.input(0).dtype.numpy)
    listed = (keys.keys_of(listed) if x.dtype.is_float else listed).astype(np.int64)
    ordered, from_end = np.unique(listed[::-1], return_index=True)  # of equal keys, the last counts
    table = builder.constant(ordered), builder.constant(len(listed) - 1 - from_end)
    size = dims.prod(x.shape)
    builder.launch(keys.find.launch(x.viewed_as(size), *table, y.viewed_as(size), bool(node.attributes["required"])))


CANDIDATES = _votes, _scores, _couple, _distances, _positions
