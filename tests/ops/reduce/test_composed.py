"""Losses and statistics that are a few of the other operators."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_as_on_cpu, call, random

aten = torch.ops.aten


def test_nansum_keeps_infinities():
    assert_as_on_cpu(torch.nansum, torch.tensor([[1, math.nan], [math.inf, math.nan], [math.inf, -math.inf]]), 1)


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_nll_loss_leaves_out_ignored_rows_whatever_they_hold(weighted, reduction):
    input, target, weight = random(4, 5), torch.tensor([4, -100, 0, 2]), torch.rand(5) if weighted else None
    input[1] = math.nan
    assert_as_on_cpu(aten.nll_loss_forward, input, target, weight, reduction, -100)
    assert_as_on_cpu(aten.nll_loss_forward, input[0], target[0], weight, reduction, -100)
    assert_as_on_cpu(aten.nll_loss_forward, input, torch.full((4,), -100), weight, reduction, -100)


def test_a_mean_loss_in_fp16_survives_a_sum_that_does_not_fit():
    input, target = torch.full((100, 2), -1000.0, dtype=torch.float16), torch.zeros(100, dtype=torch.int64)
    assert call(F.nll_loss, DEVICE, input, target).item() == 1000


@pytest.mark.parametrize("bad", [-1, 5])
def test_nll_loss_reports_a_bad_class(bad):
    with pytest.raises(IndexError):
        call(F.nll_loss, DEVICE, random(4, 5), torch.tensor([4, bad, 0, 2])).cpu()


def test_cross_entropy_has_the_cpus_gradient(monkeypatch):
    def gradient(logits, target):
        logits = logits.clone().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(logits, target), logits)

    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    assert_as_on_cpu(gradient, random(4, 5), torch.tensor([4, -100, 0, 2]))


@pytest.mark.parametrize("p", [0, 1, 2, math.inf])
def test_cdist_broadcasts_batches(p):
    assert_as_on_cpu(torch.cdist, random(2, 1, 3, 4), random(3, 5, 4), p)


@pytest.mark.parametrize(("q", "dim", "keepdim"), [(0.995, 1, False), (0, -2, True), (1, None, True)])
def test_quantile_is_nan_only_where_there_is_one(q, dim, keepdim):
    input = random(3, 37)
    input[1, 5] = math.nan
    assert_as_on_cpu(torch.quantile, input, q, dim, keepdim)


def test_logcumsumexp_spans_more_than_exp_can():
    input = torch.tensor([-math.inf, -math.inf, -500, -499, 0, 700, 699, math.inf, math.inf, math.nan, 0])
    assert_as_on_cpu(torch.logcumsumexp, input, 0)
