"""Operators that reduce the values which share an index."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_as_on_cpu, call, label, random


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_scatter_reduce_keeps_nan_and_infinities_in_their_groups(reduce, include_self):
    input, src, index = random(9, 3), random(3, 45).t(), torch.randint(0, 8, (40, 1)).expand(40, 3)
    src[3, 0], src[4, 1], src[5, 2], input[index[0, 0], 1] = math.nan, math.inf, -math.inf, math.nan
    assert_as_on_cpu(torch.scatter_reduce, input, 0, index, src, reduce, include_self=include_self)


def test_the_least_integer_is_a_minimum():
    src = torch.tensor([5, -(2**63), 2**63 - 1, 0])
    assert_as_on_cpu(torch.scatter_reduce, src[:3], 0, torch.tensor([0, 0, 2, 0]), src, "amin")


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_an_integer_mean_rounds_down():
    input, index, source = torch.tensor([[1, -4], [7, 7]]), torch.tensor([0, 0]), torch.tensor([[2, -1], [2, 0]])
    assert_as_on_cpu(torch.index_reduce, input, 0, index, source, "mean")


@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.parametrize("bad", [-1, 4])
def test_scatter_reduce_reports_a_bad_index(reduce, bad):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        call(torch.scatter_reduce, DEVICE, random(4), 0, torch.tensor([0, bad]), random(2), reduce).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
@pytest.mark.parametrize(
    "options",
    [{"mode": "sum"}, {"padding_idx": -2}, {"include_last_offset": True}],
    ids=lambda options: next(iter(options)),
)
def test_embedding_bag_with_empty_bags(options, dtype):
    indices, offsets = torch.tensor([3, 0, 3, 4, 1, 3]), torch.tensor([0, 0, 2, 3, 6])
    weight = torch.arange(0, 120, 6).view(5, 4).to(dtype)
    assert_as_on_cpu(F.embedding_bag, indices, weight, offsets, **options)


def test_an_embedding_bag_module_stays_on_the_device():
    module, indices = torch.nn.EmbeddingBag(5, 4), torch.tensor([[3, 0, 3], [4, 1, 3]])
    with torch.no_grad():
        expected = module(indices)
        torch.testing.assert_close(module.to(DEVICE)(indices.to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize("batch", [(), (0,), (2,)], ids=str)
@pytest.mark.parametrize(("dilation", "padding", "stride"), [(1, 0, 1), ((2, 1), (1, 2), (2, 3))], ids=str)
def test_fold(batch, dilation, padding, stride):
    columns = F.unfold(random(*batch, 3, 7, 8), (3, 2), dilation, padding, stride)
    assert_as_on_cpu(F.fold, random(*columns.shape), (7, 8), (3, 2), dilation, padding, stride)
