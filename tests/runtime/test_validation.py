"""`VKOPS_VALIDATE=1`."""

import isolation
import pytest
import torch
import vulkan as vk

import torch_vkops
from torch_vkops import config, runtime

needs_the_layer = pytest.mark.skipif(not config.validate(), reason="VKOPS_VALIDATE is not 1")


def record_two_transfers_with_no_barrier():
    context = runtime.context()
    source, target = context.allocate(256), context.allocate(256)
    region = vk.ffi.new("VkBufferCopy*", (source.offset, target.offset, 256))
    for _ in range(2):
        context.stream.add((vk.lib.vkCmdCopyBuffer, (source.block.handle, target.block.handle, 1, region)))
    with pytest.raises(torch_vkops.VulkanError, match=r"(?s)validation layer.*WRITE.AFTER.WRITE"):
        torch.vulkan.synchronize()
    print(torch.ones(3, device=torch_vkops.device()).sum().item())


@needs_the_layer
def test_a_missing_barrier_is_raised_once():
    assert isolation.call(record_two_transfers_with_no_barrier).stdout.endswith("3.0\n")


def test_asking_for_a_layer_that_is_missing_is_an_error(tmp_path):
    script = "import torch, torch_vkops.functional as V; V.sum(torch.ones(2))"
    hidden = {"VK_LAYER_PATH": tmp_path, "VK_ADD_LAYER_PATH": None}
    stderr = isolation.python("-c", script, status=1, VKOPS_VALIDATE=1, **hidden).stderr
    assert "VulkanError: VKOPS_VALIDATE=1 needs VK_LAYER_KHRONOS_validation" in stderr
