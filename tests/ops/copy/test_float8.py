"""Casts from and to the 8-bit floats give the CPU's bits, in one launch."""

import pytest
import torch
from support import FLOATS, first_and_exhaustive, guarded, label, moved, shaders

from torch_vkops.ops.copy.float8 import DTYPES

each_float8 = pytest.mark.parametrize("float8", DTYPES, ids=label)


def assert_casts_as_the_cpu(x, dtype):
    """The CPU's scalar and vector casts differ in the sign and payload of a NaN."""
    with guarded(), shaders() as launched:
        actual = moved(x).to(dtype)
    actual, expected = actual.cpu(), x.to(dtype)
    assert launched == ["copy_float8"] and actual.stride() == expected.stride()
    numbers = ~expected.float().isnan()
    assert torch.equal(~actual.float().isnan(), numbers)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
    assert torch.equal(actual.view(bits)[numbers], expected.view(bits)[numbers])


def every_value(dtype):
    return torch.arange(256**dtype.itemsize).to(torch.int8 if dtype.itemsize == 1 else torch.int16).view(dtype)


@each_float8
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_from_every_bit_pattern(float8, dtype):
    assert_casts_as_the_cpu(every_value(float8), dtype)


@each_float8
def test_to_float8_on_each_side_of_every_tie(float8):
    bits = torch.arange(1 << 16)[:, None] << 16 | torch.tensor([0, 1, 0x8000, 0xFFFF])
    assert_casts_as_the_cpu(bits.int().view(torch.float32), float8)


@pytest.mark.parametrize("float8", first_and_exhaustive(DTYPES), ids=label)
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=label)
def test_to_float8_from_every_16_bit_float(float8, dtype):
    assert_casts_as_the_cpu(every_value(dtype), float8)


def test_views_and_other_types():
    x = every_value(torch.float8_e4m3fn).view(16, 16)
    assert_casts_as_the_cpu(x[1:, 3::2].t(), torch.float16)
    assert_casts_as_the_cpu(x, torch.float8_e5m2)
    assert_casts_as_the_cpu(torch.arange(-500, 501, dtype=torch.int32)[1:], torch.float8_e4m3fn)
