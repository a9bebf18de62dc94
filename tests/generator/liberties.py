"""What the promise about numbers leaves to the compiler, as noise on the results of the NumPy references.

A `Liberties` computes a graph again and again. Each time, every node errs by as much as it may, in a random direction,
and not at all where the promise wants it exact. The spread of the outputs is what a compiled model is allowed.
"""

import numpy as np

from glassine.ir import Input, evaluate, order
from glassine.ir.interpret import region_hook

EPSILON = 2.0**-20
"""A node's relative error: 16 roundings in f32."""
HALF_EPSILON, HALF_TINY, TINY = 2.0**-10, 2.0**-24, 1e-37
OVERFLOWING = 1e35
"""Terms this large may overflow in one order of summation and not in another."""
WINOGRAD = 8
"""How much more than a plain sum a transformed convolution may err, beside the largest value in the image."""
ANYTHING = (np.nan, np.inf, -np.inf, 1e30, -1e30, 0, 1, -1)


def _names(text):
    return frozenset(text.split())


PRODUCTS = _names("MatMul Gemm Conv ConvTranspose Einsum")
SUMS = _names("ReduceSum ReduceMean CumSum AveragePool GlobalAveragePool")
ARITHMETIC = _names("Add Sub Mul Div Sqrt Reciprocal")
RELATIVE = _names("Pow LeakyRelu")
BOUNDED = _names("Tanh Erf Sigmoid HardSigmoid Sin Cos Elu Softplus Log")
GATED = _names("Gelu Mish HardSwish")
NORMALIZATIONS = _names("LayerNormalization InstanceNormalization GroupNormalization")
COMPOUND = NORMALIZATIONS | _names("BatchNormalization ReduceL2 ReduceLogSumExp LSTM GRU")
STEPS = _names("Floor Ceil Round Sign Equal Less LessOrEqual Greater GreaterOrEqual")
"""Every operator that no set here names, and that `Liberties` does not treat itself, must be exact."""


def _is_product(node):
    return node.op.name in PRODUCTS or node.op.name in ("LSTM", "GRU") or bool(node.regions)


def _sensitive_inputs(node):
    """Return the inputs whose last bit matters to `node`."""
    name = node.op.name
    if _is_step(node):
        return node.inputs
    poles = node.inputs[1:] if name == "Div" else node.inputs if name in ("Sqrt", "Log", "Reciprocal") else ()
    return [x for x in poles if not _is_padded_variance(x)]


def _is_step(node):
    return node.op.name in STEPS or (node.op.name == "Cast" and node.output.dtype.is_integer)


def _is_padded_variance(x):
    """Say whether `x` is a mean of squares plus a positive constant, or its root, as normalisations spell it."""
    node = x.producer
    if node.op.name == "Sqrt":
        return _is_padded_variance(node.inputs[0])
    if node.op.name != "Add" or node.inputs[1].constant is None or not (node.inputs[1].constant > 0).all():
        return False
    mean = node.inputs[0].producer
    return mean.op.name == "ReduceMean" and mean.inputs[0].producer.op.name == "Pow"


def _reaching(nodes, inputs_of):
    """Return the nodes whose floats reach the `inputs_of` some node with no product or normalisation between."""
    found = set()
    for node in reversed(nodes):
        hides_rounding = _is_product(node) or node.op.name in NORMALIZATIONS
        passed = node.inputs if node in found and not hides_rounding else inputs_of(node)
        found.update(x.producer for x in passed if x is not None and x.dtype.is_float)
    return found


def _is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _is_whole(*arrays):
    return all((x == np.rint(x)).all() for x in arrays if x is not None)


def _size(x):
    return np.abs(x, dtype=np.float64)


def _finite(x):
    return np.where(np.isfinite(x), x, 0).astype(x.dtype)


