"""Strided copies and fills, which shaders do bit for bit."""

import itertools
import math

import pytest
import torch
from device_checks import CASTABLE, DEVICE, ONE_OF_EACH_SIZE, STORED_ONLY, assert_same_bits, noise, only_shader

# Each takes flat target and source tensors, and gives the two views that a copy goes between.
VIEWS = {
    "whole": lambda t, s: (t, s),
    "odd offsets": lambda t, s: (t[3:1004], s[5:1006]),
    "one element": lambda t, s: (t[7], s[11]),
    "steps": lambda t, s: (t[1:600:2], s[2:902:3]),
    "transposed source": lambda t, s: (t[:2048].view(32, 64), s[:2048].view(64, 32).t()),
    "transposed odd target": lambda t, s: (t[1:1962].view(37, 53).t(), s[:1961].view(53, 37)),
    "rows with gaps": lambda t, s: (t.view(64, 64)[1:9, 16:48], s.view(32, 128)[3:11, 1:33]),
    "expanded rows": lambda t, s: (t[:160].view(5, 32), s[:32].expand(5, 32)),
    "broadcast columns": lambda t, s: (t[:160].view(5, 32), s[:5, None]),
    "windows": lambda t, s: (t[:80].view(10, 8), s[:26].unfold(0, 8, 2)),
    "rank 8": lambda t, s: (
        t[:864].view(3, 2, 2, 3, 2, 2, 3, 2),
        s[:864].view(2, 3, 2, 2, 3, 2, 2, 3).permute(*reversed(range(8))),
    ),
}


def check_copy(views, dtype, count=4096):
    """Compares all of the target's storage, so that a write outside the view shows."""
    target, source = noise((2, count), dtype)
    on_device = target.to(DEVICE), source.to(DEVICE)
    with only_shader("copy"):
        torch.Tensor.copy_(*views(*on_device))
    torch.Tensor.copy_(*views(target, source))
    assert_same_bits(on_device[0], target)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE, ids=str)
@pytest.mark.parametrize("name", VIEWS)
def test_strided_copy(name, dtype):
    check_copy(VIEWS[name], dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_every_permutation(dtype):
    x = noise((3, 4, 5, 16), dtype)
    y = x.to(DEVICE)
    for order in itertools.permutations(range(4)):
        with only_shader("copy"):
            result = y.permute(order).clone(memory_format=torch.contiguous_format)
        assert result.is_contiguous()
        assert_same_bits(result, x.permute(order))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16], ids=str)
def test_a_long_run_with_a_tail(dtype):
    check_copy(lambda t, s: (t[:-9], s[:-9]), dtype, count=1 << 17)


def test_more_workgroups_than_one_grid_axis_holds():
    check_copy(lambda t, s: (t[1:], s[:-1]), torch.uint8, count=17_000_000)


@pytest.mark.parametrize(
    "views",
    [lambda x: (x[1:], x[:-1]), lambda x: (x[:-1], x[1:]), lambda x: (x, x.t()), lambda x: (x, x[5])],
    ids=["down", "up", "transposed", "broadcast"],
)
def test_an_overlapping_copy_reads_the_old_values(views):
    x = noise((100, 100), torch.int32)
    y = x.to(DEVICE)
    with only_shader("copy"):
        torch.Tensor.copy_(*views(y))
    target, source = views(x)
    target.copy_(source.clone())
    assert_same_bits(y, x)


def test_copies_that_pytorch_refuses():
    x = torch.zeros(3, 4, device=DEVICE)
    with pytest.raises(RuntimeError, match="memory location"):
        x[0].expand(3, 4).copy_(x)
    with pytest.raises(RuntimeError, match="size"):
        x.copy_(x.t())


@pytest.mark.parametrize("dtype", CASTABLE + STORED_ONLY, ids=str)
def test_fill(dtype):
    x = noise((8, 48), dtype)
    y = x.to(DEVICE)
    with only_shader("fill"):
        for tensor in (x, y):
            tensor[1:3].fill_(3.7)
            tensor[3:7, 1::3].fill_(True)
            tensor[7, 5:10].zero_()
    assert_same_bits(y, x)


@pytest.mark.parametrize("value", [-0.0, math.inf, 1e-7, 65504])
def test_fill_converts_as_the_cpu_does(value):
    expected = torch.full((5,), value, dtype=torch.float16)
    assert_same_bits(torch.full((5,), value, dtype=torch.float16, device=DEVICE), expected)


def test_fill_of_a_high_rank_and_of_an_expanded_view():
    x = torch.zeros((3,) * 8, dtype=torch.int16)
    y = x.to(DEVICE)
    for tensor in (x, y):
        tensor[(slice(None, None, 2),) * 8].fill_(-2)
        tensor.view(-1)[1].expand(4).fill_(9)
    assert_same_bits(y, x)


def test_fill_with_a_tensor_and_by_assignment():
    x = torch.zeros(4, dtype=torch.int64, device=DEVICE)
    x[0].fill_(torch.tensor(2**62 + 1))
    x[1:3].fill_(torch.tensor(2.5, device=DEVICE))
    x[3] = -4
    assert x.tolist() == [2**62 + 1, 2, 2, -4]


def test_fills_that_pytorch_refuses():
    x = torch.zeros(3, dtype=torch.int8, device=DEVICE)
    with pytest.raises(RuntimeError, match="overflow"):
        x.fill_(300)
    with pytest.raises(RuntimeError, match="dimension"):
        x.fill_(torch.ones(3))
