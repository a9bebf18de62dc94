"""The stages of the back end: bids and decisions, layouts, constants and targets."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from forcing import KERNELS, forced
from native import assert_close, check, weights

import glassine
from glassine import insight, ops
from glassine.dtypes import f16, f32, i8, u8
from glassine.ir import interpret, trace
from glassine.jit import Tensor, target, targets
from glassine.jit.launch import compiling_for
from glassine.kernels.matmul.formats import Float32
from glassine.lower import Settings, choice, lower, rewrite
from glassine.lower.auction import preferring
from glassine.lower.candidate import Candidate, Offer
from glassine.lower.native import matmul
from glassine.lower.slots import same_memory


def two_convolutions(x):
    return ops.Conv(ops.Conv(x, weights(64, 16, 3, 3)), weights(64, 64, 3, 3, seed=2))


def constants_of(model):
    """The distinct large arrays of a plan."""
    arrays = (slot.constant for slot in model.plan.slots.values())
    return {array.ctypes.data for array in arrays if array is not None and array.nbytes > 10_000}


def test_a_step_holds_its_decision_and_the_bids_that_lost():
    model = glassine.compile(trace(two_convolutions, x=f32[1, 16, 30, 30]), backend="jit")
    first, second = (step for step in model.plan.steps if step.operator == "Conv")
    assert (first.decision.winner.candidate, second.decision.winner.candidate) == ("GEMM", "winograd")
    assert "raw data" in next(bid.reason for bid in first.decision.losers if bid.candidate == "winograd")
    plain = next(bid for bid in second.decision.losers if (bid.candidate, bid.format) == ("GEMM", "f32"))
    assert not plain.reason and plain.cycles > second.decision.winner.cycles > 0
    assert second.detail == str(second.decision)
    assert f"not {plain}" in str(insight.explain(model, second.name))


def test_preferring_overrides_a_cost_but_never_a_reason():
    graph = trace(two_convolutions, x=f32[1, 16, 30, 30])
    for name, expected in (("f32", ["GEMM", "GEMM"]), ("winograd", ["GEMM", "winograd"])):
        with preferring(name):
            steps = glassine.compile(graph, backend="jit").plan.steps
        assert [step.decision.winner.candidate for step in steps if step.operator == "Conv"] == expected


def test_a_new_number_format_is_a_class_and_an_entry(monkeypatch):
    class Negated(Float32):
        name, packer = "negated", None

        def speedup(self, product):
            return 10

        def pack(self, b):
            return super().pack(-b)

        def accumulate(self, total, a, b):
            return total - a * b

    monkeypatch.setattr(choice, "CANDIDATES", (*choice.CANDIDATES, matmul.candidate_for(Negated())))
    (step,) = check(lambda x: ops.Relu(x @ weights(70, 50)), [{"n": 0}, {"n": 13}], x=f32["n", 70])
    assert step.decision.winner.format == "negated"


@pytest.mark.parametrize("writes_gaps", [False, True])
def test_only_a_kernel_that_says_so_writes_into_a_concatenation(monkeypatch, writes_gaps):
    ours = matmul.candidate_for(Float32())

    def offer(node, context):
        return replace(ours.offer(node, context), cycles=0, writes_gaps=writes_gaps)

    monkeypatch.setattr(choice, "CANDIDATES", (Candidate("mine", (ops.MatMul,), offer), *choice.CANDIDATES))
    steps = check(lambda x: ops.Concat(x @ weights(8, 16), x @ weights(8, 24), axis=1), x=f32[5, 8])
    assert [step.operator for step in steps] == ["MatMul", "MatMul", *["Concat"] * (not writes_gaps)]


def test_a_vetoed_offer_gives_way_and_its_reason_is_kept(monkeypatch):
    vetoed = Candidate("mine", (ops.Softmax,), lambda node, context: Offer(kernel="mine", veto=lambda: "no"))
    monkeypatch.setattr(choice, "CANDIDATES", (vetoed, *choice.CANDIDATES))
    (step,) = check(lambda x: ops.Softmax(x), x=f32[5, 8])
    assert [str(bid) for bid in step.decision.losers] == ["mine: no"]


def test_same_memory_needs_the_same_place_and_steps():
    whole = Tensor.dense("a", f32, (4, 1, 8))
    left = whole.sliced(2, 0, 4)
    assert same_memory(left, replace(left, strides=(8, 99, 1)))
    others = whole.sliced(2, 4, 4), whole.sliced(2, 0, 4, 2), replace(left, base="b"), replace(left, dtype=u8)
    assert not any(same_memory(left, other) for other in others)


VIEWS = {
    "Transpose": lambda w: ops.Transpose(w),
    "Reshape": lambda w: ops.Reshape(w, np.int64([256, 384])),
    "Slice": lambda w: ops.Slice(w, [100], [356], [0]),
    "a chain": lambda w: ops.Squeeze(ops.Slice(ops.Unsqueeze(ops.Transpose(w), [0]), [300], [44], [2], [-1]), [0]),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("form", ["f32", "cast first", "cast last", "f16", "int8"])
def test_a_view_of_a_constant_is_a_constant_and_is_packed_once(view, form):
    stored = (weights(384, 256) * 20).astype({"f32": np.float32, "int8": np.int8}.get(form, np.float16))

    def function(x, z):
        w = x.graph.add_constant(stored)
        first, second = (VIEWS[view](ops.Cast(w, to=f32) if form == "cast first" else w) for _ in range(2))
        first, second = (ops.Cast(b, to=f32) if form == "cast last" else b for b in (first, second))
        multiply = ops.MatMulInteger if form == "int8" else ops.MatMul
        return multiply(x, first), multiply(z, second)

    dtype = {"int8": i8, "f16": f16}.get(form, f32)
    graph = trace(function, x=dtype[3, 256], z=dtype[2, 256])
    model = glassine.compile(graph, backend="jit")
    assert len(constants_of(model)) == 1
    assert not [step for step in model.plan.steps if "packing" in step.detail or step.operator == "Copy"]
    feed = {"x": (weights(3, 256) * 3).astype(dtype.numpy), "z": weights(2, 256).astype(dtype.numpy)}
    for name, expected in interpret(graph, feed).items():
        assert_close(model.run(feed)[name], expected, 2e-3 if form == "f16" else 2e-5)


@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "onednn"])
def test_weights_are_released_as_they_are_packed(monkeypatch, kernel):
    arrays = [weights(200, 200, seed=seed) for seed in range(4)]
    alive, counts = [weakref.ref(array) for array in arrays], []
    graph = trace(lambda x: x @ arrays[0] @ ops.Transpose(arrays[1]) @ arrays[2] @ arrays[3], x=f32["n", 200])
    rewritten = rewrite(graph, Settings(backend="jit"))
    del graph
    arrays.clear()
    gc.collect()
    multiply = matmul.multiply

    def counting(*arguments):
        counts.append(sum(reference() is not None for reference in alive))
        multiply(*arguments)

    monkeypatch.setattr(matmul, "multiply", counting)
    with forced(kernel):
        lower(rewritten)
    assert counts == [4, 3, 2, 1]


def test_one_process_compiles_for_several_targets(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path / "cache"))
    glassine.save(trace(lambda x: x @ weights(3000, 40), x=f32["n", 3000]), path := tmp_path / "m.onnx")
    wanted = [replace(targets.TARGETS[name], triple=target().triple) for name in targets.runnable()]
    wanted.append(replace(wanted[0], l2_bytes=2 * wanted[0].l2_bytes))
    x = weights(7, 3000)
    for each in wanted * 2:  # the second time, from the cache
        with compiling_for(each):
            model = glassine.compile(path)
        assert {launch.code.target for step in model.plan.steps for launch in step.launches} == {each}
        assert_close(model.run({"x": x})["y"], x @ weights(3000, 40))
