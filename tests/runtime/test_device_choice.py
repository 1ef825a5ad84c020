"""Which device a process uses."""

import os
from types import SimpleNamespace

import isolation
import pytest

from torch_vkops import NoDeviceError, runtime
from torch_vkops.runtime.adapters import Adapter, choose, why_chosen
from torch_vkops.runtime.physical import best_family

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


@pytest.fixture
def by_rank(monkeypatch):
    def index(rank, adapters=ADAPTERS, wanted=""):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        return choose(adapters, wanted).index

    return index


@pytest.mark.parametrize(("count", "indices"), [(1, [0, 0, 0]), (3, [1, 1, 1]), (4, [3, 3, 3]), (5, [3, 4, 3])])
def test_ranks_take_the_usable_devices_of_the_best_kind_in_turn(by_rank, count, indices):
    assert [by_rank(rank, ADAPTERS[:count]) for rank in range(3)] == indices


def test_a_card_that_is_listed_twice_gets_one_rank(by_rank):
    listed = [
        ("RADV", (1, 7), b"a"),
        ("AMDVLK", (1, 7), b"A"),  # the same card under another driver
        ("RADV", (1, 7), b"b"),
        ("AMDVLK", (1, 7), b"B"),
        ("NVIDIA", (2, 9), b"c"),
        ("NVIDIA", (2, 9), b"c"),  # the same card through another manifest
    ]
    adapters = [
        Adapter(index, "card", "discrete", driver, (1, 3, 0), model=model, uuid=uuid)
        for index, (driver, model, uuid) in enumerate(listed)
    ]
    assert [by_rank(rank, adapters) for rank in range(4)] == [0, 2, 4, 0]


def test_a_real_device_says_which_card_it_is():
    assert runtime.adapter().model[0] and len(runtime.adapter().uuid) == 16


def test_a_named_device_outranks_the_rank(by_rank):
    assert [by_rank(1, wanted=wanted) for wanted in ("3", "nvidia", "intel")] == [3, 3, 1]
    assert why_chosen(ADAPTERS, "intel") == "VKOPS_DEVICE=intel names it"
    assert why_chosen(ADAPTERS, "") == "LOCAL_RANK=1, and ranks take the discrete devices in turn: 3, 4"


@pytest.mark.parametrize("rank", ["", "-1", "one", "1.0", "1,2", "\N{SUPERSCRIPT ONE}"])
def test_a_malformed_rank_counts_as_none(by_rank, rank):
    assert by_rank(rank) == 3
    assert "LOCAL_RANK" not in why_chosen(ADAPTERS, "")


@pytest.mark.parametrize(
    ("families", "best"),
    [
        ([(7, 64)], 0),
        ([(7, 64), (4, 64), (6, 64)], 2),
        ([(7, 64), (6, 0)], 0),
        ([(7, 0), (6, 0)], 1),
        ([(5, 64)], None),
    ],
)
def test_a_compute_only_queue_is_preferred_unless_it_costs_the_timestamps(families, best):
    """The flags are 1 for graphics, 2 for compute and 4 for transfer."""
    assert best_family([SimpleNamespace(queueFlags=flags, timestampValidBits=bits) for flags, bits in families]) == best


def test_no_devices():
    with pytest.raises(NoDeviceError, match="mesa-vulkan-drivers"):
        choose([], "")


def test_only_a_software_device_that_was_not_asked_for_warns():
    script = "import torch, torch_vkops.functional as V\nfor _ in range(2): V.sum(torch.ones(2))"
    stderr = isolation.python("-W", "always::UserWarning", "-c", script, VKOPS_DEVICE=None).stderr
    assert stderr.count("software driver") == (choose(runtime.instance().adapters, "").kind == "software")


@pytest.mark.never_thinned
def test_cooperative_matrices_are_found_where_they_are_expected():
    """Without this, a driver update could quietly turn the matrix shaders' tests into tests of the plain ones."""
    if os.environ.get("TEST_EXPECT_COOPMAT") != "1":
        pytest.skip("TEST_EXPECT_COOPMAT is not 1")
    assert "coopmat" in runtime.adapter().features
