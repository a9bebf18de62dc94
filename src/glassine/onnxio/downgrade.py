"""Rewrite a node of the newest version of an operator as one node of an older version: `upgrade` in reverse.

Each step undoes one change in ONNX's history, and they run newest first. A step edits the call in place, or raises
`Inexpressible` if one node will not do.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from glassine.dtypes import TensorType
from glassine.errors import UnsupportedError
from glassine.ir.graph import Node, Value
from glassine.onnxio.history import FIRST_OPSET, LATER_ATTRIBUTES, LATER_CHOICES
from glassine.onnxio.upgrade import MOVED_TO_INPUTS, REDUCTIONS, ints

_REDUCE = (*(f"Reduce{kind}" for kind in REDUCTIONS), "ReduceSum")
_SOFTMAX = ("Softmax", "LogSoftmax", "Hardmax")
_EVERY_OPSET = 1 << 63


class Inexpressible(UnsupportedError):
    """The chosen opset has no way to say what a node does."""


@dataclass
class Call:
    """A node on its way into the file."""

    node: Node
    version: int
    op_type: str
    inputs: list[Any]
    """Values, arrays that become constants, and `None` for what is left out."""
    attributes: dict[str, Any]
    """Only those that differ from their defaults."""

    def take(self, index: int, what: str) -> np.ndarray | None:
        """Remove an input, which must be constant, and return it."""
        if index >= len(self.inputs) or (given := self.inputs[index]) is None:
            return None
        self.inputs[index] = None
        if (array := given.constant if isinstance(given, Value) else given) is None:
            raise Inexpressible(f"its {what} must be constant there")
        return array

    def get(self, name: str) -> Any:
        """Return an attribute of the node, even if it is the default."""
        return self.node.attributes[name]

    def drop(self, *names: str) -> None:
        """Leave out attributes that make no difference."""
        for name in names:
            self.attributes.pop(name, None)

    def rank(self) -> int:
        """Return the rank of the first input, which must be known."""
        if not self.inputs[0].has_shape:
            raise Inexpressible("the rank of its input must be known there")
        return self.inputs[0].rank


Step: TypeAlias = Callable[[Call], None]
_STEPS: dict[str, list[tuple[int, Step]]] = {}


def downgrade(call: Call) -> None:
    """Make `call`, which is in the default domain, one that its opset has."""
    if _needs_dynamic_slice(call):
        call.op_type = "DynamicSlice"
        return
    for changed, step in _STEPS.get(call.op_type, ()):
        if call.version < changed and call.op_type == call.node.op.name:
            step(call)
    if call.op_type not in FIRST_OPSET:
        raise Inexpressible("ONNX has no such operator; give it a decomposition, or a domain of its own")
    _require(call, FIRST_OPSET[call.op_type], "it")
    for name, since in LATER_ATTRIBUTES.get(call.node.op.name, {}).items():
        if name in call.attributes:
            _require(call, since, f'its attribute "{name}"')
    for (name, choice), since in LATER_CHOICES.get(call.node.op.name, {}).items():
        if call.attributes.get(name) == choice:
            _require(call, since, f'its {name} "{choice}"')


def _needs_dynamic_slice(call: Call) -> bool:
    """Say whether this Slice was read as the experimental DynamicSlice, and has no other form in the opset."""
    if call.op_type != "Slice" or call.version >= 10 or call.node.optional_input(4) is not None:
        return False
    is_computed = any(value is not None and value.constant is None for value in call.node.inputs[1:])
    return is_computed and any(origin.op == "DynamicSlice" for origin in call.node.origins)


def _require(call: Call, since: int, what: str) -> None:
    if call.version < since:
        raise Inexpressible(f"{what} needs opset {since}")


def before(version: int, *op_types: str) -> Callable[[Step], Step]:
    """Register a step for writing these operators in opsets below `version`."""

    def register(step: Step) -> Step:
        for op_type in op_types:
            steps = _STEPS.setdefault(op_type, [])
            steps.append((version, step))
            steps.sort(key=lambda entry: -entry[0])
        return step

    return register


def _move_to_attributes(call: Call) -> None:
    for index, name in enumerate(MOVED_TO_INPUTS[call.op_type][1], 1):
        if (moved := call.take(index, name)) is None:
            continue
        if moved.size:
            call.attributes[name] = tuple(moved.ravel().tolist())
        elif call.op_type not in _REDUCE:
            raise Inexpressible(f"its {name} cannot be empty there")
    if call.attributes.pop("noop_with_empty_axes", 0) and "axes" not in call.attributes:
        raise Inexpressible("it cannot reduce over no axes there")


for _op_type, (_version, _) in MOVED_TO_INPUTS.items():
    before(_version, _op_type)(_move_to_attributes)


@before(11, "ArgMax", "ArgMin", "Compress", "Concat", "Flatten", "Gather", "Split", "TopK", *_SOFTMAX)
def _axis_from_the_front(call: Call) -> None:
    if call.attributes.get("axis", 0) < 0 and call.inputs[0].has_shape:
        call.attributes["axis"] += call.rank()


@before(11, "Squeeze", "Unsqueeze", *_REDUCE)
def _axes_from_the_front(call: Call) -> None:
    if "axes" in call.attributes and call.inputs[0].has_shape:
        rank = call.rank() + (len(call.attributes["axes"]) if call.op_type == "Unsqueeze" else 0)
        call.attributes["axes"] = tuple(axis % rank for axis in call.attributes["axes"])


@before(19, "AveragePool")
@before(18, "LpPool")
@before(10, "MaxPool")
def _no_dilations(call: Call) -> None:
    if all(step == 1 for step in call.attributes.get("dilations", ())):
        call.drop("dilations")


@before(22, "AveragePool", "LpPool", "MaxPool")
def _idle_ceil_mode(call: Call) -> None:
    """The checker counted a last window that starts in the padding. If rounding up adds no other, round down."""
    x, y, kernel = call.inputs[0], call.node.output, call.get("kernel_shape")
    if call.get("ceil_mode") and call.get("auto_pad") == "NOTSET" and x.has_shape and y.has_shape:
        strides, dilations = (call.get(name) or (1,) * len(kernel) for name in ("strides", "dilations"))
        pads = np.reshape(call.get("pads") or (0, 0) * len(kernel), (2, -1)).sum(0).tolist()
        room = [size + pad - step * (k - 1) - 1 for size, pad, step, k in zip(x.shape[2:], pads, dilations, kernel)]
        if all(isinstance(n, int) and n // stride + 1 == size for n, stride, size in zip(room, strides, y.shape[2:])):
            call.drop("ceil_mode")


@before(24, "Cast", "CastLike")
def _no_eight_bit_floats(call: Call) -> None:
    """These attributes came with the only types that they affect."""
    call.drop("round_mode", *["saturate"][: call.version < 19])


@before(11, "Clip")
def _clip_limits(call: Call) -> None:
    for index, name in enumerate(("min", "max"), 1):
        if (limit := call.take(index, name)) is not None:
            call.attributes[name] = _float_attribute(limit, name)
    if call.attributes.get("min", -np.inf) > call.attributes.get("max", np.inf):
        raise Inexpressible("its limits must be in order there")


def _float_attribute(array: np.ndarray, what: str) -> float:
    with np.errstate(over="ignore"):
        if (rounded := float(np.float32(array.item()))) != array.item() and not np.isnan(rounded):
            raise Inexpressible(f"its {what} must fit a float32 there")
    return rounded


@before(20, "DFT")
def _dft_axis(call: Call) -> None:
    axis = call.take(2, "axis")
    call.attributes["axis"] = call.rank() - 2 if axis is None else axis.item()


@before(12, "Dropout")
def _dropout_never_trains(call: Call) -> None:
    if (training := call.take(2, "training_mode")) is not None and training.any():
        raise Inexpressible("training needs opset 12")
    if any(mask.is_used for mask in call.node.outputs[1:]):
        raise Inexpressible("its mask is undefined before opset 12")
    call.node.outputs = call.node.outputs[:1]
    call.inputs, call.attributes = call.inputs[:1], {}


@before(29, "Gemm")
def _only_matrices(call: Call) -> None:
    if any(value.has_shape and value.rank != 2 for value in call.inputs[:2]):
        raise Inexpressible("operands that are not matrices need opset 29")


@before(11, "Gemm")
def _gemm_needs_a_bias(call: Call) -> None:
    if not any(call.inputs[2:]):
        call.inputs[2:] = [np.zeros(1, call.inputs[0].dtype.numpy)]


@before(20, "GridSample")
def _grid_sample_of_images(call: Call) -> None:
    if call.inputs[0].has_shape and call.rank() != 4:
        raise Inexpressible("only images can be sampled before opset 20")
    if call.get("mode") == "cubic":
        call.attributes["mode"] = "bicubic"


@before(29, "HammingWindow")
def _exact_hamming_coefficients(call: Call) -> None:
    if not np.allclose([call.get("alpha"), call.get("beta")], [25 / 46, 21 / 46], rtol=1e-7, atol=0):
        raise Inexpressible("its coefficients need opset 29")
    call.drop("alpha", "beta")


@before(8, "Max", "Mean", "Min", "Sum")
def _no_broadcast(call: Call) -> None:
    ranks = {value.rank for value in call.inputs if value.has_shape}
    if len(ranks) > 1 or len({value.shape for value in call.inputs if value.has_shape and value.tensor.is_static}) > 1:
        raise Inexpressible("broadcasting needs opset 8")


@before(_EVERY_OPSET, "MeanVarianceNormalization")
def _state_the_axes(call: Call) -> None:
    call.attributes["axes"] = call.get("axes")  # ONNX's checker expands the body, and does not fill in this default


@before(28, "Mod")
def _floats_only_truncate(call: Call) -> None:
    if not call.get("fmod") and isinstance(x := call.inputs[0].type, TensorType) and x.dtype.is_float:
        raise Inexpressible("the floored remainder of floats needs opset 28")


@before(18, "Pad")
def _pad_every_axis(call: Call) -> None:
    if (axes := call.take(3, "axes")) is not None:
        amounts = np.zeros((2, call.rank()), np.int64)
        amounts[:, axes] = np.reshape(call.take(1, "pads"), (2, -1))  # type: ignore[arg-type]
        call.inputs[1] = amounts.ravel()


@before(11, "Pad")
def _pad_amounts(call: Call) -> None:
    call.attributes["pads"] = tuple(np.ravel(call.take(1, "pads")).tolist())  # type: ignore[arg-type]
    if (value := call.take(2, "value")) is not None and value.any():
        call.attributes["value"] = _float_attribute(value, "value")


@before(23, "QuantizeLinear", "DequantizeLinear")
def _quantize_by_operand_types(call: Call) -> None:
    """The scale said what the real numbers were, and the zero point what the integers were."""
    x, scale, *others = call.inputs
    zero_point = others[0] if others else None
    if not all(isinstance(value.type, TensorType) for value in (x, scale)):
        return
    if call.attributes.get("precision") is scale.dtype:
        call.drop("precision")
    if (
        call.attributes.get("output_dtype")
        is (zero_point or scale if call.op_type == "QuantizeLinear" else scale).dtype
    ):
        call.drop("output_dtype")
    if call.version < 19:
        call.drop("saturate")
    if scale.has_shape and scale.tensor.size == 1 and not call.get("block_size"):
        call.drop("axis")
    elif scale.has_shape and scale.tensor.is_static:
        _require(call, 13, "a scale for each channel")


@before(27, "Range")
def _no_narrow_ranges(call: Call) -> None:
    call.drop("stash_type")


@before(14, "Reshape")
def _zero_always_copies(call: Call) -> None:
    """`allowzero` matters only for an empty tensor. If that is not certain to come, the plain form stands in."""
    if call.attributes.pop("allowzero", 0) and (target := call.inputs[1].constant) is not None:
        source = call.inputs[0].shape if call.inputs[0].has_shape else ()
        if any(size == 0 and source[axis : axis + 1] != (0,) for axis, size in enumerate(target.tolist())):
            raise Inexpressible("a size of zero needs opset 14")


@before(13, "Reshape")
def _softmax_that_flattens(call: Call) -> None:
    """Flatten, Softmax and a Reshape back are what the old Softmax does by itself."""
    rows, result = call.inputs[0].producer, call.node.output
    if rows.op.name not in _SOFTMAX or rows.op.domain or rows.attributes["axis"] not in (1, -1):
        return
    flatten, shape = rows.inputs[0].producer, call.inputs[1].producer
    if flatten.op.name != "Flatten" or rows.control_predecessors or flatten.control_predecessors:
        return
    x = flatten.inputs[0]
    is_measured = shape.op.name == "Shape" and shape.inputs[0] is x and not shape.attributes
    if is_measured or (x.has_shape and result.has_shape and x.shape == result.shape):
        axis = flatten.attributes.get("axis", 1)
        if not x.has_shape or axis < x.rank:
            call.op_type, call.inputs, call.attributes = rows.op.name, [x], {"axis": axis}


@before(_EVERY_OPSET, "Resize")
def _retired_resize_mode(call: Call) -> None:
    if call.version >= 13 and call.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise Inexpressible('its mode "tf_half_pixel_for_nn" exists only in opsets 11 and 12')


@before(18, "Resize")
def _resize_every_axis(call: Call) -> None:
    call.inputs += [None] * (4 - len(call.inputs))
    for index, value in enumerate(call.inputs[1:], 1):
        if value is not None and value.has_shape and value.shape == (0,):
            call.inputs[index] = None
    if (axes := call.attributes.pop("axes", None)) is None or list(axes) == list(range(rank := call.rank())):
        return
    wholes = {"roi": [[0] * rank, [1] * rank], "scales": [1] * rank, "sizes": call.inputs[0].shape}
    for index, (name, unchanged) in enumerate(wholes.items(), 1):
        if (given := call.take(index, name)) is not None:
            whole = np.array(unchanged, object)
            whole[..., list(axes)] = given.reshape(*whole.shape[:-1], -1)
            if not all(isinstance(entry, int | float) for entry in whole.flat):
                raise Inexpressible("to leave an axis of varying size as it is needs opset 18")
            call.inputs[index] = whole.astype(given.dtype).ravel()


@before(13, "Resize")
def _empty_means_absent(call: Call) -> None:
    if call.version >= 11:
        call.inputs[1:3] = [np.zeros(0, np.float32) if value is None else value for value in call.inputs[1:3]]


@before(11, "Resize")
def _asymmetric_resize(call: Call) -> None:
    """The nearest element was found by rounding down on an axis that grows, and up on one that shrinks."""
    x, _, scales, _ = call.inputs
    mode, rounding = call.get("mode"), call.get("nearest_mode")
    if scales is None or mode == "cubic" or call.get("coordinate_transformation_mode") != "asymmetric":
        raise Inexpressible("its way of sampling needs opset 11")
    if (known := scales.constant if isinstance(scales, Value) else scales) is not None:
        grows, shrinks = (known >= 1).all(), (known <= 1).all()
    else:  # only the forms that `upgrade` makes are certain
        bound = scales.producer.op.name if any((x.constant == 1).all() for x in _constants(scales.producer)) else ""
        grows, shrinks = bound == "Max" or any(o.op == "Upsample" for o in call.node.origins), bound == "Min"
    if mode == "nearest" and not ((grows and rounding == "floor") or (shrinks and rounding == "ceil")):
        raise Inexpressible("its way of rounding needs opset 11")
    call.drop("coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "extrapolation_value")
    call.drop("exclude_outside")
    call.inputs = [x, scales]
    if call.version < 10 and grows:
        call.op_type = "Upsample"
        if call.version < 9:
            call.attributes["scales"] = tuple(np.ravel(call.take(1, "scales")).tolist())  # type: ignore[arg-type]


def _constants(node: Node) -> list[Any]:
    return [value for value in node.inputs if value is not None and value.constant is not None]


@before(16, "RoiAlign")
def _roi_align_pixels(call: Call) -> None:
    if call.attributes.pop("coordinate_transformation_mode", None) != "output_half_pixel":
        raise Inexpressible('its mode "half_pixel" needs opset 16')


@before(11, "ScatterElements")
def _scatter(call: Call) -> None:
    call.op_type = "Scatter"


@before(10, "Slice")
def _no_steps(call: Call) -> None:
    if (steps := call.take(4, "steps")) is not None and (steps != 1).any():
        raise Inexpressible("steps need opset 10")
    if "axes" in call.attributes and min(call.attributes["axes"]) < 0:
        call.attributes["axes"] = tuple(axis % call.rank() for axis in call.attributes["axes"])


@before(13, *_SOFTMAX)
def _flattening_softmax(call: Call) -> None:
    """All axes from `axis` on were taken together."""
    axis = call.attributes["axis"] = call.get("axis")
    if axis != -1 and any(size != 1 for size in call.inputs[0].shape[axis % call.rank() + 1 :]):
        raise Inexpressible("an axis other than the last needs opset 13")


@before(_EVERY_OPSET, "Split")
def _split_evenly(call: Call) -> None:
    """Without sizes, old opsets cut only into equal parts, and new ones must be told how many."""
    parts = call.node.outputs
    if any(call.inputs[1:]):
        return
    if call.version >= 18:
        call.attributes["num_outputs"] = len(parts)
    elif all(part.has_shape for part in parts):
        sizes: list[Any] = [part.shape[call.get("axis")] for part in parts]
        if all(isinstance(size, int) for size in sizes) and len(set(sizes)) > 1:
            call.inputs[1:] = [ints(*sizes)]


@before(10, "TopK")
def _top_k_count(call: Call) -> None:
    call.attributes["k"] = np.ravel(call.take(1, "k")).item()  # type: ignore[arg-type]


@before(11, "TopK")
def _always_sorted(call: Call) -> None:
    call.drop("sorted")
