"""Eager results are built on recycled storages, which must never be ones that a user can still reach."""

import gc
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE
from torch.multiprocessing.reductions import StorageWeakRef

from torch_vkops.torch_device import recycling

COUNT = 64


@pytest.fixture
def x():
    x = torch.arange(float(COUNT)).to(DEVICE)
    x + 1  # a layout's first result is not recycled
    return x


def from_storage(storage):
    return torch.empty(0, device=DEVICE).set_(storage)


def saved_for_backward(tensor):
    return tensor * torch.ones(COUNT, device=DEVICE, requires_grad=True)


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.view(8, 8)


# How a user can keep a result's memory, and how to get the values back.
HOLDERS = {
    "tensor": (lambda t: t, lambda held: held),
    "view": (lambda t: t.view(8, 8).t(), lambda held: held.t().flatten()),
    "inference view": (in_inference_mode, torch.flatten),
    "data": (lambda t: t.data, lambda held: held),
    "parameter": (torch.nn.Parameter, lambda held: held.detach()),
    "storage": (lambda t: t.untyped_storage(), from_storage),
    "autograd": (saved_for_backward, lambda held: held.grad_fn._saved_self),
}


def test_a_dead_result_gives_its_storage_to_the_next(x):
    assert len({(x + 1).data_ptr() for _ in range(20)}) <= 2


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_a_user_holds_is_not_handed_out_again(x, holder):
    hold, values = HOLDERS[holder]
    (x + 2).cpu()
    held = hold(x + 1)
    later = {(x + 2).data_ptr() for _ in range(3 * recycling._CHECKS)}
    assert values(held).data_ptr() not in later
    assert torch.equal(values(held).cpu(), x.cpu() + 1)


@pytest.mark.parametrize("kind", ["python", "c++"])
def test_a_weakly_referenced_storage_dies(x, kind):
    reference = (weakref.ref if kind == "python" else StorageWeakRef)((x + 1).untyped_storage())
    for _ in range(3 * recycling._CHECKS):
        x + 1
    assert reference() is None if kind == "python" else reference.expired()


def test_a_result_keeps_nothing_from_an_earlier_one(x):
    for change in (
        lambda t: t.requires_grad_(),
        lambda t: t.unsqueeze_(0).add_(1),
        lambda t: t.resize_(4 * COUNT),
        lambda t: setattr(t, "note", 1),
    ):
        change(x + 1)
        result = x + 1
        assert (result.shape, result._version, result.requires_grad, vars(result)) == ((COUNT,), 0, False, {})
        assert result.untyped_storage().nbytes() == 4 * COUNT and torch.equal(result.cpu(), x.cpu() + 1)


def test_results_follow_inference_mode(x):
    for inference in (True, False, True, False):
        with torch.inference_mode(inference):
            assert (x + 1).is_inference() == inference


def test_a_recycled_weight_is_packed_again():
    image, kernel = torch.ones(1, 8, 6, 6).to(DEVICE), torch.ones(8, 1, 3, 3).to(DEVICE)
    sums = [torch.conv2d(image, kernel * scale, groups=8).mean().item() for scale in (1, 2, 3, 4)]
    assert sums == [9, 18, 27, 36]


@pytest.mark.property
@given(st.lists(st.tuples(st.sampled_from([64, 128, 1 << 18]), st.integers(0, 3), st.booleans()), max_size=30))
def test_the_memory_statistics_count_just_the_live_results(steps):
    inputs = {count: torch.zeros(count).to(DEVICE) for count in (64, 128, 1 << 18)}
    torch.vulkan.reset_peak_memory_stats()
    live, base, peak = {}, torch.vulkan.memory_allocated(), 0
    for count, slot, look in steps:
        peak = max(peak, 4 * count + sum(tensor.nbytes for tensor in live.values()))
        live[slot] = inputs[count] + 1
        if look:
            assert torch.vulkan.memory_allocated() == base + sum(tensor.nbytes for tensor in live.values())
    assert torch.vulkan.max_memory_allocated() == base + peak


@pytest.mark.parametrize("use", [id, lambda t: t.resize_(11 << 20), lambda t: StorageWeakRef(t.untyped_storage())])
def test_emptying_the_cache_frees_the_memory_of_dead_results(use):
    large = torch.zeros(1, device=DEVICE).expand(10 << 20)
    large + 1
    gc.collect()
    torch.vulkan.empty_cache()
    before = torch.vulkan.memory_reserved()
    kept = [item for item in [use(large + 1)] if not torch.is_tensor(item)]
    torch.vulkan.empty_cache()
    assert torch.vulkan.memory_reserved() == before, kept


def test_threads_do_not_share_results(x):
    def count(step):
        total = x * 0
        for _ in range(300):
            total = from_storage((total + step).untyped_storage())
        totals[step] = total.cpu()

    totals, threads = {}, [threading.Thread(target=count, args=(step,)) for step in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {step: set(total.tolist()) for step, total in totals.items()} == {1: {300}, 2: {600}, 3: {900}}
