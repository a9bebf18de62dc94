"""Parameters and buffers are constants, and a change to one never gives a stale answer."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch_support import assert_same, compiled, compiles

from glassine.pytorch import recording, weights

X = torch.linspace(-1, 1, 15).view(3, 5)


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 2)).eval()


def step_an_optimizer(module):
    with torch.enable_grad():
        module(X).sum().backward()
    torch.optim.SGD(module.parameters(), 0.5).step()


CHANGES = {
    "load_state_dict": lambda module: module.load_state_dict(network().state_dict()),
    "assigned state": lambda module: module.load_state_dict(network().state_dict(), assign=True),
    "in place": lambda module: module[0].weight.mul_(2),
    "one element through data": lambda module: module[3].weight.data[1, 2].add_(1),
    "new data": lambda module: setattr(module[0].weight, "data", torch.randn(7, 5)),
    "new parameter": lambda module: setattr(module[3], "bias", nn.Parameter(torch.randn(2))),
    "buffer": lambda module: module[1].running_mean.add_(1),
    "NumPy": lambda module: module[0].bias.detach().numpy().__iadd__(1),
    "optimizer": step_an_optimizer,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_every_time(change, monkeypatch, tmp_path):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path))
    module = network()
    fast = compiled(module)
    for _ in range(3):
        before = fast(X)
        CHANGES[change](module)
        assert not torch.allclose(before, module(X))
        assert_same(fast(X), module(X))


@pytest.mark.parametrize("is_early", [True, False])
def test_a_write_through_an_array_that_was_kept_is_noticed(is_early):
    module = network()
    fast = compiled(module)
    if not is_early:
        fast(X)
    array = module[0].weight.detach().numpy()
    for _ in range(3):
        fast(X)
        array += 1
        assert_same(fast(X), module(X))


def test_other_strides_over_the_same_memory_are_noticed():
    module = nn.Linear(5, 5)
    fast = compiled(module)
    fast(X)
    module.weight.data = module.weight.data.t()
    assert_same(fast(X), module(X))


@pytest.mark.parametrize("kind", ["plain", "inference", "mapped", "shared"])
def test_weights_in_any_memory_are_watched(kind, tmp_path):
    with torch.inference_mode(kind == "inference"), torch.no_grad():
        module = network()
        if kind == "mapped":
            torch.save(module.state_dict(), tmp_path / "state.pt")
            module.load_state_dict(torch.load(tmp_path / "state.pt", mmap=True), assign=True)
        fast = compiled(module.share_memory() if kind == "shared" else module)
        with recording() as runs:
            assert_same(fast(X), module(X))
        assert (len(runs[0].feed) == 1) == (kind != "shared")
        module[0].weight.mul_(2)
        assert_same(fast(X), module(X))


def test_unchanged_weights_are_packed_once_and_never_read_again():
    module = network()
    fast = compiled(module)
    fast(X)
    with compiles() as spy, mock.patch.object(weights, "storage_bytes", side_effect=AssertionError):
        for _ in range(3):
            assert_same(fast(X), module(X))
    assert spy.call_count == 0


def test_a_weight_that_changes_at_every_call_stops_causing_compiles():
    module = network()
    fast = compiled(module)
    with compiles() as spy:
        for _ in range(8):
            module[3].bias.add_(1)
            assert_same(fast(X), module(X))
    assert spy.call_count == 3


def test_a_buffer_that_each_call_replaces_stops_causing_compiles():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = nn.Linear(5, 5), nn.Buffer(torch.zeros(3, 5))

        def forward(self, x):
            self.state = self.cell(self.state + x).tanh()
            return self.state

    module = Recurrent()
    twin, fast = copy.deepcopy(module), compiled(module)
    with compiles() as spy:
        assert_same([fast(X) for _ in range(8)], [twin(X) for _ in range(8)])
    assert spy.call_count <= 3


def test_modules_that_are_built_alike_keep_their_own_weights():
    modules = [network(), network()]
    with compiles() as spy:
        for module in modules * 3:
            assert_same(compiled(module)(X), module(X))
    assert spy.call_count == 2


def test_a_compiled_model_goes_when_its_module_does():
    module = network()
    with recording() as runs:
        compiled(module)(X)
    model = weakref.ref(runs.pop().model)
    del module
    gc.collect()
    gc.collect()
    assert model() is None
