"""The memory budget, simulated on the real device."""

from unittest import mock

import injection
import pytest
import torch
from support import DEVICE

MIB = 1 << 20


@pytest.fixture
def context():
    """Every heap has a budget of 100 MiB, and only tensors count against it."""
    with injection.own_memory(staged=False) as context:

        def crowded(nbytes):
            return set(range(16)) if context.allocator.reserved + nbytes > 100 * MIB else set()

        with mock.patch.object(context._physical, "crowded_heaps", side_effect=crowded):
            yield context


def empty(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize(("size", "reserved"), [(60, 100), (62, 62)])
def test_free_blocks_are_released_only_if_a_new_one_would_pass_the_budget(context, size, reserved):
    empty(40).fill_(1)
    assert empty(size).numel() == size * MIB
    assert context.allocator.reserved == reserved * MIB


def test_tensors_may_pass_the_budget(context):
    held = [empty(60), empty(60)]
    assert held[1][:4].fill_(3).tolist() == [3] * 4
    assert context.allocator.reserved >= 120 * MIB


def test_the_budget_is_not_queried_for_cached_memory(context):
    empty(40)
    context._physical.crowded_heaps.reset_mock()
    for size in (40, 8):
        empty(size)
    assert not context._physical.crowded_heaps.called


def test_a_loop_that_stays_over_the_budget_keeps_its_blocks(context):
    held = empty(120)
    with mock.patch.object(context.allocator, "_create", wraps=context.allocator._create) as create:
        for _ in range(10):
            empty(30)
            torch.empty(200_000, dtype=torch.uint8, device=DEVICE)
    assert create.call_count == 2
    del held
