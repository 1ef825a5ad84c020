"""Values that are hard for local response norm."""

import math

import pytest
import torch
from support import DEVICE, assert_within_bound, cpu_and_device, label, random

from ops.oracles import check

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=label)
nan, inf = math.nan, math.inf


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=0, equal_nan=True)


@cpu_and_device
@layouts
def test_lrn_does_not_cancel(layout, device):
    x = torch.tensor([1e6, 50, 50, 50, 50, 50]).view(1, 6, 1, 1).expand(1, 6, 1, 2).contiguous(memory_format=layout)
    assert check("local_response_norm", x, 3, device=device)[0, 3, 0, 0] == pytest.approx(42.29, abs=0.005)


@cpu_and_device
@layouts
@pytest.mark.parametrize("bad", [inf, nan])
def test_lrn_keeps_a_bad_value_in_its_window(bad, layout, device):
    x = random(2, 24, 5, 7).contiguous(memory_format=layout)
    clean = check("local_response_norm", x, 5, device=device)
    x[1, 9, 2, 3] = bad
    changed = check("local_response_norm", x, 5, device=device) != clean
    assert changed.nonzero().tolist() == [[1, channel, 2, 3] for channel in range(7, 12)]


@cpu_and_device
@layouts
def test_lrn_does_not_overflow_in_fp16(layout, device):
    x = torch.full((1, 8, 3, 3), 400.0, dtype=torch.float16).contiguous(memory_format=layout)
    assert_equal(check("local_response_norm", x, 5, device=device)[:, 2:6], torch.full((1, 4, 3, 3), 47.78))


@cpu_and_device
@pytest.mark.parametrize("size", [2**31, 2**40 + 1])
def test_lrn_with_a_huge_size_covers_all_channels(size, device):
    x = random(2, 3, 4)
    result = torch.ops.vkops.local_response_norm(x.to(device), size, float(size))
    exact = x.double() / (1 + x.double().square().sum(1, keepdim=True)) ** 0.75
    assert_within_bound(result, exact, exact.abs())


@pytest.mark.parametrize("value", [0.1, 1.7])
def test_equal_terms_of_a_wide_lrn_window_do_not_drift(value):
    x = torch.full((1, 6000, 1), value)
    exact = x.double() / (x.double() ** 2 * 6000)
    assert_within_bound(torch.ops.vkops.local_response_norm(x.to(DEVICE), 12000, 12000.0, 1.0, 0.0), exact, exact)


@cpu_and_device
def test_lrn_of_zeros_with_k_0_is_nan(device):
    assert check("local_response_norm", torch.zeros(2, 8, 3, 5), 3, k=0.0, device=device).isnan().all()
