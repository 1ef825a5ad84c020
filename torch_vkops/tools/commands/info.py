"""List the devices and their features, and say which one is used."""

import argparse

import torch

import torch_vkops
from torch_vkops import config, runtime
from torch_vkops.execution import console
from torch_vkops.runtime.adapters import DRIVER_HELP, Adapter, Fragment, why_chosen
from torch_vkops.tools.commands import cache

DEVICE_COLUMNS = ("device", "kind", "family", "driver", "Vulkan", "memory", "features")


def device_row(adapter: Adapter) -> tuple[str, ...]:
    features = ", ".join(name for name in config.FEATURES if name in adapter.features) or "none"
    return (
        f"{adapter.index}: {adapter.name}",
        adapter.kind,
        adapter.family.name,
        adapter.driver,
        ".".join(map(str, adapter.api_version)),
        f"{adapter.total_memory / 2**30:.1f} GiB",
        f"unusable: {adapter.unusable}" if adapter.unusable else features,
    )


def _shape(fragment: Fragment | None) -> str:
    return "x".join(map(str, fragment)) if fragment else "none"


def run(arguments: argparse.Namespace) -> int:
    print(f"torch_vkops {torch_vkops.__version__}, torch {torch.__version__}\n")
    if config.device() != "none" and (adapters := runtime.instance().adapters):
        print(console.table(DEVICE_COLUMNS, map(device_row, adapters)), end="\n\n")
    chosen = runtime.adapter()
    limits = chosen.limits
    print(f"Chosen: {chosen.index}: {chosen.name}, as torch device {torch_vkops.device()}")
    print(f"Why: {why_chosen(runtime.instance().adapters, config.device())}")
    print(
        f"Family: {chosen.family.name}; {limits.compute_units} compute units, "
        f"subgroup size {limits.subgroup_size or 'not fixed'}, register budget {limits.registers or 'none'}"
    )
    print(f"Cooperative matrices: fp16 {_shape(limits.float16_fragment)}, bf16 {_shape(limits.bfloat16_fragment)}")
    if not (chosen.family.cooperative or config.enabled()):
        print("This family goes without them, even where a driver offers them. VKOPS_ENABLE=coopmat overrides that.")
    if config.disabled():
        print(f"Switched off by VKOPS_DISABLE: {', '.join(sorted(config.disabled()))}")
    print(cache.folder_line())
    if chosen.kind == "software":
        print(f"\nThis is a software driver: its results are right, but it is slow.\n{DRIVER_HELP}")
    return 0
