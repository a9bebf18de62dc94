"""Rewrite a call of an old version of an operator as calls of the newest versions.

Each step undoes one change in ONNX's history, and they run oldest first. A step edits the call in place, or returns the
values that stand for its outputs. Types may be unknown, so a step that looks at them also has a general form.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from glassine.dtypes import TensorType, string
from glassine.errors import UnsupportedError
from glassine.ir.graph import Graph, Node, Value
from glassine.ir.op import lookup
from glassine.onnxio.proto import ML

REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

MOVED_TO_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"Reduce{kind}": (18, ("axes",)) for kind in REDUCTIONS},
    "ReduceSum": (13, ("axes",)),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
}
"""The version at which these lists of integers stopped being attributes and became the inputs after the first."""


@dataclass
class Call:
    """A node of the file before it joins the graph."""

    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs: int
    emit: Callable[..., Any]
    """Adds a node of the newest version: `emit(op_type, *inputs, outputs=1, **attributes)`. Arrays are constants."""

    def set_input(self, index: int, value: Any) -> None:
        """Set an input, leaving out those before it that are not there yet."""
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def like_input(self, number: float) -> Any:
        """Return `number` as a scalar of the first input's dtype."""
        x = self.inputs[0]
        if not isinstance(x.type, TensorType):
            return self.emit("CastLike", np.array(number, np.float32), x)
        if x.dtype.is_integer:
            limits = np.iinfo(x.dtype.numpy)
            return np.array(int(min(max(number, limits.min), limits.max)), x.dtype.numpy)
        with np.errstate(over="ignore"):
            return np.array(number, np.float32).astype(x.dtype.numpy)


Step: TypeAlias = Callable[[Call], Sequence[Value] | None]
_STEPS: dict[tuple[str, str], list[tuple[int, Step]]] = {}


def upgrade(call: Call, domain: str, version: int) -> Sequence[Value] | None:
    """Bring `call` up to date. Return its outputs if that took other nodes in its place."""
    if version < 6:
        call.attributes.pop("consumed_inputs", None)
    for changed, step in _STEPS.get((domain, call.op_type), ()):
        if version < changed and (results := step(call)) is not None:
            return results
    return None


def before(version: int, *op_types: str, domain: str = "") -> Callable[[Step], Step]:
    """Register a step for calls of these operators in opsets below `version`."""

    def register(step: Step) -> Step:
        for op_type in op_types:
            steps = _STEPS.setdefault((domain, op_type), [])
            steps.append((version, step))
            steps.sort(key=lambda entry: entry[0])
        return step

    return register


def ints(*values: int) -> np.ndarray:
    """Return a vector of int64."""
    return np.array(values, np.int64)


def _move_to_inputs(call: Call) -> None:
    for index, name in enumerate(MOVED_TO_INPUTS[call.op_type][1], 1):
        if (moved := call.attributes.pop(name, None)) or (moved == () and call.op_type in ("Reshape", "Unsqueeze")):
            call.set_input(index, ints(*moved))


for _op_type, (_version, _) in MOVED_TO_INPUTS.items():
    before(_version, _op_type)(_move_to_inputs)


@before(2, "Pad", "LpPool", "GlobalLpPool")
@before(4, "Concat")
@before(6, "Cast", "Tile")
@before(7, "Upsample")
def _too_old(call: Call) -> None:
    raise UnsupportedError("this version of it is from before opset 7; convert the model with onnx.version_converter")


