"""The `VKOPS_*` settings, the stand-by device, and machines with no device."""

import os
import sys
import warnings
from pathlib import Path

import isolation
import pytest
import torch
from checkpoints import RELEASED, check_checkpoint, checkpoint, saved, tied_model
from device_checks import DEVICE, FLOATS, assert_same_bits, check_six_operators, noise

import torch_vkops
import torch_vkops.functional as V
from torch_vkops import config, runtime

HIDE_THE_LOADER = """
import sys
class NoLoader:
    def find_spec(self, name, *rest):
        if name == "vulkan":
            raise OSError("Cannot find Vulkan SDK version")  # as the binding does
sys.meta_path.insert(0, NoLoader())
"""


@pytest.mark.parametrize(
    ("name", "read", "text", "value"),
    [
        ("VKOPS_DEVICE", config.device, " NVIDIA ", "nvidia"),
        ("VKOPS_FALLBACK", config.fallback, "", "warn"),
        ("VKOPS_FALLBACK", config.fallback, "Error", "error"),
        ("VKOPS_DISABLE", config.disabled, "", set()),
        ("VKOPS_DISABLE", config.disabled, "coopmat, Int64,", {"coopmat", "int64"}),
        ("VKOPS_VALIDATE", config.validate, "", False),
        ("VKOPS_VALIDATE", config.validate, "0", False),
        ("VKOPS_VALIDATE", config.validate, "1", True),
        ("VKOPS_CACHE_DIR", config.cache_dir, "~/somewhere", Path.home() / "somewhere"),
    ],
)
def test_values(name, read, text, value, monkeypatch):
    monkeypatch.setenv(name, text)
    assert read() == value


def test_the_default_cache_folder_is_the_packages_own(monkeypatch):
    monkeypatch.delenv("VKOPS_CACHE_DIR")
    assert config.cache_dir().is_absolute() and "torch_vkops" in config.cache_dir().parts


def test_a_bad_fallback_policy_lists_the_choices(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "never")
    with pytest.raises(ValueError, match=r"VKOPS_FALLBACK.*'never'.*warn, error, allow"):
        torch.ones(2, device=DEVICE).lgamma()


def use_bad_settings_and_then_no_features():
    for name, value in [("VKOPS_DISABLE", "coopmat,tensor_cores"), ("VKOPS_VALIDATE", "yes")]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=f"{name}.*choose from"):
            patch.setenv(name, value)
            V.sum(torch.ones(2))
    assert torch.vulkan.get_device_properties().features == set()
    for dtype in FLOATS:
        check_six_operators(DEVICE, dtype)
    check_six_operators("cpu")
    assert torch.full((300,), 2**40 + 1, device=DEVICE).cumsum(0)[-1].item() == 300 * (2**40 + 1)

    large = noise((5 * runtime.staging.CHUNK + 13,), torch.uint8)
    on_device = large.to(DEVICE)
    assert on_device.untyped_storage().buffer.block.mapped is None
    small = [torch.full((300_000,), step).to(DEVICE) for step in range(20)]  # together they go round the ring
    assert torch.equal(on_device[3:].cpu(), large[3:])
    assert [x.cpu().unique().item() for x in small] == list(range(20))
    for tensor in (large, on_device):  # bytes that share a word, written by different invocations
        tensor[1:999:2].copy_(tensor[2000:2499])
        tensor[3001:3100:3].fill_(7)
    assert_same_bits(on_device[:4000], large[:4000])
    print("checked")


def test_a_device_with_no_optional_feature():
    done = isolation.call(use_bad_settings_and_then_no_features, VKOPS_DISABLE=",".join(config.FEATURES))
    assert done.stdout == "checked\n"


@pytest.mark.parametrize("feature", config.FEATURES)
def test_disabling_a_feature_takes_only_what_depends_on_it(feature):
    physical = runtime.instance().devices[runtime.adapter().index]
    offered, left = (physical.describe(0, frozenset(disabled)).features for disabled in ([], [feature]))
    assert left == offered - ({feature} if feature == "unified_memory" else {feature, "coopmat"})


def use_the_stand_by():
    assert torch_vkops.device() == torch.device("privateuseone:0")
    check_six_operators(DEVICE)
    check_six_operators("cpu")
    x = torch.arange(6.0).view(2, 3).to(DEVICE)
    assert x.t().half().contiguous().sum(1).tolist() == [3, 5, 7]
    assert "4., 5." in repr(x)
    assert torch.vulkan.memory_allocated() > 0
    with pytest.raises(torch_vkops.FallbackError):
        x.lgamma()
    model = tied_model().to(DEVICE)
    assert model[0].weight is model[1].weight and model[0].weight.device == DEVICE
    check_checkpoint(torch.load(RELEASED), DEVICE)
    file = saved(checkpoint(DEVICE))
    assert b"vulkan:0" in file.getvalue() and b"privateuseone" not in file.getvalue()
    check_checkpoint(torch.load(file), DEVICE)
    torch.manual_seed(0)
    assert next(iter(torch.utils.data.DataLoader([1, 2], batch_size=2, pin_memory=True))).tolist() == [1, 2]
    print("checked")


@pytest.mark.skipif(sys.platform != "linux", reason="names c10's library as Linux does")
def test_the_stand_by():
    assert isolation.call(use_the_stand_by, before="import stand_by").stdout == "checked\n"


def use_no_device():
    assert not torch.vulkan.is_available()
    assert torch.vulkan.device_count() == torch.vulkan.memory_allocated() == 0
    torch.vulkan.synchronize()
    torch.vulkan.empty_cache()
    with warnings.catch_warnings(record=True) as caught, torch_vkops.profile() as profile:
        warnings.simplefilter("always")
        assert torch.ops.vkops.sum(torch.ones(3)).item() == 3
        assert not caught
        check_six_operators("cpu")
    assert [warning.category for warning in caught] == [torch_vkops.FallbackWarning]
    assert len(profile.fallbacks) == 6 and not profile.kernels
    for use in (lambda: torch.ones(2).to(DEVICE), torch.vulkan.get_device_name, lambda: torch.load(RELEASED)):
        with pytest.raises(torch_vkops.NoDeviceError):
            use()
    check_checkpoint(torch.load(RELEASED, map_location="cpu"), "cpu")
    os.environ["VKOPS_FALLBACK"] = "error"
    with pytest.raises(torch_vkops.FallbackError):
        V.sum(torch.ones(2))
    print(caught[0].message)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"VKOPS_DEVICE": "none"}, "VKOPS_DEVICE=none"),
        ({"VKOPS_DEVICE": "no such card"}, "matches no device. The devices are 0: "),
        (isolation.drivers(os.devnull), "mesa-vulkan-drivers"),
        ({"before": HIDE_THE_LOADER}, "loader is not installed"),
    ],
    ids=["switched off", "unknown name", "no driver", "no loader"],
)
def test_no_device(options, advice):
    assert advice in isolation.call(use_no_device, VKOPS_FALLBACK=None, VKOPS_VALIDATE=None, **options).stdout
