"""A builder whose weights, inputs and outputs are the kinds that shortcuts get wrong."""

import numpy as np
import onnx

from generator.builder import Builder, is_static, require

LOWEST = float(np.finfo(np.float32).min)
MARKERS = (-9999, -9999, 1e6, 1.7e9, 1.7e9, 1e30, LOWEST, np.nan, np.nan, np.inf, -np.inf)
"""What stands for "no data", and features that are far larger than the rest."""


class AwkwardBuilder(Builder):
    def __post_init__(self):
        super().__post_init__()
        self.unit = self.choose(3, 7, 41, 47, 49)
        """Some inputs are multiples of it, and some nodes divide by it."""
        self._focus = None

    def on(self, x, recipe):
        """Apply `recipe` to `x`, and return the last value that it gives."""
        self._focus = x
        try:
            results = recipe(self)
        finally:
            self._focus = None
        return results[-1] if isinstance(results, list) else results

    def pick(self, dtypes=("float32",), rank=0, where=lambda x: True):
        x, self._focus = self._focus, None
        if x is None:
            return super().pick(dtypes, rank, where)
        require((not dtypes or x.dtype in dtypes) and x.rank >= rank and where(x))
        return x

    def weight(self, shape, dtype="float32", scale=1.0):
        if dtype.startswith("float") and is_static(*shape) and len(shape) >= 2 and all(shape) and self.chance(0.4):
            return self.patterned(shape, self.choose("whole", "ones", "select", "ignoring", "sparse"), dtype, scale)
        return super().weight(shape, dtype, scale)

    def patterned(self, shape, pattern, dtype="float32", scale=1.0):
        """Return constant weights. Those of rank 3 or more are laid out for Conv, and the others for MatMul."""
        w = self.data(shape, dtype, scale)
        by_output = w if w.ndim > 2 else w.T  # a view, as [output, feature, ...]
        if pattern == "whole":
            w[...] = self.numbers.integers(-3, 4, shape)
        elif pattern == "ones":
            w[...] = 1
        elif pattern == "select":
            w[...] = 0
            for row in by_output:
                row.flat[self.between(0, row.size - 1)] = 1
        elif pattern == "ignoring":
            by_output[: -(-len(by_output) // self.choose(1, 2, 2)), self.feature(by_output.shape[1])] = 0
        elif pattern == "sparse":
            w[self.numbers.random(shape) < 0.6] = 0
        return self.checked(self.constant(w))

    def feature(self, size):
        """Return an index, mostly the last, so that odd inputs meet odd weights."""
        return size - 1 if self.chance(0.8) else self.between(0, size - 1)

    def with_odd_outputs(self, model):
        """Now and then, give `model` an output that is an input, a constant or another output."""
        graph = model.graph
        if self.inputs and self.chance(0.1):
            graph.output.append(self.choose(*self.inputs).info)
        if self.weights and self.chance(0.03):
            w = self.choose(*self.weights)
            graph.output.append(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims))
        if self.chance(0.1):
            graph.output.append(self.choose(*graph.output))
            if self.chance(0.7):
                graph.node.append(onnx.helper.make_node("Identity", [graph.output[-1].name], ["again"]))
                graph.output[-1].name = "again"
        return model

    def feeds(self, count):
        """Return inputs for several runs. The first are ordinary; some later ones keep the sizes of the run before."""
        feeds = [self.feed()]
        while len(feeds) < count:
            like = feeds[-1] if self.chance(0.3) else self.feed()
            feeds.append({name: self.awkward(x.shape, x.dtype.name) for name, x in like.items()})
        return feeds

    def awkward(self, shape, dtype):
        """Return an input that is ordinary, whole or positive, and perhaps partly masked or marked."""
        x = self.data(shape, dtype)
        if dtype.startswith("float"):
            whole = self.numbers.integers(0, self.choose(2, 9, 256), shape)
            x[...] = self.choose(x, x, x, np.maximum(x, 0), whole, whole - 3, whole % 16 * self.unit)
        if x.size and self.chance(0.2 if x.dtype.kind == "f" else 0.5):
            self.part_of(x)[...] = 0
        if x.size and x.dtype.kind == "f" and self.chance(0.4):
            marker, most = self.choose(*MARKERS), float(np.finfo(dtype).max)
            self.part_of(x)[...] = np.clip(marker, -most, most) if np.isfinite(marker) else marker
        return x

    def part_of(self, x):
        """Return a view of one element, or of one or all further positions along an axis."""
        starts = [self.feature(size) if axis == 1 else self.between(0, size - 1) for axis, size in enumerate(x.shape)]
        if not x.ndim or self.chance(0.25):
            return x[(*starts, ...)]
        axis = self.choose(0, min(1, x.ndim - 1), x.ndim - 1, self.between(0, x.ndim - 1))
        return np.moveaxis(x, axis, 0)[starts[axis] : self.choose(None, starts[axis] + 1)]
