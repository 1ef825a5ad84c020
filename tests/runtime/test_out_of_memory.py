"""The driver runs out of memory at each call that can say so."""

import itertools

import injection
import pytest
import torch
import torch.nn.functional as F
from injection import NO_DEVICE_MEMORY, NO_HOST_MEMORY, work  # noqa: F401
from support import DEVICE

from torch_vkops import runtime

POLL = "vkGetSemaphoreCounterValue"
SIZES = r"out of memory: .*VK_ERROR_OUT_OF_\w+_MEMORY.* has [\d,]+ bytes.* [\d,]+ are allocated and [\d,]+ reserved"


@pytest.fixture
def library():
    with injection.library() as proxy:
        yield proxy


def failing(library, first, count):
    """Returns a list that gets the calls that fail. The number of waits varies, so they have a test of their own."""
    calls, failed = itertools.count(), []

    def answer(name, arguments):
        if name not in (POLL, "vkWaitSemaphores") and first <= next(calls) < first + count:
            failed.append(name)
            return (NO_HOST_MEMORY, NO_DEVICE_MEMORY)[first % 2]

    library.answer = answer
    return failed


def holdings(library):
    context = runtime.context()
    context.synchronize()
    context.staging._idle.clear()
    context.free_memory()
    context.free_memory()  # the recordings that died with the first one's command buffers
    return dict(+library.alive), context.allocator.allocated, context.allocator.reserved


@pytest.mark.parametrize(
    ("work", "name", "call"),
    [
        ("direct", "allocation", "vkAllocateMemory"),
        ("staged", "eager", "vkMapMemory"),
        ("direct", "profiled", "vkCreateQueryPool"),
        ("staged", "from_the_cpu", "vkQueueSubmit"),
        ("direct", "recording", "vkCreateCommandPool"),
    ],
    indirect=["work"],
)
def test_one_failure_is_survived_and_a_lasting_one_is_raised_and_leaks_nothing(library, work, name, call):  # noqa: F811
    run, seen = getattr(work, name), set()
    assert run()
    before = holdings(library)
    for first in itertools.count():
        failed = failing(library, first, 1)
        assert run()
        if not failed:
            break
        seen.update(failed)
        holdings(library)
        failed = failing(library, first, 10**9)
        with pytest.raises(torch.OutOfMemoryError, match=SIZES):
            run()
        assert len(failed) >= 2
        failing(library, 0, 0)
        assert work.intact() and run()
        assert holdings(library)[:2] == before[:2], failed[0]
    assert {call, "vkAllocateCommandBuffers", "vkBeginCommandBuffer", "vkEndCommandBuffer"} <= seen


def test_a_wait_that_has_no_memory_does_not_lose_the_device(library, work):  # noqa: F811
    results = [NO_HOST_MEMORY]
    library.answer = lambda name, _: results.pop() if name == POLL and results else None
    assert work.eager() and not results
    library.answer = lambda name, _: NO_HOST_MEMORY if name == POLL else None
    with pytest.raises(torch.OutOfMemoryError, match=SIZES):
        work.eager()
    failing(library, 0, 0)
    assert work.intact() and work.eager()


@pytest.mark.parametrize(("call", "size"), [("vkCreateShaderModule", 41), ("vkCreateComputePipelines", 43)])
def test_a_pipeline_is_tried_again(library, call, size, monkeypatch):
    monkeypatch.setattr(runtime.context().pipelines, "runs_ahead", False)
    x, results = torch.rand(1, 50, 2, 2), [NO_HOST_MEMORY] * 3
    library.answer = lambda name, _: results.pop() if name == call and results else None
    with pytest.raises(torch.OutOfMemoryError, match=SIZES):
        F.local_response_norm(x.to(DEVICE), size)
    torch.testing.assert_close(F.local_response_norm(x.to(DEVICE), size).cpu(), F.local_response_norm(x, size))
    assert not results and not library.alive["vkCreateShaderModule"]


def test_garbage_and_packed_copies_make_room(library, work):  # noqa: F811
    assert work.eager()
    weight, size = work.w.untyped_storage().buffer, 40 << 20
    cycle = [torch.empty(size, dtype=torch.uint8, device=DEVICE)]
    cycle.append(cycle)
    allocator = runtime.context().allocator
    full = allocator.reserved
    library.answer = lambda name, _: (
        NO_DEVICE_MEMORY if name == "vkCreateBuffer" and allocator.reserved >= full else None
    )
    assert weight.packed
    with pytest.raises(torch.OutOfMemoryError, match=f"tried to allocate {size:,} bytes"):
        torch.empty(size, dtype=torch.uint8, device=DEVICE)
    assert not weight.packed
    del cycle
    assert torch.empty(size, dtype=torch.uint8, device=DEVICE).numel() == size
    failing(library, 0, 0)
    assert work.intact() and work.eager()


def test_an_operator_whose_batch_cannot_be_submitted_yet_runs_once(library):
    counts = torch.zeros(4, device=DEVICE).add_(1)
    with injection.own_memory(staged=False):
        library.answer = lambda name, _: NO_DEVICE_MEMORY if name == "vkQueueSubmit" else None
        for _ in range(79):
            counts.add_(1)
        with pytest.raises(torch.OutOfMemoryError, match=SIZES):
            torch.vulkan.synchronize()
        failing(library, 0, 0)
    assert counts.tolist() == [80] * 4
