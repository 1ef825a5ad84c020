"""Values that are hard for sums and variances."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, cpu_and_device, random

from ops.oracles import check

nan, inf = math.nan, math.inf


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=0, equal_nan=True)


@cpu_and_device
def test_fp16_sums_do_not_overflow_on_the_way(device):
    x = torch.full((1, 3, 200, 200), 3.0, dtype=torch.float16)
    assert_equal(check("sum", x, [2, 3], dtype=torch.float32, device=device) / 200**2, [[3, 3, 3]])
    assert_equal(check("sum", torch.cat([x, -x]), device=device), 0)
    assert_equal(check("sum", x, device=device), inf)
    peak = torch.tensor([6e4, 6e4, -6e4], dtype=torch.float16)
    assert_equal(check("cumsum", peak, 0, device=device), [6e4, inf, 6e4])


@cpu_and_device
def test_narrow_integers_add_up_in_int64(device):
    assert_equal(check("cumsum", torch.ones(300, dtype=torch.bool), 0, device=device), torch.arange(1, 301))
    assert_equal(check("sum", torch.full((5,), 100, dtype=torch.int8), device=device), 500)


@cpu_and_device
def test_a_million_tenths_do_not_drift(device):
    assert check("sum", torch.full((1_000_000,), 0.1), device=device).item() == pytest.approx(1e5, rel=1e-6)


rows_of = pytest.mark.parametrize("length", [37, 40001])


@rows_of
def test_a_spread_may_have_squares_that_overflow(length):
    x = random(6, length) * torch.tensor([1, 1e18, 1e19, 1e25, 1e37, 1])[:, None]
    x[5, :2] = torch.tensor([3e38, -3e38])
    for function in (torch.var, torch.std):
        torch.testing.assert_close(function(x.to(DEVICE), 1).cpu(), function(x.double(), 1).float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(F.layer_norm(x[3:4].to(DEVICE), [length]).cpu(), F.layer_norm(x[3:4] / 1e20, [length]))


@rows_of
def test_equal_numbers_have_no_spread_however_large(length):
    x = torch.tensor([0.1, -1e9, 1.2345e15, 1e22, -1e30, 3e38])[:, None].repeat(1, length)
    deviation, mean = torch.std_mean(x.to(DEVICE), 1)
    assert_equal(deviation.cpu(), torch.zeros(6))
    assert_equal(mean.cpu(), x[:, 0])
    assert_equal(F.layer_norm(x.to(DEVICE), [length]).cpu(), torch.zeros_like(x))


@rows_of
def test_the_mean_beside_a_variance_keeps_an_infinity(length):
    x = random(6, length)
    x[0, 0], x[1, 20], x[2, -1], x[3, ::9], x[4, 0], x[4, -1], x[5, 3] = inf, -inf, inf, inf, inf, -inf, nan
    variance, mean = torch.var_mean(x.to(DEVICE), 1)
    assert_equal(variance.cpu(), [nan] * 6)
    assert_equal(mean.cpu(), [inf, -inf, inf, inf, nan, nan])


@cpu_and_device
def test_the_input_is_cast_before_it_is_added(device):
    assert_equal(check("sum", torch.full((64,), 0.9), dtype=torch.int32, device=device), 0)
    assert_equal(check("sum", torch.tensor([1.0, -1.0]), dtype=torch.bool, device=device), True)
    assert_equal(check("sum", torch.tensor([2049.0, -2048.0]), dtype=torch.float16, device=device), 0)
