"""`torch.compile(module, backend="glassine")` behaves as eager PyTorch does."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_support import assert_same, compiled, compiles, wholly_ours

from glassine import insight
from glassine.pytorch import FallbackWarning, recording


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(24), nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + functional.gelu(self.out(attended.transpose(1, 2).flatten(2)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.layer:
            x = block(x)
        return x


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU(), nn.MaxPool2d(2)).eval()


@torch.library.custom_op("glassine_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def test_the_name_is_enough_needs_no_c_compiler_and_a_second_process_finds_the_cache(tmp_path):
    script = """
import sys, torch
torch.manual_seed(0)
module, x = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.GELU()), torch.randn(3, 5)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(module, backend="glassine")(x), module(x))
print("glassine.pytorch" in sys.modules, "glassine.lower" in sys.modules)
"""
    environment = os.environ | {"GLASSINE_CACHE": str(tmp_path), "PATH": "", "CXX": "absent"}
    command = [sys.executable, "-c", script]
    printed = [subprocess.check_output(command, env=environment, text=True).split() for _ in range(2)]
    assert printed == [["True", "True"], ["True", "False"]]


def test_glassine_alone_does_not_import_pytorch():
    script = """
import sys, glassine, glassine.cli.run
from glassine import dtypes, ir, onnxio
glassine.compile(glassine.load(onnxio.to_bytes(ir.trace(lambda x: x + x, x=dtypes.f32[2]))))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_attention_norms_and_activations_reach_fused_kernels():
    module, x = Block(), torch.randn(2, 7, 24)
    with wholly_ours(), recording() as runs:
        assert_same(compiled(module)(x), module(x))
    steps = [{origin.op for origin in step.origins} for step in runs[0].model.plan.steps]
    assert len(runs) == 1 and len(steps) == 4
    assert {"addmm", "gelu", "add"} <= steps[-1]


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_the_encoder_of_torch_nn_runs_wholly_on_glassine(norm_first, activation):
    layer = nn.TransformerEncoderLayer(24, 2, 40, activation=activation, batch_first=True, norm_first=norm_first)
    module, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval(), torch.randn(2, 7, 24)
    padding, future = torch.arange(7) >= torch.tensor([[7], [4]]), torch.ones(7, 7, dtype=torch.bool).triu(1)
    for masks in [(None, None), (None, padding), (future, padding)]:
        with wholly_ours(), recording() as runs:
            assert_same(compiled(module)(x, *masks, is_causal=False), module(x, *masks))
        assert sum(step.detail.startswith("attention") for run in runs for step in run.model.plan.steps) == 2


def test_interpolation_takes_any_size():
    def function(x):
        return functional.interpolate(x, scale_factor=2), functional.interpolate(x, (9, 4), mode="bilinear")

    fast = compiled(function, dynamic=True)
    for x in (torch.randn(2, 3, 5, 7), torch.randn(4, 3, 6, 11)):
        with wholly_ours():
            assert_same(fast(x), function(x))


def test_profile_capture_and_report_speak_of_module_paths():
    module, x = Encoder(), torch.randn(2, 7, 24)
    with recording() as runs:
        compiled(module)(x)
    ((model, feed),) = runs
    captured = model.run(feed, capture=["layer.0", "layer.1.norm"])
    assert_same(torch.tensor(captured["layer.0"]), module.layer[0](x))
    assert_same(torch.tensor(captured["layer.1.norm"]), module.layer[1].norm(module.layer[0](x)))
    assert "layer.1.project" in str(insight.profile(model, feed, runs=1))
    assert "layer.1.project" in insight.report(model, feed, runs=1)


def test_options_reach_the_compiler_and_threads_follow_pytorch():
    module, x, before = nn.Linear(5, 3), torch.randn(2, 5), torch.get_num_threads()
    fast = compiled(module, options={"strict": True})
    try:
        with compiles() as spy:
            for threads in (1, 3):
                torch.set_num_threads(threads)
                assert_same(fast(x), module(x))
    finally:
        torch.set_num_threads(before)
    assert [call.kwargs for call in spy.call_args_list] == [{"strict": True, "threads": n} for n in (1, 3)]


