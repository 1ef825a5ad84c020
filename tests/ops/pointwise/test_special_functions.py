"""The fitted formulas, over their whole range and against float64."""

import math

import torch
from support import DEVICE


def assert_relatively_close(function, x, rtol):
    torch.testing.assert_close(
        function(x.to(DEVICE)).cpu().double(), function(x.double()), rtol=rtol, atol=0, equal_nan=True
    )


def test_erfc_is_accurate_in_its_tail():
    special = torch.tensor([0.0, -0.0, 1e30, math.inf, -math.inf, math.nan])
    assert_relatively_close(torch.erfc, torch.cat([torch.linspace(-6, 9, 2000), special]), 1e-5)


def test_erfinv_is_accurate_near_0_and_1():
    small = torch.logspace(-7.2, 0, 1000)
    x = torch.cat([small, 1 - small, torch.tensor([1e-30, 1.5, math.inf, math.nan])])
    assert_relatively_close(torch.erfinv, torch.cat([x, -x]), 5e-6)
