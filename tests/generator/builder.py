"""The state of a random ONNX model while it grows. `recipes.py` holds the ways to grow it."""

import random
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

STATIC_SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 17, 33)
FED_SIZES = (1, 1, 2, 5, 8, 17, 33)
MOST_ELEMENTS = 40_000


class Unfit(Exception):
    """The recipe does not apply to the model so far."""


@dataclass(frozen=True)
class Tensor:
    """A value of the model. A size is a number, or a name that stands for one size in each run."""

    name: str
    shape: tuple
    dtype: str = "float32"

    @property
    def rank(self):
        return len(self.shape)

    @property
    def info(self):
        return helper.make_tensor_value_info(self.name, code(self.dtype), [None] * self.rank)


def code(dtype):
    """Return ONNX's number for a NumPy dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_static(*sizes):
    return all(isinstance(size, int) for size in sizes)


def require(condition):
    if not condition:
        raise Unfit


@dataclass
class Builder:
    seed: int
    nodes: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    values: list = field(default_factory=list)  # those that later nodes may read
    least: dict = field(default_factory=lambda: {"n": 0, "m": 0, "s": 0})  # of each size that a feed chooses
    most: dict = field(default_factory=lambda: dict.fromkeys("nms", max(FED_SIZES)))
    names: int = 0

    def __post_init__(self):
        self.random, self.numbers = random.Random(self.seed), np.random.default_rng(self.seed)
        self.opset = self.random.randint(11, 23)

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def size(self, symbolic=0.3):
        return self.choose("n", "m", "s") if self.chance(symbolic) else self.choose(*STATIC_SIZES)

    def bound(self, size):
        return self.most.get(size, size)

    def derived(self, most):
        """Return a name for a size that is computed, and is never above `most`."""
        name = self.name("d")
        self.most[name] = most
        return name

    def at_least(self, least, *sizes):
        """Make sure that each of `sizes` is at least `least` in every run."""
        for size in sizes:
            require(size >= least if is_static(size) else size in self.least)
            if not is_static(size):
                self.least[size] = max(self.least[size], least)

    def data(self, shape, dtype="float32", scale=1.0):
        if dtype.startswith("float"):
            return np.asarray(self.numbers.standard_normal(shape) * scale, dtype)
        return np.asarray(self.numbers.integers(*((0, 2) if dtype == "bool" else (-9, 10)), shape)).astype(dtype)

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype)
        self.weights.append(numpy_helper.from_array(array, self.name("c")))
        return Tensor(self.weights[-1].name, array.shape, array.dtype.name)

    def ints(self, values):
        return self.constant(values, np.int64)

    def checked(self, tensor):
        require(tensor.rank <= 5 and np.prod([self.bound(size) for size in tensor.shape]) <= MOST_ELEMENTS)
        return tensor

    def input(self, shape, dtype="float32"):
        require(all(is_static(size) or size in self.least for size in shape))
        self.inputs.append(self.checked(Tensor(self.name("x"), tuple(shape), dtype)))
        return self.inputs[-1]

    def weight(self, shape, dtype="float32", scale=1.0):
        """Return a constant of this shape or, now and then and for symbolic sizes, an input."""
        if is_static(*shape) and self.chance(0.85):
            return self.checked(self.constant(self.data(shape, dtype, scale)))
        return self.input(shape, dtype)

    def pick(self, dtypes=("float32",), rank=0, where=lambda x: True):
        """Return a value with at least `rank` axes, mostly the newest that fits, or else a new input."""
        fitting = [x for x in self.values if (not dtypes or x.dtype in dtypes) and x.rank >= rank and where(x)]
        if fitting:
            return fitting[-1] if self.chance(0.7) else self.choose(*fitting)
        require(not self.values or self.chance(0.2))
        shape = [self.size() for _ in range(self.between(max(rank, 1), max(rank, 4)))]
        x = self.input(shape, self.choose(*(dtypes or ["float32"])))
        require(where(x))
        self.values.append(x)
        return x

    def partner(self, x, dtype=None):
        """Return a value that broadcasts to the shape of `x`."""
        dtype = dtype or x.dtype
        twins = [y for y in self.values if (y.shape, y.dtype) == (x.shape, dtype) and y != x]
        if twins and self.chance(0.6):
            return self.choose(*twins)
        shape = x.shape[self.between(0, x.rank) :]
        return self.weight([size if self.chance(0.7) else 1 for size in shape], dtype)

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def several(self, op, inputs, types, **attributes):
        """Add a node with an output for each (shape, dtype). An attribute that is `None` is left out."""
        outputs = [self.checked(Tensor(self.name("v"), tuple(shape), dtype)) for shape, dtype in types]
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(helper.make_node(op, names, [y.name for y in outputs], **attributes))
        return outputs

    def node(self, op, *inputs, shape=None, dtype=None, **attributes):
        """Add a node whose output is by default like its first input."""
        result = (inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)
        return self.several(op, inputs, [result], **attributes)[0]

    def on_axes(self, op, x, axes, since, **keywords):
        """Add a node whose axes are an input from opset `since` on, and an attribute before."""
        if self.opset >= since:
            return self.node(op, x, self.ints(axes), **keywords)
        return self.node(op, x, axes=axes, **keywords)

    def region(self, inputs, build):
        """Return the graph whose outputs `build` returns."""
        outer, self.nodes = self.nodes, []
        try:
            outputs = build()
            return helper.make_graph(self.nodes, self.name("g"), [x.info for x in inputs], [y.info for y in outputs])
        finally:
            self.nodes = outer

    def attempt(self, recipe):
        """Apply `recipe`, or leave the model as it was if that does not fit."""
        lists = (self.nodes, self.weights, self.inputs, self.values)
        lengths, least = [len(items) for items in lists], dict(self.least)
        try:
            results = recipe(self)
        except Unfit:
            for items, length in zip(lists, lengths):
                del items[length:]
            self.least = least
        else:
            self.values += results if isinstance(results, list) else [results]

    def model(self):
        """Return the model. Its outputs are the values that nothing reads, and some that something does."""
        read = {name for node in self.nodes for name in node.input}
        outputs = [y for y in self.values if y not in self.inputs and (y.name not in read or self.chance(0.15))]
        inputs = [helper.make_tensor_value_info(x.name, code(x.dtype), x.shape) for x in self.inputs]
        graph = helper.make_graph(self.nodes, f"seed{self.seed}", inputs, [y.info for y in outputs], self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        onnx.checker.check_model(model)
        return model

    def feed(self):
        """Return inputs, at newly chosen sizes."""
        sizes = {
            name: max(least, 0 if self.chance(0.1) else self.choose(*FED_SIZES)) for name, least in self.least.items()
        }
        return {x.name: self.data([sizes.get(size, size) for size in x.shape], x.dtype) for x in self.inputs}
