"""`python -m torch_vkops`: the commands `info`, `demo` and `bench`."""

import argparse
import sys
from collections.abc import Sequence

import torch

import torch_vkops
from torch_vkops import bench, config, demo, runtime, tables
from torch_vkops.errors import VulkanError
from torch_vkops.runtime.adapters import DRIVER_HELP, Adapter, Fragment


def _device_row(adapter: Adapter) -> tuple[str, ...]:
    features = ", ".join(name for name in config.FEATURES if name in adapter.features) or "none"
    return (
        f"{adapter.index}: {adapter.name}",
        adapter.kind,
        adapter.driver,
        ".".join(map(str, adapter.api_version)),
        f"{adapter.total_memory / 2**30:.1f} GiB",
        f"unusable: {adapter.unusable}" if adapter.unusable else features,
    )


def _shape(fragment: Fragment | None) -> str:
    return "x".join(map(str, fragment)) if fragment else "none"


def _info(arguments: argparse.Namespace) -> int:
    print(f"torch_vkops {torch_vkops.__version__}, torch {torch.__version__}\n")
    if config.device() != "none" and (adapters := runtime.instance().adapters):
        header = ("device", "kind", "driver", "Vulkan", "memory", "features")
        print(tables.render(header, map(_device_row, adapters)), end="\n\n")
    chosen = runtime.adapter()
    limits = chosen.limits
    print(f"Chosen: {chosen.index}: {chosen.name}, as torch device {torch_vkops.device()}")
    print(f"Matrix units: fp16 {_shape(limits.float16_fragment)}, bf16 {_shape(limits.bfloat16_fragment)}")
    if config.disabled():
        print(f"Switched off by VKOPS_DISABLE: {', '.join(sorted(config.disabled()))}")
    print(f"Cache folder: {config.cache_dir()}")
    if chosen.kind == "software":
        print(f"\nThis is a software driver: its results are right, but it is slow.\n{DRIVER_HELP}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_vkops", description="PyTorch operators on Vulkan.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, run, summary in (
        ("info", _info, "list the devices and their features, and say which is chosen"),
        ("demo", lambda arguments: demo.run(), "run each core operator against PyTorch"),
        ("bench", bench.run, "time operators and models beside PyTorch's"),
    ):
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    bench.add_arguments(commands.choices["bench"])
    return parser


def _fail(error: Exception) -> int:
    sys.stdout.flush()
    print(error, file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 for a wrong result, a bad setting or no usable device."""
    arguments = _parser().parse_args(argv)
    try:
        config.check()
    except ValueError as error:
        return _fail(error)
    try:
        return arguments.run(arguments)
    except (VulkanError, torch.OutOfMemoryError) as error:
        return _fail(error)
