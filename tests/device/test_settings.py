"""The `VKOPS_*` settings, the PrivateUse1 device, and machines with no device."""

import multiprocessing
import os
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import isolation
import pytest
import torch
from checkpoints import RELEASED, check_checkpoint, checkpoint, saved, tied_model
from device_checks import DEVICE, FLOATS, assert_same_bits, check_six_operators, noise

import torch_vkops
import torch_vkops.functional as V
from torch_vkops import config, runtime
from torch_vkops.execution import bound
from torch_vkops.shaders import spirv
from torch_vkops.torch_device import internals

SYSTEMS = "Ubuntu.*mesa-vulkan-drivers.*Windows.*macOS.*molten-vk"
# SPIR-V capabilities
NARROW_OR_WIDE_TYPES, SUBGROUP_OPERATIONS, COOPERATIVE_MATRIX = {9, 11, 22, 4433}, set(range(61, 69)), 6022
HIDE_THE_LOADER = """
import importlib.util, runpy, sys, types
ffi = runpy.run_path(importlib.util.find_spec("vulkan").submodule_search_locations[0] + "/_vulkancache.py")["ffi"]
hiding = types.SimpleNamespace(dlopen=lambda name: ffi.dlopen("no_such_" + name))
sys.modules["vulkan._vulkancache"] = types.SimpleNamespace(ffi=hiding)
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
        ("VKOPS_RUN_AHEAD", config.run_ahead, "", True),
        ("VKOPS_RUN_AHEAD", config.run_ahead, "0", False),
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
    needing = {"float16": {"coopmat", "float16_dot"}, "int64": {"coopmat", "float16_dot"}, "subgroups": {"coopmat"}}
    assert left == offered - {feature, *needing.get(feature, ())}


def take_the_path_without(feature):
    os.environ["VKOPS_DISABLE"] = feature
    with mock.patch.object(bound, "recipe", wraps=bound.recipe) as made:
        check_six_operators(DEVICE, torch.float16)
    recipes = [bound.recipe(*call.args) for call in made.call_args_list]
    used = set().union(*(spirv.Module(recipe.code).capabilities for recipe in recipes))
    left = torch.vulkan.get_device_properties().features
    assert feature not in left
    assert bool(used & NARROW_OR_WIDE_TYPES) == ({"float16", "int64"} <= left)
    assert (COOPERATIVE_MATRIX in used) == any(recipe.subgroup_size for recipe in recipes) == ("coopmat" in left)
    assert "coopmat" in left or not used & SUBGROUP_OPERATIONS
    mapped = torch.ones(2, device=DEVICE).untyped_storage().buffer.block.mapped
    assert (mapped is not None) == ("unified_memory" in left)


def disable_each_feature():
    """A process reads the setting once. Forking before that spares each an import of torch."""
    for feature in config.FEATURES:
        child = multiprocessing.get_context("fork").Process(target=take_the_path_without, args=[feature])
        child.start()
        child.join()
        assert child.exitcode == 0, feature


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_each_switch_changes_what_runs():
    isolation.call(disable_each_feature)


def test_a_queue_without_timestamps_is_timed_by_the_host(monkeypatch):
    monkeypatch.setattr(runtime.instance().devices[runtime.adapter().index], "timestamp_bits", 0)
    x = torch.ones(8, 64, device=DEVICE)
    with torch_vkops.profile() as profile:
        total = x.cumsum(1).sum()
    assert total.item() == 8 * 32 * 65
    assert len(profile.kernels) >= 2 and all(kernel.device_us > 0 for kernel in profile.kernels)
    assert min(runtime.context().time_us([x.neg, x.sum], 2)) > 0


def use_privateuse1():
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
    assert x.to("cpu", non_blocking=True).equal(x.cpu())
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        expected = layer(tokens := torch.randn(1, 3, 8))
        torch.testing.assert_close(layer.to(DEVICE)(tokens.to(DEVICE)).cpu(), expected)
    accelerator, loss = torch.accelerator.current_accelerator(), (x.requires_grad_() * x).sum()
    another = mock.patch.object(internals, "other_accelerator", return_value=torch.device("cuda"))
    with another, pytest.raises(RuntimeError, match=r"backward pass on privateuseone:0.*cuda"):
        loss.backward()
    if not torch.accelerator.is_available():
        loss.cpu().backward()
        assert x.grad.tolist() == (2 * x).tolist()
    assert torch.accelerator.current_accelerator() == accelerator
    torch.manual_seed(0)
    assert next(iter(torch.utils.data.DataLoader([1, 2], batch_size=2, pin_memory=True))).tolist() == [1, 2]
    print("checked")


@pytest.mark.skipif(sys.platform != "linux", reason="names c10's library as Linux does")
def test_privateuse1():
    assert isolation.call(use_privateuse1, before="import force_privateuse1").stdout == "checked\n"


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
        (isolation.drivers(os.devnull), f"No Vulkan driver.*{SYSTEMS}"),
        ({"before": HIDE_THE_LOADER}, f"loader is not installed.*{SYSTEMS}"),
    ],
    ids=["switched off", "unknown name", "no driver", "no loader"],
)
def test_no_device(options, advice):
    message = isolation.call(use_no_device, VKOPS_FALLBACK=None, VKOPS_VALIDATE=None, **options).stdout
    assert re.search(advice, message, re.DOTALL)


def compile_with_no_loader():
    model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval(), torch.randn(1, 3, 5, 5)

    def with_a_wrapper(x):
        return V.cumsum(x + 1, 1) * 2

    for compiler in (lambda f: torch.compile(f, backend="vkops"), lambda f: torch_vkops.compile(f, (x,))):
        for function, expected in [(model, model(x)), (with_a_wrapper, (x + 1).cumsum(1) * 2)]:
            os.environ["VKOPS_FALLBACK"] = "allow"
            with torch.no_grad(), torch_vkops.profile() as profile:
                compiled = compiler(function)
                torch.testing.assert_close(compiled(x), expected.detach())
            assert profile.fallbacks["the compiled model"]
            os.environ["VKOPS_FALLBACK"] = "error"
            with torch.no_grad(), pytest.raises(torch_vkops.FallbackError, match=f"(?s){SYSTEMS}"):
                compiled(x)


def test_both_compilers_work_with_no_loader():
    isolation.call(compile_with_no_loader, before=HIDE_THE_LOADER)