def test_keep_f32_names_modules_in_any_segment():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.coarse, self.exact = nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x):
            y = self.coarse(x)
            torch._dynamo.graph_break()
            return y, self.exact(x)

    module, x = Broken(), torch.randn(9, 128)
    found, expected = compiled(module, options={"precision": "int8", "keep_f32": "exact/*"})(x), module(x)
    assert 1e-4 < (found[0] - expected[0]).norm() / expected[0].norm() < 0.05
    assert_same(found[1], expected[1])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"precison": "f32"}}, "did you mean.*precision"),
        ({"options": {"precision": "f8"}}, "precision must be one of"),
        ({"mode": "max-autotune"}, "a setting of Inductor"),
    ],
)
def test_a_bad_option_is_an_error(keywords, message):
    with pytest.raises(Exception, match=message):
        compiled(nn.Linear(5, 3), **keywords)(torch.randn(2, 5))


def test_a_new_size_compiles_nothing():
    module = Encoder()
    fast = compiled(module, dynamic=True)
    with wholly_ours(), compiles() as spy:
        for batch, length in [(3, 5), (4, 17), (2, 2), (5, 33)]:
            x = torch.randn(batch, length, 24)
            assert_same(fast(x), module(x))
    assert spy.call_count == 1


def test_sizes_and_integers_take_part_in_arithmetic():
    def function(x, count):
        half = x[:, : x.shape[1] // 2] * x.shape[1] + count
        return half, x.new_ones(count + 9), x.shape[0] * 2, x * x.shape[1] ** -0.5 + 3 / x.shape[1]

    fast = compiled(function, dynamic=True)
    with wholly_ours():
        for length, count in [(7, 4), (12, 5), (9, -3)]:
            x = torch.randn(3, length)
            assert_same(fast(x, count), function(x, count))
            assert fast(x, count)[2] == 6


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(2, 3),
        lambda x: x[1:, :, ::2, 1:],
        lambda x: x[:1].expand(4, -1, -1, -1),
        lambda x: x[:0],
    ],
    ids=["channels-last", "transposed", "sliced", "expanded", "empty"],
)
def test_any_layout_gives_eager_results_and_strides(arrange):
    module, x = convolutions(), arrange(torch.randn(3, 3, 9, 11))
    found, expected = compiled(module)(x), module(x)
    assert_same(found, expected)
    assert found.stride() == expected.stride() or not x.numel()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dense_tensors_cross_without_a_copy_and_stay_resizable(layout, monkeypatch):
    from glassine.api.model import _Variant

    seen, call = [], _Variant.call

    def spy(self, inputs, *others):
        results = call(self, inputs, *others)
        seen.extend(array.ctypes.data for array in (*inputs, *results))
        return results

    monkeypatch.setattr(_Variant, "call", spy)
    x = torch.randn(2, 3, 9, 11).contiguous(memory_format=layout)
    y = compiled(convolutions())(x)
    assert seen == [x.data_ptr(), y.data_ptr()]
    x.resize_(10_000)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_floats_of_16_bits_work(dtype, tolerance):
    module, x = Block().to(dtype), torch.randn(2, 7, 24, dtype=dtype)
    with wholly_ours():
        assert_same(compiled(module)(x), module(x), tolerance)


def test_autocast_and_inference_mode_work():
    with torch.inference_mode(), torch.autocast("cpu"), wholly_ours():
        module, x = Block(), torch.randn(2, 7, 24)
        assert_same(compiled(module)(x), module(x), 2e-2)


def test_graph_breaks_work():
    first, second = nn.Linear(5, 5), nn.Linear(5, 3)

    def function(x):
        y = first(x)
        return second(y) if x.sum() > 0 else y.relu()

    fast = compiled(function)
    for x in (torch.rand(2, 5), -torch.rand(2, 5)):
        with wholly_ours(), recording() as runs:
            assert_same(fast(x), function(x))
        assert len(runs) == 2


