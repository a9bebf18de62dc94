"""What the tests of the PyTorch back end share."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from glassine import api
from glassine.pytorch import FallbackWarning


def compiled(module, **keywords):
    return torch.compile(module, backend="glassine", **keywords)


@contextlib.contextmanager
def wholly_ours():
    """Fail if anything in the block is left to PyTorch."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


@contextlib.contextmanager
def compiles():
    """Give a mock whose `call_count` is the number of models that the block has compiled."""
    with mock.patch.object(api, "compile", autospec=True, side_effect=api.compile) as spy:
        yield spy


def assert_same(found, expected, tolerance=1e-4):
    """Compare the tensors of two results: floats by their relative L2 error, and all else exactly."""
    found, expected = ([x for x in pytree.tree_leaves(xs) if isinstance(x, torch.Tensor)] for xs in (found, expected))
    assert expected
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for ours, theirs in zip(found, expected):
        if theirs.is_floating_point():
            finite = theirs.isfinite()
            torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True)
            ours, theirs = ours[finite].double(), theirs[finite].double()
            assert (ours - theirs).norm() <= tolerance * theirs.norm()
        else:
            assert torch.equal(ours, theirs)
