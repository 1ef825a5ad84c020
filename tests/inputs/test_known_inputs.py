"""Inputs that have broken other GPU back ends, through PyTorch's own functions, eager and compiled."""

import math

import pytest
import torch
import torch.nn.functional as F
from comparison import assert_right, naming, on_cpu
from compilers import FRONT_ENDS, run_together
from draws import call
from support import DEVICE, FLOATS, moved, random
from table import Entry, itself, magnitudes

nan, inf = math.nan, math.inf
front_ends = pytest.mark.parametrize("front_end", ["eager", *FRONT_ENDS])


def activated(x, weight, activation):
    return activation(F.conv2d(x, weight))


def sliced(x, weight):
    return F.conv2d(x[:, 3:8], weight)


def strided(x, weight):
    return F.conv2d(x, weight[..., 2])


def convolutions():
    image = random(1, 6, 13, 11)
    yield call(sliced, random(2, 10, 7, 9).contiguous(memory_format=torch.channels_last), random(4, 5, 3, 3))
    yield call(strided, random(1, 6, 10, 11), random(5, 6, 3, 3, 4))
    for inputs, outputs, size in ((8, 8, 9), (3, 8, 10), (8, 12, 10), (8, 8, 3)):
        yield call(F.conv2d, random(1, inputs, size, size).half(), random(outputs, inputs, 3, 3).half())
    for stride, dilation in ((2, 1), (1, 2), (2, 3)):
        yield call(F.conv2d, image, random(6, 1, 3, 3), None, stride, 2, dilation, 6)
    for width in (1, 7):
        yield call(F.conv2d, image, random(6, 1, 1, width), random(6), groups=6)


def sums():
    yield call(torch.cumsum, random(3, 2, 2, 3, 2, 5), 0)
    for rows in (1, 3):
        yield call(torch.sum, random(rows, 37), 1)


def windows():
    for bad in (inf, nan):
        x = random(1, 12, 2, 3)
        x[0, 5] = bad
        yield call(F.local_response_norm, x, 5)
    yield call(F.local_response_norm, random(2, 7, 3, 3), 4, 0.5)
    yield call(F.local_response_norm, random(2, 3, 3, 3), 9, 0.5)


@front_ends
@pytest.mark.parametrize(("make", "terms"), [(convolutions, magnitudes), (sums, magnitudes), (windows, itself)])
def test_results_are_the_cpus(make, terms, front_end):
    calls = list(make())
    for each, result in zip(calls, run_together(front_end, calls), strict=True):
        with naming(each):
            assert_right(Entry("", None, FLOATS, terms), each, result, on_cpu(each))


def literal_values():
    """Each is a call, the part of its result that is known, its value, and a relative tolerance."""
    x, unit, whole = torch.tensor([nan, inf, 2e9, -1]).view(1, 1, 1, 4), torch.ones(1, 1, 1, 1), ...
    yield call(activated, x, unit, F.relu), (0, 0, 0), torch.tensor([nan, inf, 2e9, 0]), 0
    yield call(activated, x, unit, F.relu6), (0, 0, 0), torch.tensor([nan, 6, 6, 0]), 0
    x = torch.tensor([1e6, 50, 50, 50, 50, 50]).view(1, 6, 1, 1)
    yield call(F.local_response_norm, x, 3), (0, 3, 0, 0), torch.tensor(42.29), 2e-4
    x = torch.full((1, 8, 3, 3), 400.0).half()
    yield call(F.local_response_norm, x, 5), (0, slice(2, 6)), torch.full((4, 3, 3), 47.78).half(), 0
    yield call(torch.mean, torch.full((1, 3, 200, 200), 3.0).half()), whole, torch.tensor(3.0).half(), 0
    yield call(torch.cumsum, torch.ones(300, dtype=torch.bool), 0), -1, torch.tensor(300), 0
    yield call(torch.sum, torch.full((5,), 100, dtype=torch.int8)), whole, torch.tensor(500), 0
    yield call(torch.sum, torch.full((10**6,), 0.1)), whole, torch.tensor(1e5), 1e-6
    yield call(torch.cumsum, torch.ones(5_000_000), 0), whole, torch.arange(1.0, 5_000_001), 0
    yield call(torch.sum, torch.ones(3, 0, 5), 1), whole, torch.zeros(3, 5), 0
    yield call(torch.sum, torch.ones(3, 0, 5), 2), whole, torch.zeros(3, 0), 0
    yield call(torch.softmax, torch.full((2, 5), -300.0), 1), whole, torch.full((2, 5), 0.2), 1e-6


@front_ends
def test_literal_values(front_end):
    cases = list(literal_values())
    for (each, part, value, rtol), result in zip(cases, run_together(front_end, [c[0] for c in cases]), strict=True):
        with naming(each):
            torch.testing.assert_close(result.cpu()[part], value, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_more_workgroups_than_one_axis_of_the_grid_holds(front_end):
    x, weight = random(1, 1, 4200, 4200), torch.tensor([2.0, -0.5]).view(2, 1, 1, 1)
    (result,) = run_together(front_end, [call(F.conv2d, x, weight)])
    assert torch.equal(result.cpu(), x * weight.view(1, 2, 1, 1))


@front_ends
@pytest.mark.parametrize(
    ("function", "weight", "message"),
    [
        (F.conv2d, lambda w: w, f"(?=.*cpu)(?=.*{DEVICE.type})"),
        (F.conv2d, lambda w: moved(w.half()), "(?=.*float32)(?=.*float16)"),
        (lambda x, _: x.sum((1, 1)), moved, "twice|duplicate"),
    ],
    ids=["mixed_devices", "mixed_dtypes", "repeated_dims"],
)
def test_refusals_name_the_cause(function, weight, message, front_end):
    args = moved(random(1, 3, 5, 5)), weight(random(4, 3, 3, 3))
    with pytest.raises(RuntimeError, match=f"(?s){message}"), torch.no_grad():
        (function if front_end == "eager" else FRONT_ENDS[front_end](function, args))(*args)
