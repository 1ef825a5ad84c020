"""Which device a process uses."""

import os

import isolation
import pytest

from torch_vkops import NoDeviceError, runtime
from torch_vkops.runtime.adapters import Adapter, choose

ADAPTERS = [
    Adapter(0, "llvmpipe (LLVM 15)", "software", "", (1, 3, 0)),
    Adapter(1, "Intel UHD 770", "integrated", "", (1, 3, 0)),
    Adapter(2, "NVIDIA GT 630", "discrete", "", (1, 1, 0), unusable="needs Vulkan 1.2"),
    Adapter(3, "NVIDIA RTX 4090", "discrete", "", (1, 3, 0)),
    Adapter(4, "NVIDIA RTX 4090", "discrete", "", (1, 3, 0)),
]


@pytest.mark.parametrize(("count", "best"), [(1, 0), (2, 1), (3, 1), (5, 3)])
def test_the_default_is_the_first_usable_device_of_the_best_kind(count, best):
    assert choose(ADAPTERS[:count], "").index == best


@pytest.mark.parametrize(("wanted", "index"), [("0", 0), ("4", 4), ("intel", 1), ("nvidia", 3), ("4090", 3)])
def test_by_index_or_part_of_a_name(wanted, index):
    assert choose(ADAPTERS, wanted).index == index


@pytest.mark.parametrize(
    ("wanted", "reason"), [("7", "matches no device"), ("radeon", "matches no device"), ("2", "meets our needs")]
)
def test_a_choice_that_cannot_be_met_lists_the_devices(wanted, reason):
    with pytest.raises(NoDeviceError, match=rf"{reason}.*1: Intel UHD 770; 2: NVIDIA GT 630 \(needs Vulkan 1.2\)"):
        choose(ADAPTERS, wanted)


def test_no_devices():
    with pytest.raises(NoDeviceError, match="mesa-vulkan-drivers"):
        choose([], "")


def test_only_a_software_device_that_was_not_asked_for_warns():
    script = "import torch, torch_vkops.functional as V\nfor _ in range(2): V.sum(torch.ones(2))"
    stderr = isolation.python("-W", "always::UserWarning", "-c", script, VKOPS_DEVICE=None).stderr
    assert stderr.count("software driver") == (choose(runtime.instance().adapters, "").kind == "software")


def test_cooperative_matrices_are_found_where_they_are_expected():
    """Without this, a driver update could quietly turn the matrix shaders' tests into tests of the plain ones."""
    if os.environ.get("TEST_EXPECT_COOPMAT") != "1":
        pytest.skip("TEST_EXPECT_COOPMAT is not 1")
    assert "coopmat" in runtime.adapter().features
