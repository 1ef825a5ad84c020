"""fp32 as three bf16 products, which only a device with bf16 cooperative matrices runs. Plans are checked on any."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, guarded, limits, planning_with, shaders

import torch_vkops
from torch_vkops import functional
from torch_vkops.execution import precision
from torch_vkops.ops.gemm import ranking, tiles
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.runtime.adapters import Limits

FRAGMENT = limits().bfloat16_fragment
BOUND = 5e-5  # of the sum of the terms' magnitudes, as docs/limits.md states


def assert_within_bound(function, *inputs):
    with precision.high(), guarded(), shaders() as ran:
        actual = function(*(tensor.to(DEVICE) for tensor in inputs)).cpu()
    assert any(name.endswith("coopmat_split") for name in ran) == bool(FRAGMENT)
    error = actual - function(*(tensor.double() for tensor in inputs))
    assert (error.abs() <= BOUND * function(*(tensor.abs() for tensor in inputs))).all()


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("tile", tiles.available(limits(), FRAGMENT)[0 if FRAGMENT else -1 :], ids=str)
def test_every_tile_is_within_the_bound(tile, splits):
    m, n, k = 2 * tile.m + 4, 2 * tile.n + 4, 2 * tile.k + 4
    with planning_with(ranking, "for_matmul", lambda *_: (tile, splits)):
        assert_within_bound(torch.mm, torch.randn(m, k), torch.randn(n, k).T)
        if splits == 1:
            assert_within_bound(torch.mm, torch.randn(k + 1, m + 1).T, torch.randn(k + 1, n))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("channels", "window"), [(3, 7), (32, 3), (20, 1)])
def test_convolutions_are_within_the_bound(channels, window, layout):
    image = torch.randn(2, channels, 10, 12).contiguous(memory_format=layout)
    assert_within_bound(
        lambda x, w: F.conv2d(x, w, padding=window // 2), image, torch.randn(9, channels, window, window)
    )


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_terms_of_one_sign_are_within_the_bound(scale):
    assert_within_bound(torch.mm, torch.rand(20, 2048) * scale, torch.rand(2048, 24))


def test_values_that_are_not_finite_stay_so_and_no_others_become_so():
    a, b = torch.randn(20, 40), torch.rand(40, 24) / 2 + 0.1
    a[0, 0], a[1, 1], a[2, 2], a[3, 3] = math.inf, -math.inf, math.nan, torch.finfo().max
    with precision.high():
        for left, right in ((a, b), (b.T, a.T)):
            actual = left.to(DEVICE) @ right.to(DEVICE)
            torch.testing.assert_close(actual.cpu(), left @ right, rtol=1e-4, atol=1e-3, equal_nan=True)


def test_only_the_high_precision_plans_the_split():
    gpu = Limits(1024, shared_bytes=49152, subgroup_size=32, float16=True, int64=True, bfloat16_fragment=(16, 16, 16))
    x = torch.empty(512, 512, device="meta")

    def shader(device):
        return matmul.plans(matmul._complete((x, x), {}), precision.applied_to(device))[0].launches[0].shader

    assert shader(gpu).startswith("gemm_plain")
    with precision.high():
        assert shader(gpu).startswith("gemm_coopmat_split")
        assert shader(dataclasses.replace(gpu, bfloat16_fragment=None)).startswith("gemm_plain")


@pytest.mark.parametrize("way", ["eager", "wrapper", "torch.compile", "dynamic", "torch_vkops.compile"])
@torch.no_grad()
def test_no_cached_plan_outlives_the_setting(way, monkeypatch):
    planned, applied_to = [], precision.applied_to
    monkeypatch.setattr(
        precision, "applied_to", lambda limits: planned.append(precision.current()) or applied_to(limits)
    )
    layer, x = torch.nn.Conv2d(8, 13, 3).eval(), torch.randn(2, 8, 9, 9)
    if way == "wrapper":
        model = lambda x: functional.conv2d(x, layer.weight)  # noqa: E731
    else:
        model, x = layer.to(DEVICE), x.to(DEVICE)
    if way == "torch_vkops.compile":
        model = torch_vkops.compile(model, x)
    elif way in ("torch.compile", "dynamic"):
        model = torch.compile(model, backend="vkops", dynamic=way == "dynamic")
    with planning_with(ranking, "_MAX_CANDIDATES", ranking._MAX_CANDIDATES):  # for empty caches
        exact = model(x).cpu()
        with precision.high(), shaders() as ran:
            model(x)
        assert "tf32" in planned and ("gemm_coopmat_split" in ran) == bool(FRAGMENT)
        with shaders() as ran:
            assert torch.equal(model(x).cpu(), exact)
        assert "gemm_plain" in ran
