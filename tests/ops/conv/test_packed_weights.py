"""A weight on the device is packed once, again after any write, and the packed copy is freed with it."""

import gc

import pytest
import torch
from support import DEVICE, forget_plans, random, shaders

import torch_vkops.functional as V
from ops.oracles import assert_right, conv2d
from torch_vkops.execution import bound


@pytest.fixture(params=[(torch.float32, 1), (torch.float16, 1), (torch.float32, 8)], ids=["fp32", "fp16", "depthwise"])
def layer(request):
    return Layer(*request.param)


class Layer:
    """Its input is read in place, so any launch that rearranges memory is the packing."""

    def __init__(self, dtype, groups):
        self.dtype, self.groups = dtype, groups

    def weight(self):
        return random(8, 8 // self.groups, 3, 3, dtype=self.dtype)

    def packs(self, weight, batch=2, side=6):
        """Checks one convolution against what `weight` holds now, and says whether it packed that."""
        x = random(batch, 8, side, side, dtype=self.dtype).contiguous(memory_format=torch.channels_last)
        on_device = x.to(DEVICE)
        with shaders() as ran, torch.no_grad():
            result = V.conv2d(on_device, weight, padding=1, groups=self.groups)
        assert_right(result, conv2d, x, weight.detach().cpu(), padding=1, groups=self.groups)
        return bool({"copy", "depthwise_pack"} & set(ran))


WRITES = {
    "in_place": lambda w, new: w.copy_(new.to(DEVICE)),
    "upload": lambda w, new: w.copy_(new),
    "through_data": lambda w, new: w.data.copy_(new.to(DEVICE)),
    "data_replaced": lambda w, new: setattr(w, "data", new.to(DEVICE)),
    "fill_through_a_view": lambda w, new: w.view(-1)[5:9].fill_(3),
    "upload_through_a_view": lambda w, new: w[2].copy_(new[2]),
    "out": lambda w, new: torch.cumsum(new.to(DEVICE), 0, out=w),
    "fallback": lambda w, new: w.lgamma_().nan_to_num_(0, 0, 0),
}


def test_packed_once_for_all_batch_and_image_sizes(layer):
    weight = layer.weight().to(DEVICE)
    assert [layer.packs(weight, *size) for size in ((2, 6), (2, 6), (1, 6), (5, 7))] == [True, False, False, False]


def test_an_alias_shares_the_packed_copy(layer):
    weight = layer.weight().to(DEVICE)
    assert [layer.packs(w) for w in (weight, weight.detach(), torch.nn.Parameter(weight))] == [True, False, False]


def test_weights_in_one_buffer_are_kept_apart(layer):
    first, second = torch.stack([layer.weight(), layer.weight()]).to(DEVICE)
    assert [layer.packs(w) for w in (first, second, first.mT, first, second)] == [True, True, True, False, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_packed_again_after_a_write(layer, write, mode, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with mode():
        weight = layer.weight().to(DEVICE)
        assert layer.packs(weight)
        WRITES[write](weight, layer.weight())
        assert [layer.packs(weight), layer.packs(weight)] == [True, False]


def test_a_new_weight_in_a_dead_ones_memory_is_packed(layer):
    assert [layer.packs(layer.weight().to(DEVICE)) for _ in range(3)] == [True] * 3


def test_the_packed_copy_is_freed_with_the_weight(layer):
    gc.collect()
    before = torch.vulkan.memory_allocated()
    weight = layer.weight().to(DEVICE)
    alone = torch.vulkan.memory_allocated()
    assert layer.packs(weight)
    assert torch.vulkan.memory_allocated() > alone
    del weight
    assert torch.vulkan.memory_allocated() == before


def test_a_packed_copy_is_found_after_its_plans_were_forgotten(layer):
    weight = layer.weight().to(DEVICE)
    assert layer.packs(weight)
    forget_plans()
    bound.shared_binding.cache_clear()
    assert not layer.packs(weight)


def test_packed_copies_of_ever_new_views_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(bound, "_PACKED_SPARE_BYTES", 0)
    x, flat = random(1, 64, 3, 3).to(DEVICE), random(2 * 64 * 9).to(DEVICE)
    gc.collect()
    before = torch.vulkan.memory_allocated()
    for start in range(0, 64 * 9, 4):
        V.conv2d(x, flat[start : start + 64 * 9].view(64, 1, 3, 3), groups=64)
        assert torch.vulkan.memory_allocated() - before <= (bound._PACKED_TIMES + 1) * flat.nbytes
