"""Importing, threads, forks and exit."""

import gc
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import isolation
import pytest
import torch
import torch.nn.functional as F
from device_checks import DEVICE

import torch_vkops
import torch_vkops.functional as V


def in_child(work):
    """The exit status of a forked child that does `work`: 0 if that returned True."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of forking beside threads
        pid = os.fork()
    if pid == 0:
        signal.alarm(60)
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def convolve_on_eight_threads():
    torch.manual_seed(0)
    torch.vulkan.synchronize()
    assert torch.vulkan.memory_allocated() == 0
    assert "vulkan" not in sys.modules and not torch.vulkan.is_initialized()
    start, weight = threading.Barrier(8), torch.randint(-3, 4, (4, 4, 3, 3)).float()
    sys.setswitchinterval(1e-4)

    def work(thread):
        x = torch.randint(-3, 4, (200, 1, 4, 6, 6 + thread % 2)).float()
        expected = F.conv2d(x[:, 0], weight)
        start.wait()
        device = DEVICE if thread < 4 else "cpu"
        on_device = weight.to(device)
        results = [V.conv2d(image.to(device), on_device) for image in x]
        return sum(torch.equal(result.cpu()[0], right) for result, right in zip(results, expected, strict=True))

    with ThreadPoolExecutor(8) as pool:
        print(sum(pool.map(work, range(8))))


def test_importing_opens_no_device_and_eight_threads_may_race_to():
    assert isolation.call(convolve_on_eight_threads).stdout == "1600\n"


def fork_before_and_after_first_use():
    assert in_child(lambda: V.sum(torch.ones(3)).item() == 3) == 0
    alive = [torch.ones(5).to(DEVICE)]
    unfinished = alive[0].sum()

    def refused():
        for use in (lambda: V.sum(torch.ones(3)), alive[0].sum, alive[0].cpu):
            with pytest.raises(torch_vkops.VulkanError, match="spawn"):
                use()
        alive.clear()
        gc.collect()
        return torch.ops.vkops.sum(torch.ones(3)).item() == 3

    assert in_child(refused) == 0
    batches = torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context="fork")
    print(unfinished.item(), [V.sum(batch).item() for batch in batches])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_use_spawn_and_the_parent_goes_on():
    assert isolation.call(fork_before_and_after_first_use).stdout == "5.0 [1, 2]\n"


def test_exit_with_a_packed_weight_and_unfinished_work():
    script = """
import torch, torch_vkops, torch_vkops.functional as V
x, weight = torch.ones(4, 32, 128, 128).to("vulkan"), torch.ones(32, 1, 3, 3).to("vulkan")
packed = V.prepack_depthwise_weight(weight)
results = [V.conv2d(x, weight, groups=32) for _ in range(20)]
unsubmitted = V.sum(packed)
"""
    assert isolation.python("-c", script, VKOPS_DEVICE=torch.vulkan.get_device_name()).stderr == ""
