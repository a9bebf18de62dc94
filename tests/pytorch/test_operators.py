"""PyTorch's own samples of each operator that we translate give eager's results."""

import contextlib
import random

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import glassine
from glassine.pytorch.partition import partition
from glassine.torchio.aten import TRANSLATIONS, decompositions

# The entry of `op_db` that reaches an operator, where it has another name.
THROUGH = {
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "adaptive_avg_pool3d",
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit": "instance_norm",
    "_native_batch_norm_legit_no_training": "batch_norm",
    "_prelu_kernel": "prelu",
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
    "_softmax": "softmax",
    "_to_copy": "bfloat16 bool byte double long",
    "_unsafe_index": "interpolate",
    "_unsafe_view": "matmul",
    "alias": "alias_copy",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "index": "__getitem__",
    "lift_fresh_copy": "__getitem__",
    "linalg_vector_norm": "linalg.vector_norm",
    "max_pool2d_with_indices": "max_pool1d max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    **{f"{kind}_pad{axes}d": "pad" for kind in ("reflection", "replication") for axes in (1, 2, 3)},
}
UNDEFINED = {"empty", "empty_permuted", "empty_strided"}
INTERNAL = {"_unsafe_index_put", "convert_element_type", "copy", "detach", "true_divide"}
"""Only PyTorch's own rewrites make these, and `op_db` reaches none of them."""
OPERATORS = {name.split(".")[1] for name in TRANSLATIONS if "upsample" not in name} - UNDEFINED - INTERNAL
NOT_TAKEN = ("round.decimals", "nn.functional.pad.replicate_negative")


def entries_for(operator):
    return THROUGH.get(operator, operator).split()


def short_name(entry):
    return entry.name.removeprefix("nn.functional.")


NAMES = {name for operator in OPERATORS for name in entries_for(operator)}
CASES = [
    pytest.param(entry, dtype, id=f"{entry.full_name}-{dtype}".replace("torch.", ""))
    for entry in op_db
    if short_name(entry) in NAMES and not entry.full_name.startswith(NOT_TAKEN)
    for dtype in (torch.float32, torch.int64, torch.bool)
    if dtype in entry.supported_dtypes("cpu")
]


def samples_of(entry, dtype, most):
    """Return at most `most` of an entry's samples, drawn with a seed."""
    samples = [sample for sample in entry.sample_inputs("cpu", dtype) if not sample.kwargs.get("dropout_p")]
    return random.Random(0).sample(samples, min(most, len(samples)))


class Sample(torch.nn.Module):
    """A sample as a function of its tensors."""

    def __init__(self, entry, sample):
        super().__init__()
        self.entry = entry
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = tuple(x for x in self.leaves if isinstance(x, torch.Tensor))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self.structure)
        return self.entry.op(*arguments, **keywords)

    def run(self, compiler):
        return aot_function(self.forward, compiler, decompositions=decompositions())(*map(torch.clone, self.tensors))

    def check(self, found):
        expected = self(*map(torch.clone, self.tensors))
        if self.entry.name == "topk" and not self.tensors[0].is_floating_point():  # the order of ties is unspecified
            found, expected = found[0], expected[0]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def causes_of_fallback(sample):
    """Check a sample as the backend would run it, less Dynamo, and return why anything was left to PyTorch."""
    causes = []

    def compiler(graph, _):
        split, found = partition(graph, (), {"threads": 1})
        causes.extend(found)
        return make_boxed_func(split.forward)

    sample.check(sample.run(compiler))
    return causes


@pytest.mark.parametrize(("entry", "dtype"), CASES)
def test_samples_give_eager_results(entry, dtype, request):
    most = request.config.getoption("--samples") // (1 if dtype.is_floating_point else 8)
    causes = []
    for sample in samples_of(entry, dtype, most):
        with contextlib.suppress(DynamicOutputShapeException):  # Dynamo breaks the graph at a mask
            causes.append(causes_of_fallback(Sample(entry, sample)))
    request.node.user_properties += [("samples", len(causes)), ("wholly ours", causes.count([]))]
    assert [] in causes or not dtype.is_floating_point, causes


@pytest.mark.parametrize("mode", ["nearest", "linear", "bilinear", "bicubic", "trilinear"])
def test_samples_of_interpolation_give_eager_results_when_exported(mode):
    (entry,) = (entry for entry in op_db if entry.full_name == f"nn.functional.interpolate.{mode}")
    for sample in (Sample(entry, x) for x in samples_of(entry, torch.float32, 12)):
        model = glassine.compile(torch.export.export(sample, sample.tensors))
        sample.check(torch.tensor(model.run({model.inputs[0].name: sample.tensors[0].numpy()})["output"]))


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_an_operator_that_we_translate_is_reached_by_the_samples(operator):
    reached = set()

    def compiler(graph, _):
        reached.update(str(node.target).split(".")[1] for node in graph.graph.nodes if str(node.target) in TRANSLATIONS)
        return make_boxed_func(graph.forward)

    for entry, dtype in (case.values for case in CASES):
        for sample in samples_of(entry, dtype, 48) if short_name(entry) in entries_for(operator) else ():
            with contextlib.suppress(DynamicOutputShapeException):
                Sample(entry, sample).run(compiler)
            if operator in reached:
                return
    pytest.fail(f"its samples reach only {sorted(reached)}")
