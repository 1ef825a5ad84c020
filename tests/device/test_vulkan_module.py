"""`torch.vulkan`, and running out of memory."""

import copy
import gc
import pickle

import pytest
import torch
from device_checks import DEVICE

from torch_vkops import config, runtime

MIB = 1 << 20


@pytest.fixture
def baseline():
    """The bytes in use before the test, with nothing cached or waiting for the collector."""
    gc.collect()
    torch.vulkan.empty_cache()
    return torch.vulkan.memory_allocated()


def test_one_device_is_described():
    assert torch.vulkan.is_available()
    assert (torch.vulkan.device_count(), torch.vulkan.current_device()) == (1, 0)
    properties = torch.vulkan.get_device_properties()
    assert properties.total_memory > 100 * MIB and properties.api_version >= (1, 2)
    assert properties.features <= set(config.FEATURES)
    assert {torch.vulkan.get_device_name(name) for name in (None, 0, "vulkan", "vulkan:0", DEVICE)} == {properties.name}


@pytest.mark.parametrize(
    "use",
    [
        lambda device: torch.ones(2).to(device),
        lambda device: torch.ones(2).to(DEVICE).to(device),
        lambda device: torch.zeros(2, device=device),
        lambda device: torch.tensor([1.0], device=device),
        lambda device: torch.randn(2, device=device),
        lambda device: torch.tril_indices(2, 2, device=device),
        torch.Generator,
        torch.ones(2).vulkan,
        torch.vulkan.set_device,
        torch.vulkan.device,
        torch.vulkan.synchronize,
        torch.vulkan.get_device_name,
        torch.vulkan.memory_allocated,
    ],
)
def test_a_second_device_is_refused(use, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with pytest.raises(RuntimeError, match=f"{DEVICE.type}:1.*VKOPS_DEVICE"):
        use(f"{DEVICE.type}:1")


def test_another_kind_of_device_is_refused():
    with pytest.raises(ValueError, match="cpu"):
        torch.vulkan.synchronize("cpu")


def test_synchronize_submits_what_is_recorded():
    torch.vulkan.synchronize()
    torch.zeros(4, device=DEVICE)
    stream = runtime.context().stream
    before = stream.submits
    torch.vulkan.synchronize()
    torch.vulkan.synchronize()
    assert stream.submits == before + 1
    assert torch.vulkan.is_initialized()


def test_memory_statistics_follow_tensors(baseline):
    torch.vulkan.reset_peak_memory_stats()
    reserved = torch.vulkan.memory_reserved()
    size = reserved + 64 * MIB  # more than any cached block holds
    view = torch.empty(size, dtype=torch.uint8, device=DEVICE)[:1]
    assert torch.vulkan.memory_allocated() == baseline + size
    del view
    assert torch.vulkan.memory_allocated() == baseline
    assert torch.vulkan.max_memory_allocated() == baseline + size
    assert torch.vulkan.memory_reserved() >= reserved + size
    torch.vulkan.empty_cache()
    torch.vulkan.reset_peak_memory_stats()
    assert (torch.vulkan.memory_reserved(), torch.vulkan.max_memory_allocated()) == (reserved, baseline)


def test_a_loop_frees_its_memory_without_the_collector(baseline):
    gc.disable()
    try:
        for _ in range(20):
            x, weight = torch.ones(1, 4, 8, 8).to(DEVICE), torch.ones(4, 1, 3, 3).to(DEVICE)
            torch.nn.functional.conv2d(x, weight, groups=4).half().cumsum(2).cpu()
        del x, weight
        assert torch.vulkan.memory_allocated() == baseline
    finally:
        gc.enable()


def test_emptying_the_cache_waits_for_work_on_dead_tensors(baseline):
    total = torch.ones(10 * MIB, device=DEVICE).sum()
    torch.vulkan.empty_cache()
    assert total.item() == 10 * MIB


def test_out_of_memory_is_torchs_error_and_the_device_goes_on():
    with pytest.raises(torch.OutOfMemoryError, match="1,125,899,906,842,624 bytes"):
        torch.empty(1 << 50, dtype=torch.uint8, device=DEVICE)
    assert torch.ones(3, device=DEVICE).sum().item() == 3


def test_the_statistics_agree_and_reserved_memory_has_a_peak(baseline):
    torch.vulkan.reset_peak_memory_stats()
    free, total = torch.vulkan.mem_get_info()
    x = torch.empty(64 * MIB, dtype=torch.uint8, device=DEVICE)
    assert torch.vulkan.memory_stats()["allocated_bytes.all.current"] == baseline + 64 * MIB
    assert 0 < free <= total == torch.vulkan.get_device_properties().total_memory
    assert torch.vulkan.mem_get_info()[0] <= total - 64 * MIB
    del x
    torch.vulkan.empty_cache()
    assert torch.vulkan.max_memory_reserved() >= torch.vulkan.memory_reserved() + 64 * MIB
    torch.vulkan.reset_peak_memory_stats()
    assert torch.vulkan.max_memory_reserved() == torch.vulkan.memory_reserved()


def test_seeds_and_states_are_the_cpus():
    torch.vulkan.manual_seed(3)
    state, first = torch.vulkan.get_rng_state(), torch.randn(3, device=DEVICE).cpu()
    assert torch.equal(first, torch.randn(3, generator=torch.Generator().manual_seed(3)))
    torch.vulkan.set_rng_state(state)
    with torch.random.fork_rng(device_type=DEVICE.type), torch.vulkan.device(0):
        torch.randn(3, device=DEVICE)
    assert torch.equal(first, torch.randn(3, device=DEVICE).cpu())


def test_a_generator_on_the_device_gives_the_cpus_numbers():
    generator, expected = torch.Generator(DEVICE.type).manual_seed(5), torch.Generator().manual_seed(5)
    assert isinstance(generator, torch.Generator) and type(expected) is torch.Generator
    torch.rand(2, device=DEVICE, generator=generator), torch.rand(2, generator=expected)
    copies = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator.clone_state(), generator]
    numbers = torch.randn(20, generator=expected)
    for each in copies:
        assert (each.device, each.initial_seed()) == (DEVICE, 5)
        assert torch.equal(torch.randn(20, device=each.device, generator=each).cpu(), numbers)
