"""Seeded graphs, dense in what the passes rewrite, with control edges, regions and side effects."""

import contextlib
import random

import numpy as np

from glassine import ir
from glassine import ops as o
from glassine.dtypes import boolean, f32, f64, i64
from glassine.errors import GlassineError


def random_graph(seed, steps=25, effect=None):
    """Return a graph of inputs with the size "n". `effect` is an operator to apply here and there."""
    rng, graph = random.Random(seed), ir.Graph("random")
    pool = [graph.add_input("x", f32["n", 3, 4]), graph.add_input("z", f32[3, 4])]
    _Grower(rng, graph, pool, 2, effect).grow(steps)
    for index, value in enumerate([*pool[-2:], *rng.sample(pool, 2)]):
        graph.set_output(f"y{index}", value)
    return graph


def may_fail(node):
    """Say whether `node` cannot run at some sizes, so that nothing should wait for it."""
    return any(before.guards for before in ir.sort([node]))


class _Grower:
    def __init__(self, rng, graph, pool, depth, effect):
        self.rng, self.graph, self.pool, self.depth, self.effect = rng, graph, pool, depth, effect

    def grow(self, steps):
        rng = self.rng
        kinds = [self.arithmetic, self.arithmetic, self.movement, self.movement, self.sizes, self.layer]
        kinds += [self.control] * bool(self.depth) + [self.effect] * bool(self.effect)
        with ir.building(self.graph):
            for _ in range(steps):
                with contextlib.suppress(GlassineError):  # the operands did not fit
                    value = rng.choice(kinds)(self.pick())
                    if value.has_shape and 1 <= value.rank <= 4 and not value.producer.guards:
                        self.pool.append(value)
        nodes = [node for node in self.graph if node.op not in (ir.Input, ir.Constant) and not may_fail(node)]
        for _ in range(rng.randrange(steps // 3 + 1) if len(nodes) > 1 else 0):
            first, second = sorted(rng.sample(range(len(nodes)), 2))
            nodes[second].add_control_predecessor(nodes[first])

    def pick(self):
        return self.pool[-1] if self.rng.random() < 0.6 else self.rng.choice(self.pool)

    def weights(self, *shape):
        return np.random.default_rng(self.rng.randrange(3)).uniform(-1, 1, shape).astype(np.float32)

    def arithmetic(self, x):
        rng = self.rng
        other = rng.choice([0.0, 1.0, 0.5, x, self.pick(), self.weights(4), np.ones((1, 1, 1), np.float32)])
        return rng.choice([
            lambda: rng.choice([o.Neg, o.Relu, o.Tanh, o.Identity, o.Dropout])(x),
            lambda: rng.choice([o.Add, o.Sub, o.Mul, o.Max])(*rng.sample([x, other], 2)),
            lambda: o.Clip(x, rng.choice([-1.0, 0.0]), rng.choice([0.5, None])),
            lambda: o.Cast(o.Cast(x, to=rng.choice([f32, f64])), to=f32),
            lambda: o.Where(rng.choice([np.array(True), o.Not(o.Less(x, 0.3))]), x, 0.3),
            lambda: x + o.Tanh(self.weights(4)),
        ])()  # fmt: skip

    def movement(self, x):
        rng, axis = self.rng, self.rng.randrange(-x.rank, x.rank)
        return rng.choice([
            lambda: o.Transpose(x, perm=rng.sample(range(x.rank), x.rank)),
            lambda: o.Unsqueeze(x, [axis]),
            lambda: o.Flatten(x, axis=axis),
            lambda: o.Reshape(x, rng.choice([[-1], [-1, 4], [0, -1], [0, 0, -1], [-1, 3, 4]])),
            lambda: o.Concat(x, *rng.choice([[], [x], [self.pick()]]), axis=axis),
            lambda: o.Slice(x, *rng.choice([([0], [99]), ([0], [2]), ([-2], [2**63 - 1])]), [axis]),
            lambda: o.Slice(x, [-1], [-99], [axis], [-1]),
            lambda: rng.choice(o.Split(x, axis=axis, outputs=2)),
        ])()  # fmt: skip

    def sizes(self, x):
        rng, shape = self.rng, o.Shape(self.pick())
        first = o.Unsqueeze(o.Gather(shape, 0), [0])
        return rng.choice([
            lambda: o.Reshape(x, o.Concat(first, [-1], axis=0)),
            lambda: o.Expand(x, shape),
            lambda: x * o.ConstantOfShape(shape, value=np.float32([rng.choice([1, 2])])),
            lambda: x + o.Cast(first, to=f32),
            lambda: o.Slice(x, [0], first),
        ])()  # fmt: skip

    def layer(self, x):
        def normalize():
            d = x - o.ReduceMean(x, [-1])
            return d / o.Sqrt(o.ReduceMean(d**2.0, [-1]) + 0.1)

        return self.rng.choice([
            normalize,
            lambda: x @ self.weights(4, 4),
            lambda: o.Conv(x, self.weights(3, 3, 1)),
            lambda: o.Conv(o.Pad(x, [0, 0, 1, 0, 0, 1]), self.weights(3, 1, 3), group=3),
            lambda: x * (o.Erf(x / 2**0.5) + 1.0) * 0.5,
        ])()  # fmt: skip

    def control(self, x):
        rng, captured = self.rng, self.pick()
        if rng.random() < 0.4:
            return o.Loop(np.array(rng.randrange(3)), None, x, captured, body=self.region(x, captured, is_loop=True))
        tests = [
            lambda: np.array(rng.random() < 0.5),
            lambda: o.Greater(o.Gather(o.Shape(x), 0), 2),
            lambda: o.Greater(o.ReduceSum(x, keepdims=0), 0.123),
        ]
        branches = {name: self.region(x, captured) for name in ("then_branch", "else_branch")}
        return o.If(rng.choice(tests)(), x, captured, **branches)

    def region(self, x, captured, is_loop=False):
        """Return a branch or a loop body whose result has the type of `x`."""
        region = ir.Graph("region")
        if is_loop:
            region.add_input("i", i64[()])
            region.set_output("again", region.add_input("go", boolean[()]))
        pool = [region.add_input("", value.tensor.with_shape(value.shape)) for value in (x, captured)]
        region.captures = 1 if is_loop else 2
        _Grower(self.rng, region, pool, self.depth - 1, self.effect).grow(5)
        region.set_output("result", next(value for value in reversed(pool) if value.type == x.type))
        return region
