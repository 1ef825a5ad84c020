"""Operators under torch's global modes."""

import copy

import pytest
import torch
from support import DEVICE, call, label, random
from torch import nn

import torch_vkops


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index, values: x.index_put((index,), values),
        lambda x, index, values: x.scatter(0, index, values),
        lambda x, index, values: x.clone().scatter_(0, index, values),
        lambda x, index, values: x.index_copy(0, index, values),
    ],
    ids=["index_put", "scatter", "scatter_", "index_copy"],
)
def test_repeated_indices_are_left_to_the_cpu_if_results_must_be_deterministic(write, deterministic, monkeypatch):
    args = torch.zeros(3), torch.arange(5000) % 2, torch.arange(5000.0)
    call(write, DEVICE, *args)
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    deterministic()
    with torch_vkops.profile() as profile:
        assert call(write, DEVICE, *args).tolist() == [4998, 4999, 0]
    assert profile.fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=label)
@pytest.mark.parametrize(
    "norm",
    [nn.LocalResponseNorm(3, 1.0), nn.InstanceNorm2d(4, affine=True), nn.BatchNorm2d(4, track_running_stats=False)],
    ids=lambda norm: type(norm).__name__,
)
def test_norms_need_no_fallback_with_gradients_on(norm, dtype):
    x = random(2, 4, 5, 3, dtype=dtype)
    actual = copy.deepcopy(norm).eval().to(DEVICE, dtype)(x.to(DEVICE).requires_grad_())
    assert actual.requires_grad
    torch.testing.assert_close(actual.cpu(), norm(x.float()).to(dtype), atol=1e-5, rtol=8 * torch.finfo(dtype).eps)