@before(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", "Gemm")
def _explicit_broadcast(call: Call) -> None:
    """The second operand was aligned with the first at `axis`, not at the end."""
    broadcast, axis = call.attributes.pop("broadcast", 0), call.attributes.pop("axis", None)
    if broadcast and axis is not None:
        _align(call, axis)


@before(7, "PRelu")
def _slope_per_channel(call: Call) -> None:
    if call.inputs[1].rank == 1 and call.inputs[0].rank > 2:
        _align(call, 1)


def _align(call: Call, axis: int) -> None:
    a, b = call.inputs
    if (missing := a.rank - axis % a.rank - b.rank) > 0:
        call.inputs[1] = call.emit("Unsqueeze", b, ints(*range(b.rank, b.rank + missing)))


@before(7, "BatchNormalization", "Dropout", "RNN", "GRU", "LSTM")
def _retired_flags(call: Call) -> None:
    call.attributes.pop("is_test", None)
    call.attributes.pop("output_sequence", None)


@before(9, "BatchNormalization")
def _statistics_per_element(call: Call) -> Sequence[Value] | None:
    """With `spatial=0` every element of a sample is a channel of its own."""
    x, *statistics = call.inputs
    if call.attributes.pop("spatial", 1) or all(value.has_shape and value.rank == 1 for value in statistics):
        return None
    if call.outputs > 1:
        raise UnsupportedError("training with spatial=0 is not supported")
    flat = [call.emit("Reshape", value, ints(-1)) for value in statistics]
    y = call.emit("BatchNormalization", call.emit("Flatten", x, axis=1), *flat, **call.attributes)
    return [call.emit("Reshape", y, call.emit("Shape", x), allowzero=1)]


@before(14, "BatchNormalization")
def _training_by_output_count(call: Call) -> Sequence[Value] | None:
    if call.outputs == 1:
        return None
    results = call.emit("BatchNormalization", *call.inputs, outputs=3, training_mode=1, **call.attributes)
    if call.outputs <= 3:
        return results
    x = call.inputs[0]
    axes = ints(0, *range(2, x.rank))
    centred = call.emit("Sub", x, call.emit("ReduceMean", x, axes))
    saved = [call.emit("ReduceMean", y, axes, keepdims=0) for y in (x, call.emit("Mul", centred, centred))]
    return [*results, *saved]


@before(11, "Clip")
def _clip_limits(call: Call) -> None:
    for index, name in enumerate(("min", "max"), 1):
        if name in call.attributes:
            call.set_input(index, call.like_input(call.attributes.pop(name)))


@before(20, "DFT")
def _dft_axis(call: Call) -> None:
    call.set_input(2, np.array(call.attributes.pop("axis", 1), np.int64))


@before(10, "Dropout")
def _mask_of_floats(call: Call) -> Sequence[Value] | None:
    if call.outputs == 1:
        return None
    y, mask = call.emit("Dropout", call.inputs[0], outputs=2)
    return [y, call.emit("CastLike", mask, y)]


@before(12, "Dropout")
def _dropout_ratio(call: Call) -> None:
    call.attributes.pop("ratio", None)  # there was no way to ask for training, so it had no effect


@before(20, "GridSample")
def _grid_sample_modes(call: Call) -> None:
    call.attributes["mode"] = call.attributes.get("mode", "linear").removeprefix("bi")


@before(21, "GroupNormalization")
def _scale_per_group(call: Call) -> None:
    channels = call.emit("Shape", call.inputs[0], start=1, end=2)
    repeats = call.emit("Concat", ints(1), call.emit("Div", channels, ints(call.attributes["num_groups"])), axis=0)
    for index in (1, 2):
        column = call.emit("Reshape", call.inputs[index], ints(-1, 1))
        call.inputs[index] = call.emit("Reshape", call.emit("Tile", column, repeats), ints(-1))


@before(29, "HammingWindow")
def _exact_hamming_coefficients(call: Call) -> None:
    call.attributes |= {"alpha": float(np.float32(25 / 46)), "beta": float(np.float32(21 / 46))}


@before(9, "MeanVarianceNormalization")
def _experimental_normalization(call: Call) -> Sequence[Value] | None:
    """Two flags chose the axes of an image, and whether to divide by the deviation at all."""
    across_channels = call.attributes.pop("across_channels", 0)
    axes = call.attributes.setdefault("axes", (0, 1, 2, 3) if across_channels else (0, 2, 3))
    if call.attributes.pop("normalize_variance", 1):
        return None
    (x,) = call.inputs
    return [call.emit("Sub", x, call.emit("ReduceMean", x, ints(*axes)))]


@before(11, "Pad")
def _pad_amounts(call: Call) -> None:
    call.set_input(1, ints(*call.attributes.pop("pads")))
    if value := call.attributes.pop("value", 0.0):
        call.set_input(2, call.like_input(value))


@before(9, "Upsample")
def _upsample_scales(call: Call) -> None:
    call.set_input(1, np.array(call.attributes.pop("scales"), np.float32))


@before(1 << 63, "Upsample")
@before(11, "Resize")
def _asymmetric_resize(call: Call) -> Sequence[Value]:
    """The nearest element was found by rounding down on an axis that grows, and up on one that shrinks."""
    x, scales = call.inputs
    mode = call.attributes.get("mode", "nearest").removeprefix("bi")

    def resize(x: Value, scales: Any, rounding: str) -> Value:
        settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return call.emit("Resize", x, None, scales, **settings)

    known = scales if isinstance(scales, np.ndarray) else scales.constant
    if mode != "nearest" or call.op_type == "Upsample" or (known is not None and (known >= 1).all()):
        return [resize(x, scales, "floor")]
    if known is not None and (known <= 1).all():
        return [resize(x, scales, "ceil")]
    one = np.ones(1, np.float32)
    return [resize(resize(x, call.emit("Min", scales, one), "ceil"), call.emit("Max", scales, one), "floor")]


@before(18, "Resize")
def _empty_means_absent(call: Call) -> None:
    for index, value in enumerate(call.inputs[1:], 1):
        if value is not None and value.has_shape and value.shape == (0,):
            call.inputs[index] = None


@before(16, "RoiAlign")
def _roi_align_pixels(call: Call) -> None:
    call.attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")


@before(9, "Scan")
def _scan_over_a_batch(call: Call) -> None:
    """Every input and output had a batch axis first: scan over that, around the scan over time."""
    lengths, *call.inputs = call.inputs
    if lengths is not None:
        raise UnsupportedError("sequence_lens, which only opset 8 has, is not supported")
    if "directions" in call.attributes:
        call.attributes["scan_input_directions"] = call.attributes.pop("directions")
    sample = Graph("sample")
    sample.captures = call.attributes["body"].captures
    inputs = [sample.add_input(value.name, None) for value in call.inputs]
    scan = lookup("Scan")
    count = (
        {"outputs": call.outputs} if scan.schema and "outputs" in (*scan.schema.defaults, *scan.schema.required) else {}
    )
    for value in sample.add(Node(scan, inputs, call.attributes | count, outputs=call.outputs)).outputs:
        sample.set_output(f"sample_{value.index}", value)
    call.attributes = {"body": sample, "num_scan_inputs": len(inputs) - sample.captures}


@before(1 << 63, "Scatter")
def _scatter(call: Call) -> None:
    call.op_type = "ScatterElements"


@before(13, "Softmax", "LogSoftmax", "Hardmax")
def _flattening_softmax(call: Call) -> Sequence[Value] | None:
    """All axes from `axis` on were taken together."""
    (x,), axis = call.inputs, call.attributes.setdefault("axis", 1)
    if axis == -1 or (x.has_shape and -x.rank <= axis < x.rank and all(size == 1 for size in x.shape[axis:][1:])):
        return None
    rows = call.emit(call.op_type, call.emit("Flatten", x, axis=axis), axis=-1)
    return [call.emit("Reshape", rows, call.emit("Shape", x), allowzero=1)]


@before(11, "TopK")
def _top_k_count(call: Call) -> None:
    if "k" in call.attributes:
        call.set_input(1, ints(call.attributes.pop("k")))


@before(2, "LabelEncoder", domain=ML)
def _label_classes(call: Call) -> None:
    """One list served both directions: a string to its index, or an index to its string."""
    classes = call.attributes.pop("classes_strings", ())
    indices = tuple(range(len(classes)))
    if call.inputs[0].dtype is string:
        call.attributes |= {"keys_strings": classes, "values_int64s": indices}
    else:
        call.attributes |= {"keys_int64s": indices, "values_strings": classes}
