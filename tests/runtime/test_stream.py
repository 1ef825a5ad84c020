"""Barriers, batches, and the results of Vulkan calls."""

import gc
from unittest import mock

import pytest
import torch
from support import however_long

import torch_vkops
from torch_vkops import runtime
from torch_vkops.errors import AllocationError
from torch_vkops.runtime import api, blocks, commands

DEVICE = torch_vkops.device()


@pytest.fixture
def context():
    gc.collect()
    torch.vulkan.synchronize()
    return runtime.context()


@pytest.mark.parametrize(
    ("second", "barriers"),
    [("cd", 0), ("cb", 0), ("ca", 1), ("bc", 1), ("ac", 1)],
    ids=["unrelated", "read after read", "read after write", "write after read", "write after write"],
)
def test_a_barrier_is_placed_only_on_a_hazard(context, second, barriers):
    named = {name: torch.empty(64, device=DEVICE) for name in "abcd"}
    before = context.stream.epoch
    named["a"].copy_(named["b"])
    named[second[0]].copy_(named[second[1]])
    assert context.stream.epoch - before == barriers


def test_a_write_to_reused_memory_waits_for_its_last_reader(context):
    first, copy = torch.ones(64).to(DEVICE), torch.empty(64, device=DEVICE)
    address = first.untyped_storage().buffer.address
    copy.copy_(first)
    del first
    held = [torch.empty(64, device=DEVICE)]
    while held[-1].untyped_storage().buffer.address != address and len(held) < 100_000:
        held.append(torch.empty(64, device=DEVICE))
    before = context.stream.epoch
    held[-1].zero_()
    assert context.stream.epoch == before + 1
    assert copy.tolist() == [1] * 64


def test_a_long_chain_through_recycled_memory(context):
    """More batches than may be in flight, so that command buffers are reused too."""
    start = torch.arange(4096, dtype=torch.int32).view(64, 64)
    x = start.to(DEVICE)
    for _ in range(2501):
        x = x.t().contiguous()
    assert torch.equal(x.cpu(), start.t())


def test_a_batch_that_comes_again_is_not_recorded_again(context):
    x = torch.zeros(64, device=DEVICE)

    def turn():
        for _ in range(50):
            x.copy_((x + 1) * -1 * -1)
        context.synchronize()

    turn()
    turn()
    with mock.patch.object(commands, "record", wraps=commands.record) as record:
        x.fill_(-100)
        context.synchronize()
        turn()
    assert record.call_count == 1
    assert x.tolist() == [-50] * 64


def test_only_the_new_launches_of_a_step_are_recorded(context):
    x, recorded, record = torch.zeros(64, device=DEVICE), [], commands.record

    def counting(buffer, sequence):
        sequence = list(sequence)
        assert sequence[-1] in (commands.LAUNCH_BARRIER, commands.FULL_BARRIER)
        recorded.extend(item for item, _ in sequence if isinstance(item, commands.Launcher))
        record(buffer, sequence)

    with mock.patch.object(commands, "record", counting):
        for step in range(1, 5):
            recorded.clear()
            for layer in (1, 8, 64):
                for _ in range(8):
                    x.neg_()
                x.add_(step * layer + 0.5)
            context.synchronize()
    assert len(recorded) == 3
    assert x.tolist() == [(1 + 8 + 64) * (1 + 2 + 3 + 4) + 6] * 64


def test_nothing_is_submitted_until_the_host_reads(context):
    before = context.stream.submits
    total = torch.ones(8, device=DEVICE).cumsum(0).sum()
    assert context.stream.submits == before
    assert total.item() == 36
    assert context.stream.submits == before + 1


def test_timing_runs_each_body_in_one_batch(context):
    small, large = torch.empty(4, device=DEVICE), torch.empty(1 << 25, device=DEVICE)
    for tensor in (small, large):
        tensor.zero_()
    context.synchronize()
    before = context.stream.submits
    with however_long():
        quick, slow = context.time_us([small.zero_, large.zero_], repeats=3)
    assert context.stream.submits == before + 1
    assert quick >= 0 and slow > 5


def test_an_allocation_that_fails_is_tried_again_with_an_empty_cache(context, monkeypatch):
    context.empty_cache()
    size = context.allocator.reserved + (40 << 20)
    budget, create = context.allocator.reserved + size + 256, blocks.create

    def limited(device, types, nbytes, *rest):
        if context.allocator.reserved + nbytes > budget:
            raise AllocationError("full")
        return create(device, types, nbytes, *rest)

    monkeypatch.setattr(blocks, "create", limited)
    torch.zeros(size, dtype=torch.uint8, device=DEVICE)
    larger = torch.ones(size + 256, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError, match=f"tried to allocate {size:,} bytes"):
        torch.empty(size, dtype=torch.uint8, device=DEVICE)
    assert larger[-1].item() == 1


def test_vulkan_results_become_exceptions():
    with pytest.raises(AllocationError, match="vkAllocateMemory failed with VK_ERROR_OUT_OF_DEVICE_MEMORY"):
        api.check(-2, "vkAllocateMemory")


def test_a_memory_type_that_is_missing_is_an_error(context):
    with pytest.raises(torch_vkops.VulkanError, match="no memory type"):
        blocks.create(context._device, context._physical.memory_types, 256, [1 << 30])
