"""Operators under torch's global modes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, label, random
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import torch_vkops
import torch_vkops.functional as V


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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_flop_counter_mode_counts_matmuls_convolutions_and_attention(mode):
    x, w = torch.ones(1, 2, 8, 8, device=DEVICE), torch.ones(2, 2, 1, 1, device=DEVICE)
    for function, flops in (
        (lambda: F.linear(x, x[0, 0]), 2 * 16 * 8 * 8),
        (lambda: F.conv2d(x, w), 2 * 64 * 2 * 2),
        (lambda: F.scaled_dot_product_attention(x, x, x), 2 * 2 * 2 * 8 * 8 * 8),
    ):
        with mode(), FlopCounterMode(display=False) as counter:
            function()
        assert counter.get_total_flops() == flops


def through_dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


DERIVATIVES = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),)),
    "grad": lambda f, x: torch.func.grad(lambda x: (f(x) + x).sum())(x),
    "dual": through_dual,
}


@pytest.mark.parametrize("device", [DEVICE, "cpu"], ids=label)
@pytest.mark.parametrize("how", DERIVATIVES)
def test_a_derivative_that_is_asked_for_is_never_silently_zero(how, device):
    x = torch.ones(4, device=device)
    for function in (
        lambda x: V.cumsum(x, 0),
        lambda x: torch.ops.vkops.cumsum(x, 0),
        torch_vkops.compile(lambda x: x * 2, (x,)),
    ):
        with pytest.raises(NotImplementedError, match="no derivative"):
            DERIVATIVES[how](function, x)


@pytest.mark.parametrize("device", [DEVICE, "cpu"], ids=label)
@pytest.mark.parametrize("how", DERIVATIVES)
@pytest.mark.parametrize("inside", [False, True])
def test_torch_compile_gives_a_derivative_or_raises(how, inside, device, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    torch.compiler.reset()
    derive, x = DERIVATIVES[how], torch.arange(4.0)

    def square(x):
        return x * x

    try:
        if inside:
            actual = torch.compile(lambda x: derive(square, x), backend="vkops")(x.to(device))
        else:
            actual = derive(torch.compile(square, backend="vkops"), x.to(device))
    except RuntimeError as error:
        assert "no derivative" in str(error) or "functorch" in str(error)
    else:
        torch.testing.assert_close(actual, derive(square, x), check_device=False)