class Liberties:
    def __init__(self, graph, strict):
        self.graph, self.strict = graph, strict
        nodes = order(graph)
        self.rounded = _reaching(nodes, _sensitive_inputs)
        """The nodes whose rounding may be neither skipped nor moved."""
        self.summed = _reaching(nodes, lambda node: node.inputs if _is_step(node) else ())
        """The nodes whose sums stay exact, if they are so in any order."""
        self.after_product = set()
        for node in nodes:
            if any(x and (_is_product(x.producer) or x.producer in self.after_product) for x in node.inputs):
                self.after_product.add(node)
        self.random = np.random.default_rng(0)

    def values(self, feed):
        """Return every value of the graph as the references compute it."""
        return self._run(self.graph, [feed[x.name] for x in self.graph.inputs], evaluate)

    def sample(self, values):
        """Return the outputs of one run in which the nodes take their liberties. `values` are those of an exact run."""
        self.exact_values, self.snaps = values, self.random.random() < 0.3
        self.share = self.random.choice((1, 1, 0.5))  # of the nodes that err: one's large error can hide another's

        def run(graph, inputs):
            found = self._run(graph, inputs, self._evaluate)
            return [found[y] for y in graph.outputs.values()]

        token = region_hook.set(run)
        try:
            with np.errstate(all="ignore"):
                return dict(zip(self.graph.outputs, run(self.graph, [values[x] for x in self.graph.inputs])))
        finally:
            region_hook.reset(token)

    @staticmethod
    def _run(graph, inputs, compute):
        values = dict(zip(graph.inputs, inputs))
        for node in order(graph):
            if node.op is not Input:
                values.update(zip(node.outputs, compute(node, [x and values[x] for x in node.inputs])))
        return values

    def _evaluate(self, node, inputs):
        name = node.op.name
        if not inputs or not _is_float(inputs[0]) or (name != "Cast" and self.random.random() >= self.share):
            return evaluate(node, inputs)
        if name in COMPOUND:
            return self._compound(node, inputs)
        y, *others = evaluate(node, inputs)
        if name == "Cast" and y.dtype.kind == "i":  # out of range, the result is undefined
            most = np.iinfo(y.dtype).max
            return [np.where(abs(inputs[0]) < most, y, self.random.integers(-most, most)).astype(y.dtype)]
        if name == "Equal" and node.graph is self.graph and self.snaps:  # noise alone would never make a tie
            moved = sum(_size(x - self.exact_values[value]) for x, value in zip(inputs, node.inputs))
            return [y | (_size(inputs[0] - inputs[1]) < 2 * moved)]
        if not _is_float(y) or not y.size or (found := self._error(node, inputs, y)) is None:
            return [y, *others]
        return [self._disturbed(y, *found), *others]

    def _error(self, node, inputs, y):
        """Return the scale of a node's error and where its result may be anything, or `None` if it must be exact."""
        name, x = node.op.name, inputs[0]
        if name in PRODUCTS:
            return self._product(node, inputs, y)
        if name in SUMS:
            return self._sum(node, inputs, y)
        if name in ARITHMETIC:
            return self._arithmetic(node, inputs, y)
        if name in RELATIVE:
            return _size(y), np.isinf(y) & np.isfinite(x)
        if name in BOUNDED:
            return _size(y) + 1, False
        if name in GATED:
            return _size(x), np.isinf(x)
        if name == "Exp":
            return _size(y) * (1 + _size(x)) + TINY / EPSILON, np.isfinite(x) & (y > OVERFLOWING)
        if name in ("Softmax", "LogSoftmax"):
            below = _size(x - x.max(node.attributes["axis"], keepdims=True))
            if name == "LogSoftmax":
                return 4 + below, np.isinf(y) & np.isfinite(x)
            return _size(y) * (4 + below) + (below < 200) * TINY / EPSILON, False
        if name == "Resize" and node.attributes["mode"] != "nearest":  # weights of zero may or may not be applied
            largest = _size(x).max((-2, -1), keepdims=True)
            return 4 * largest, ~(largest < OVERFLOWING)
        return None

    def _arithmetic(self, node, inputs, y):
        name = node.op.name
        by_zero = name in ("Div", "Reciprocal") and inputs[-1] == 0  # nothing is promised about the sign of a zero
        is_sum = name in ("Add", "Sub")
        is_reordered = is_sum and any(x.producer.op.name in ("Add", "Sub") for x in node.inputs)
        if node in self.rounded or (self.strict and not is_reordered):
            return (0, by_zero) if np.any(by_zero) else None
        overflows = np.isinf(y) & np.isfinite(inputs[0]) & np.isfinite(inputs[-1])
        return sum(map(_size, inputs)) if is_sum else _size(y), overflows | by_zero

    def _sum(self, node, inputs, y):
        x, *rest = inputs
        name, count = node.op.name, x.size // y.size
        (size,) = evaluate(node, [_size(_finite(x)).astype(x.dtype), *rest])
        total = size * (1 if name in ("ReduceSum", "CumSum") else max(count, 125 * (name == "AveragePool")))
        unbounded = ~(total < OVERFLOWING)
        if name in ("ReduceSum", "ReduceMean") and count <= 2 and (self.strict or node in self.rounded):
            return 0, unbounded
        if name in ("ReduceSum", "CumSum") and (self.strict or node in self.summed) and _is_whole(_finite(x)):
            size = np.where(size < 2**24, 0, size)
        return _size(size) * (1 + count / 256), unbounded

    def _product(self, node, inputs, y):
        x, w, *bias = (None if each is None else _finite(each) for each in inputs)
        name, is_constant = node.op.name, node.inputs[1].producer.op.name == "Constant"

        def of_sizes(*operands):
            wide = [None if each is None else abs(each).astype(np.float32) for each in operands]
            return _size(evaluate(node, wide)[0])

        weights = abs(w.astype(np.float32))
        if is_constant and w.size and not self.strict:  # a fast product errs as if no weight were small
            weights = weights + weights.mean() * ((w != 0) | (not _has_meant_zeros(node, w)))
        size = of_sizes(x, weights, *bias)
        unbounded = ~(size < (6e4 if y.dtype == np.float16 else OVERFLOWING))
        if not np.isfinite(y).all():  # only a NaN with a factor other than zero is sure to come out as it should
            a, b = inputs[:2]
            nans = of_sizes(np.isnan(a), b != 0) + of_sizes(a != 0, np.isnan(b))
            unbounded |= ~np.isfinite(y) & (nans == 0)
        if name in ("Conv", "ConvTranspose") and not np.isfinite(inputs[1]).all():  # padding may be multiplied or not
            unbounded[...] = True
        if name == "Einsum" and not all(np.isfinite(each).all() for each in inputs):  # it may sum before it multiplies
            unbounded |= ~np.isfinite(y)
        if name == "Einsum" and max(_size(each).sum() for each in (x, w)) > OVERFLOWING:
            unbounded[...] = True

        if (self.strict or node in self.summed) and y.dtype != np.float16:
            if _is_whole(x, w, *bias):
                size = np.where(of_sizes(x, w, *bias) < 2**22, 0, size)
            elif name != "Gemm" and not any(each is not None for each in bias) and np.isin(w, (0, 1, -1)).all():
                size = np.where(of_sizes(x != 0, w) <= 1, 0, size)
        is_transformed = name in ("Conv", "ConvTranspose") and is_constant and node in self.after_product
        if is_transformed and not self.strict and x.size and (w == 0).mean() < 0.25:
            space = tuple(range(2, x.ndim))
            largest = np.broadcast_to(abs(x).max(space, keepdims=True), x.shape)
            spread = of_sizes(largest, weights, *bias).max(space, keepdims=True)
            size = np.where((size == 0) & (node in self.summed), 0, WINOGRAD * spread)
            is_wild = ~(abs(inputs[0]) < OVERFLOWING).all((1, *space), keepdims=True)
            unbounded |= is_wild | ~(WINOGRAD * spread < OVERFLOWING)
        return size * (1 + (x.shape[-1] / 1024 if x.ndim else 0)), unbounded

    def _compound(self, node, inputs):
        """Let an operator of many steps err as if its inputs were slightly off, and then once more."""
        moved = [self._disturbed(x, _size(x), False) if _is_float(x) else x for x in inputs]
        largest = [np.abs(x[~np.isnan(x)]).max(initial=0) for x in inputs if _is_float(x)]
        overflows = not max(largest) < 1e15  # its squares would
        if node.op.name in ("LSTM", "GRU"):  # the gates' sums cancel, and their errors pass through many steps
            return [self._disturbed(y, 4 + _size(y) + max(largest), overflows) for y in evaluate(node, moved)]
        floor = 1 + max(largest[1:], default=0)
        return [self._disturbed(y, 4 * _size(y) + floor, overflows) for y in evaluate(node, moved)]

    def _disturbed(self, y, scale, unbounded):
        """Return `y` off by about EPSILON * `scale`, and anything at all where it is `unbounded`."""
        error = EPSILON * np.nan_to_num(scale, posinf=0)
        if y.dtype == np.float16:  # it may be computed in f32 and left unrounded
            error = error + HALF_EPSILON * _size(_finite(y)) + HALF_TINY
        error = np.where(error > 0, np.maximum(error, 3e-45), 0)
        if self.snaps:  # close values become equal, whole or zero
            grid = np.exp2(np.ceil(np.log2(error)))
            moved = np.rint(y / grid) * grid
        else:
            moved = y + error * self.random.uniform(0.5, 1, y.shape) * self.random.choice((-1, 1), y.shape)
        most = np.finfo(y.dtype).max
        moved = np.where(np.isfinite(y) & (error > 0), np.clip(moved, -most, most), y)
        anything = self.random.choice(ANYTHING, y.shape if self.random.random() < 0.5 else None)
        return np.where(unbounded, anything, moved).astype(y.dtype)


def _has_meant_zeros(node, w):
    """Say whether the zeros among some weights are more than stray: many in all, or half of one feature's."""
    is_zero, name = w == 0, node.op.name
    if name == "Conv" or node.attributes.get("transB"):
        features = 1
    else:
        features = 0 if name == "ConvTranspose" else max(w.ndim - 2, 0)
    by_feature = np.moveaxis(is_zero, features, 0).reshape(w.shape[features], -1)
    return is_zero.mean() >= 0.25 or by_feature.mean(1).max() >= 0.5