def test_mutated_inputs_and_aliased_outputs_are_as_in_eager():
    def function(x, y):
        x[1:].mul_(2)
        z = x + y
        return z, z[0], y.t(), z.clone(), y.clone(), torch.zeros(3)

    fast, outcomes = compiled(function), []
    for run in (function, fast, fast):
        x, y = torch.arange(6.0).view(2, 3), torch.ones(2, 3)
        results = run(x, y)
        for index, result in enumerate(results):
            result.add_(10**index)
        outcomes.append((x, y, results))
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 2)


def test_assignments_broadcast_and_convert_as_in_eager():
    def function(x):
        y, whole = x * 2, torch.zeros(4, 5, dtype=torch.int32)
        y[:, 1::2] = x[0, :2]
        whole[1:3] = y[0] * 10
        return y.masked_fill_(x > 1, 3), whole

    x = torch.randn(4, 5)
    with wholly_ours():
        assert_same(compiled(function)(x), function(x))


def test_a_buffer_that_forward_updates_is_kept_up():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    module, x = Counter(), torch.randn(3)
    twin, fast = copy.deepcopy(module), compiled(module)
    with compiles() as spy:
        for _ in range(4):
            assert_same((fast(x), module.total), (twin(x), twin.total))
    assert spy.call_count == 1


def test_an_unknown_operator_runs_in_pytorch_alone_and_is_named_once():
    first, second = nn.Linear(5, 5), nn.Linear(5, 3)

    def function(x):
        return second(halve(halve(first(x))))

    fast = compiled(function)
    with pytest.warns(FallbackWarning, match="glassine_tests.halve") as caught, recording() as runs:
        for x in (torch.randn(2, 5), torch.randn(2, 5), torch.randn(4, 5)):
            assert_same(fast(x), function(x))
    assert sum(warning.category is FallbackWarning for warning in caught) == 1
    assert len(runs) == 6


def test_a_call_that_needs_gradients_runs_in_pytorch():
    module, x = nn.Linear(5, 3), torch.randn(2, 5)
    fast = compiled(module)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="needs gradients"):
        fast(x).sum().backward()
    assert_same(module.weight.grad, x.sum(0).expand(3, 5))
    with recording() as runs:
        assert_same(fast(x), module(x))
    assert len(runs) == 1


def test_another_device_runs_in_pytorch():
    with pytest.warns(FallbackWarning, match='device "meta"'):
        y = compiled(nn.Linear(5, 3, device="meta"))(torch.empty(2, 5, device="meta"))
    assert y.is_meta and y.shape == (2, 3)


def test_random_numbers_are_those_of_eager():
    def function(x):
        return functional.dropout(x.exp() + torch.rand_like(x), 0.5) * 2

    x, results = torch.randn(4, 9), []
    with pytest.warns(FallbackWarning):
        for run in (compiled(function), function):
            torch.manual_seed(1)
            results.append(run(x))
    assert_same(*results)


@pytest.mark.parametrize("index", [7, -1])
def test_a_bad_index_raises_what_eager_raises(index):
    module = nn.Embedding(7, 3)
    fast = compiled(module)
    with wholly_ours():
        with pytest.raises(IndexError):
            fast(torch.tensor([0, index]))
        assert_same(fast(torch.tensor([0, 6])), module.weight[[0, 6]])


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the threads of GNU OpenMP")
def test_the_threads_of_pytorch_make_way_come_back_and_do_not_hang_a_forked_child():
    script = """
import os, signal, time, torch
from glassine.pytorch.openmp import make_way

def count_becomes(wanted):
    while len(os.listdir("/proc/self/task")) != wanted:
        time.sleep(0.01)

torch.set_num_threads(3)
x = torch.ones(1_000_000)
busy = len(os.listdir("/proc/self/task"))
make_way(1)
count_becomes(busy - 2)
assert (x + x).sum() == 2_000_000 and torch.get_num_threads() == 3
count_becomes(busy)
if not os.fork():
    signal.alarm(300)
    make_way(1)
    os._exit(0)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


def test_many_threads_may_call_one_module():
    module, inputs = Block(), torch.randn(16, 2, 7, 24)
    fast = torch.no_grad()(compiled(module))
    fast(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        assert_same(list(threads.map(fast, inputs)), [module(x) for x in inputs])
