"""Convolutions and matmuls that write, and read, a slice of the channels or columns of a wider tensor."""

import contextlib

import pytest
import torch
from support import DEVICE, first_and_exhaustive, label, limits, moved, planning_with, random, shaders

from ops.epilogues import fused
from torch_vkops.ops.conv import conv2d
from torch_vkops.ops.gemm import gemm, ranking, tiles
from torch_vkops.ops.gemm.matmul import matmul

every_dtype = pytest.mark.parametrize("dtype", first_and_exhaustive([torch.float32, torch.float16]), ids=label)


def image(channels, dtype, *sides):
    return random(2, channels, *sides, dtype=dtype).contiguous(memory_format=torch.channels_last)


@contextlib.contextmanager
def split_in(splits, dtype):
    choice = tiles.available(limits(), gemm.fragment(limits(), dtype))[-1], splits
    with planning_with(ranking, "ranked", lambda *_: [choice]), planning_with(ranking, "for_matmul", lambda *_: choice):
        yield


def launches_of_writing(operator, whole, part, arguments):
    """Checks that `operator` writes `part(whole)` and nothing else. Returns the shaders of its second call."""
    actual, given = whole.to(DEVICE), arguments(moved)
    operator.into(part(actual), *given)
    with shaders() as ran:
        operator.into(part(actual), *given)
    part(whole).copy_(operator(*arguments(lambda tensor: tensor)))
    tolerance = 1e-4 if whole.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual.cpu(), whole, atol=tolerance, rtol=tolerance)
    return list(ran)


@every_dtype
@pytest.mark.parametrize(("size", "groups", "splits"), [(1, 1, 1), (3, 2, 1), (3, 1, 2), (3, 64, 1)])
def test_a_convolution_reads_and_writes_slices_in_place(size, groups, splits, dtype):
    x, skip, whole = (image(channels, dtype, 5, 3) for channels in (80, 72, 88))
    weight, bias = random(64, 64 // groups, size, size, dtype=dtype) / 8, random(64, dtype=dtype)

    def arguments(move):
        epilogue = fused(dtype, move(skip)[:, 8:], "relu").values()
        return move(x)[:, 8:72], move(weight), move(bias), [1, 1], [size // 2] * 2, [1, 1], groups, *epilogue

    with split_in(splits, dtype):
        ran = launches_of_writing(conv2d.fused, whole, lambda tensor: tensor[:, 16:80], arguments)
    assert len(ran) == splits


@pytest.mark.parametrize("part", [lambda t: t[:, 1:7, :3], lambda t: t[:, :6, 1:]], ids=["rows", "later rows"])
def test_a_convolution_writes_any_other_layout(part):
    x, weight = image(4, torch.float32, 3, 3), random(6, 4, 1, 1)
    arguments = lambda move: (move(x), move(weight))  # noqa: E731
    assert launches_of_writing(conv2d.conv2d, image(9, torch.float32, 4, 3), part, arguments)[-1] == "copy"


@every_dtype
@pytest.mark.parametrize(
    ("m", "n", "k", "splits", "launches"), [(5, 8, 600, 1, 1), (5, 7, 600, 2, 2), (1, 8, 16, 1, 1), (5, 1, 16, 1, 2)]
)
def test_a_matmul_writes_a_slice(m, n, k, splits, launches, dtype):
    a, b, residual = random(2, m, k, dtype=dtype) / 8, random(2, k, n, dtype=dtype), random(2, m, n, dtype=dtype)
    arguments = lambda move: (move(a), move(b), None, *fused(dtype, move(residual)).values())  # noqa: E731
    with split_in(splits, dtype):
        ran = launches_of_writing(matmul, random(2, m, 20, dtype=dtype), lambda t: t[..., 4 : 4 + n], arguments)
    assert len(ran) == launches
