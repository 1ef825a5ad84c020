"""Casts on the device give the CPU's bits."""

import math

import pytest
import torch
from device_checks import CASTABLE, DEVICE, FLOATS, assert_same_bits, noise, only_shader

import torch_vkops


def hard_values(dtype):
    """Every 16-bit pattern; for wider types, random bits and values on each side of a rounding tie."""
    if dtype.itemsize == 2:
        return torch.arange(1 << 16).to(torch.int16).view(dtype)
    if dtype == torch.float32:
        tails = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000])
        return (torch.arange(1 << 16)[:, None] << 16 | tails).flatten().to(torch.int32).view(dtype)
    if dtype == torch.bool:
        return noise((64,), dtype)
    ties = [
        sign * ((1 << top) + (odd << max(top - digits, 0)) + nudge)
        for sign in (1, -1)
        for top in range(63)
        for digits in (8, 11, 24)
        for odd in (0, 1, 3)
        for nudge in (-1, 0, 1)
    ]
    return torch.tensor(ties + noise((1024,), torch.int64).tolist() + [-(2**63), 2**63 - 1]).to(dtype)


def defined_for(x, dtype):
    """C leaves the conversion of a float outside an integer type's range undefined."""
    if not x.is_floating_point() or dtype.is_floating_point or dtype == torch.bool:
        return x
    whole, limits = x.double().trunc(), torch.iinfo(dtype)
    return x[(whole >= float(limits.min)) & (whole < float(limits.max + 1))]


def one_nan(x):
    """The CPU's own scalar and vector casts differ in a NaN's payload."""
    return x.masked_fill(x.isnan(), math.nan) if x.is_floating_point() else x


@pytest.mark.parametrize("source", CASTABLE, ids=str)
@pytest.mark.parametrize("target", CASTABLE, ids=str)
def test_cast(source, target):
    x = defined_for(hard_values(source), target)
    x = x[: len(x) // 16 * 16]
    y = x.to(DEVICE)
    with only_shader("copy"):
        result = y.to(target, copy=True)
    assert_same_bits(one_nan(result.cpu()), one_nan(x.to(target)))


@pytest.mark.parametrize("target", [torch.bool, torch.int8, torch.int64, *FLOATS[1:]], ids=str)
def test_cast_between_unaligned_strided_views(target):
    x, expected = torch.randn(9, 13) * 20, noise((14, 11), target)
    y, result = x.to(DEVICE), expected.to(DEVICE)
    with only_shader("copy"):
        result[1:13, 1:10].copy_(y[:, 1:].t())
    expected[1:13, 1:10].copy_(x[:, 1:].t())
    assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_a_cast_to_a_stored_type_is_a_reported_fallback(dtype, monkeypatch):
    x = torch.randn(4, 6)
    y = x.to(DEVICE)[:, ::2]
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as profile:
        result = y.to(dtype)
    assert profile.fallbacks == {"aten::copy_": 1}
    assert_same_bits(result, x[:, ::2].to(dtype))


def test_a_cast_during_a_transfer_is_no_fallback():
    x = torch.randn(7, dtype=torch.float64)
    assert_same_bits(x.to(DEVICE, torch.float32).to("cpu", torch.float64), x.float().double())
