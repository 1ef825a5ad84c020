"""Our kernels under torch's modes and transforms."""

import gc

import pytest
import torch
import torch.nn.functional as F

import torch_vkops
import torch_vkops.functional as V

DEVICE = torch_vkops.device()


def test_a_compiled_function_may_call_a_wrapper_on_cpu_tensors():
    w = torch.randn(4, 3, 3, 3)
    compiled = torch.compile(lambda x: V.conv2d(x + 1, w) * 2, backend="eager")
    for size in (8, 9):
        x = torch.randn(1, 3, size, size)
        with torch_vkops.profile() as profile:
            torch.testing.assert_close(compiled(x), F.conv2d(x + 1, w) * 2, rtol=1e-4, atol=1e-4)
        assert profile.kernels


def test_a_compiled_function_may_read_a_tensor_after_a_graph_break():
    compiled = torch.compile(lambda x: x.tolist(), backend="eager")
    for size in (3, 4):
        assert compiled(torch.arange(float(size)).to(DEVICE)) == list(range(size))


def test_the_cpus_autocast_reaches_neither_references_nor_fallbacks(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    x, w = torch.randn(1, 8, 6, 6), torch.randn(4, 8, 3, 3)
    terms = torch.randn(3, 3), torch.randn(2, 3, 5), torch.randn(2, 5, 3)
    with torch.autocast("cpu"):
        convolved, added = torch.ops.vkops.conv2d(x, w), torch.addbmm(*(t.to(DEVICE) for t in terms))
    torch.testing.assert_close(convolved, F.conv2d(x, w))
    torch.testing.assert_close(added.cpu(), torch.addbmm(*terms))


def test_forward_mode_derivatives_pass_through_a_convolution(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    x, tangent, w = torch.randn(1, 3, 6, 6), torch.randn(1, 3, 6, 6), torch.randn(4, 3, 3, 3)
    there = w.to(DEVICE)
    _, result = torch.func.jvp(lambda x: F.conv2d(x, there), (x.to(DEVICE),), (tangent.to(DEVICE),))
    torch.testing.assert_close(result.cpu(), F.conv2d(tangent, w), rtol=1e-4, atol=1e-4)


def test_a_lazy_module_can_move():
    assert torch.nn.LazyLinear(3).to(DEVICE).weight.device == DEVICE


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_fallback_that_writes_leaves_no_cycle(monkeypatch, no_collector):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    before = torch.vulkan.memory_allocated()
    torch.ones(1024, device=DEVICE).i0_()
    assert torch.vulkan.memory_allocated() == before


def test_growing_tensors_do_not_pile_up_in_the_cache(no_collector):
    torch.vulkan.empty_cache()
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_reserved()
    for mebibytes in range(34, 84, 2):
        torch.empty(mebibytes << 20, dtype=torch.uint8, device=DEVICE)
    assert torch.vulkan.memory_reserved() - before <= 2 * torch.vulkan.max_memory_allocated() + (128 << 20)
