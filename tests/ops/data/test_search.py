"""What the kernels of bucketize and searchsorted add to their operator: numbers, sorters, refusals and fallbacks."""

import math

import pytest
import torch
from support import DEVICE, call, label

import torch_vkops
from ops.oracles import assert_same, check_function

ROW, ROWS, ORDER = torch.tensor([1.0, 2.0, 50.0]), torch.ones(2, 3), torch.arange(3)
REFUSALS = {
    "must have 1 dimension, but has 2": (torch.bucketize, (ROWS, ROWS), {}),
    "at least 1 dimension": (torch.searchsorted, (ROW[0], ROW), {}),
    r"shapes are \(2, 3\) and \(3,\)": (torch.searchsorted, (ROWS, ROW), {}),
    r"shapes are \(2, 3\) and \(\)": (torch.searchsorted, (ROWS, 1.0), {}),
    "cannot be torch.bool": (torch.bucketize, (ROW.bool(), ROW.bool()), {}),
    "complex64 has no order": (torch.bucketize, (1j, ROW), {}),
    "side must be": (torch.searchsorted, (ROW, ROW), {"side": "up"}),
    "right is True": (torch.searchsorted, (ROW, ROW), {"side": "left", "right": True}),
    "sorter .* is torch.int32": (torch.searchsorted, (ROW, ROW), {"sorter": ORDER.int()}),
    r"sorter .* shape \(2,\)": (torch.searchsorted, (ROW, ROW), {"sorter": ORDER[:2]}),
    "index -1 is out of range": (torch.searchsorted, (ROW, 99), {"sorter": ORDER - 1}),  # which no search probes
    "out must be torch.int64": (torch.bucketize, (ROW, ROW), {"out": ORDER.int()}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refuses_what_the_cpu_refuses(message):
    function, args, kwargs = REFUSALS[message]
    with pytest.raises(RuntimeError) as expected:
        function(*args, **kwargs)
    with pytest.raises(expected.type, match=message):
        call(function, DEVICE, *args, **kwargs).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int64], ids=label)
def test_a_number_is_cast_as_on_the_cpu(dtype):
    for number in (True, 2, -1, 258, 2**40, 2**63, 1.0001, 1 + 1e-9, 1e10, -1e100, math.inf, math.nan):
        check_function(torch.bucketize, torch.bucketize, number, ROW.to(dtype), judge=assert_same)


def test_float64_falls_back_once(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as profile:
        check_function(torch.bucketize, torch.bucketize, ROW.double() + 1e-12, ROW, judge=assert_same)
    assert profile.fallbacks == {"vkops::_searchsorted": 1}
