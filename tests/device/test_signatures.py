"""A kernel's launches are cached by signature, which must tell apart every two calls that launch differently."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, planning_with

from torch_vkops.execution import calls, eager
from torch_vkops.ops.pointwise import formulas


def test_a_second_call_does_not_plan():
    def steps(x):
        x[:2] *= 2
        return x.mul_(x).add(1).sum(0)

    x = torch.ones(4, 3, device=DEVICE)
    steps(x)
    x.fill_(1)
    with mock.patch("torch_vkops.execution.planning.plans") as plans:
        result = steps(x)
    assert result.tolist() == [14] * 3
    assert not plans.called


def test_scalars_that_compare_equal_are_told_apart():
    x = torch.ones(2, dtype=torch.int32).to(DEVICE)
    assert [(x * one).dtype for one in (1, 1.0, 1)] == [torch.int32, torch.float32, torch.int32]
    assert [(x * zero).cpu().signbit().all().item() for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize(
    "function",
    [
        torch.mul,
        lambda x, number: number - x,
        lambda x, number: x.clone().add_(number),
        lambda x, number: torch.where(x > 1, x, number),
        lambda x, number: x.masked_fill(x > 1, number),
        lambda x, number: torch.add(x, number, out=torch.empty_like(x)),
        lambda x, number: x.clone().copy_(number),
        lambda x, number: number.to(x.device),
    ],
)
def test_a_number_in_a_cpu_tensor_is_planned_once_for_each_value(function):
    theirs, number = torch.arange(4.0), torch.tensor(0.0)
    ours = theirs.to(DEVICE)
    for value in (2.0, 0.0, -0.0, 3.0, 2.0):
        expected = function(theirs, number.fill_(value))
        function(ours, number)
        with mock.patch.object(calls, "capture_call") as plan, mock.patch.object(formulas, "dry_run") as dry_run:
            result = function(ours, number.clone())
        assert not plan.called and not dry_run.called
        assert result.cpu().numpy().tobytes() == expected.numpy().tobytes()


def test_a_cpu_number_keeps_its_dtype_and_is_no_target():
    x = torch.ones((), dtype=torch.int8).to(DEVICE)
    for dtype in (torch.int16, torch.int32, torch.bool):
        assert (x * torch.ones((), dtype=dtype)).dtype == torch.promote_types(x.dtype, dtype)
    for _ in range(2):
        assert torch.zeros((), dtype=torch.int8).copy_(x).item() == 1


def test_uploads_of_new_numbers_are_not_planned():
    torch.tensor(0.25).to(DEVICE)
    with mock.patch.object(calls, "capture_call") as plan:
        uploaded = torch.tensor(0.75).to(DEVICE)
    assert uploaded.item() == 0.75 and not plan.called


def test_long_signatures_count_for_more():
    rows = list(torch.ones(200, 4, device=DEVICE))
    with planning_with(eager, "_CAPACITY", 100):
        for count in range(180, 200):
            assert torch.stack(rows[:count]).shape == (count, 4)
            assert sum(len(key) > 180 for key in (*eager._calls, *eager._older)) < 12


def test_overlap_is_part_of_a_signature():
    for target, source in ((0, 8), (0, 0), (8, 0), (4, 8), (0, 8), (0, 0)):
        theirs = torch.arange(16.0)
        ours = theirs.to(DEVICE)
        for x in (ours, theirs):
            x[target : target + 4].add_(x[source : source + 4])
            x[target : target + 4].copy_(x[source + 4 : source + 8])
        assert ours.tolist() == theirs.tolist()


def test_lazy_views_are_not_taken_for_plain_ones(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    theirs = torch.randn(1, 2, 3, dtype=torch.cfloat)
    ours = theirs.to(DEVICE)
    for view in (lambda x: x, torch.conj, lambda x: x.imag, lambda x: x.conj().imag):
        for function in (torch.clone, lambda x: F.pad(x, (1, 1), mode="circular")):
            torch.testing.assert_close(function(view(ours)).cpu(), function(view(theirs)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_a_torchscript_trace_sees_a_cached_call():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4)).eval().to(DEVICE)
    first, second = torch.randn(2, 1, 2, 4, 4).to(DEVICE)
    model(first)
    assert torch.equal(torch.jit.trace(model, first, check_trace=False)(second).cpu(), model(second).cpu())
