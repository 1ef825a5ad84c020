"""Points `torch.cuda` and `torch.accelerator` at `torch.vulkan`."""

import contextlib
import dataclasses
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.dispatch import fallback
from torch_vkops.errors import NoDeviceError
from torch_vkops.integrations.cuda.arguments import translated, with_device_first
from torch_vkops.torch_device import module
from torch_vkops.torch_device.patches.replacing import replace_builtin
from torch_vkops.torch_device.registration import NAME

# The compute capability that we report. It has fp16, but libraries find it too old for Triton and FlashAttention.
_CAPABILITY = 6, 0
# Functions that `torch.vulkan` has under the same name, and that take a device first.
_MEMORY = """
    max_memory_allocated max_memory_reserved memory_allocated memory_reserved memory_stats reset_peak_memory_stats
""".split()  # noqa: SIM905
_WITH_A_DEVICE = [*_MEMORY, "synchronize"]
_WITHOUT_EFFECT = """
    init ipc_collect reset_accumulated_memory_stats set_per_process_memory_fraction set_stream set_sync_debug_mode
""".split()  # noqa: SIM905


@torch.compiler.assume_constant_result
def _is_available() -> bool:
    """Reports the lack of a device, since the program will then go on with the CPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # which is how programs ask for the CPU
        return False
    try:
        runtime.adapter()
    except NoDeviceError as error:
        fallback.report_no_device("a program that asks for CUDA", str(error))
        return False
    return True


def _properties(device: Any = None) -> Any:
    ours = dataclasses.asdict(module.get_device_properties(translated(device)))
    units = runtime.adapter().limits.compute_units
    return types.SimpleNamespace(**ours, major=_CAPABILITY[0], minor=_CAPABILITY[1], multi_processor_count=units)


def _summary(device: Any = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {nbytes:,}" for name, nbytes in module.memory_stats(translated(device)).items())


def _set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    """Ignores a state that was saved from CUDA. The checkpoint's state for the CPU covers our device too."""
    if new_state.numel() == torch.get_rng_state().numel():
        module.set_rng_state(new_state, translated(device))


def _taking_a_device(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: with_device_first(function, *args, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _CudaDevice(module.device):
    def __init__(self, device: Any) -> None:
        super().__init__(translated(device))


class _CudaStream(module.Stream):
    def __new__(cls, device: Any = None, priority: int = 0) -> Any:
        return super().__new__(cls, translated(device), priority)


_SHARED: dict[str, Callable[..., Any]] = {
    "current_stream": lambda device=None: _CudaStream(device),
    "device_count": lambda: int(_is_available()),
    "empty_cache": module.empty_cache,
    "is_available": _is_available,
    **{name: _taking_a_device(getattr(module, name)) for name in _WITH_A_DEVICE},
}
CUDA_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **dict.fromkeys(_WITHOUT_EFFECT, _nothing),
    **{name: getattr(module, name) for name in ("current_device", "is_bf16_supported", "is_initialized", "stream")},
    **{name: _taking_a_device(getattr(module, name)) for name in ("get_device_name", "get_rng_state", "mem_get_info")},
    "default_stream": _SHARED["current_stream"],
    "get_arch_list": list,
    "get_device_capability": lambda device=None: _CAPABILITY,
    "get_device_properties": _properties,
    "get_rng_state_all": lambda: [module.get_rng_state()],
    "initial_seed": torch.initial_seed,
    "is_current_stream_capturing": lambda: False,
    "is_tf32_supported": lambda: False,
    "manual_seed": module.manual_seed,
    "manual_seed_all": module.manual_seed,
    "max_memory_cached": _SHARED["max_memory_reserved"],
    "memory_cached": _SHARED["memory_reserved"],
    "memory_summary": _summary,
    "reset_max_memory_allocated": _SHARED["reset_peak_memory_stats"],
    "reset_max_memory_cached": _SHARED["reset_peak_memory_stats"],
    "seed": torch.default_generator.seed,
    "seed_all": torch.default_generator.seed,
    "set_device": _taking_a_device(module.set_device),
    "set_rng_state": _set_rng_state,
    "set_rng_state_all": lambda new_states: _set_rng_state(next(iter(new_states))),
}
_ACCELERATOR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **dict.fromkeys(("empty_host_cache", "reset_accumulated_memory_stats", "set_stream"), _nothing),
    "current_accelerator": lambda check_available=False: (
        None if check_available and not _is_available() else torch.device(NAME)
    ),
    "current_device_idx": module.current_device,
    "current_device_index": module.current_device,
    "get_memory_info": CUDA_FUNCTIONS["mem_get_info"],
    "set_device_idx": CUDA_FUNCTIONS["set_device"],
    "set_device_index": CUDA_FUNCTIONS["set_device"],
}


def replace_all(functions: dict[str, Callable[..., Any]], *owners: Any) -> None:
    """Replaces each function in those of `owners` that have it."""
    for owner in owners:
        for name in functions.keys() & vars(owner).keys():
            replace_builtin(owner, name, lambda stock, *args, _ours=functions[name], **kwargs: _ours(*args, **kwargs))


def apply() -> None:
    cuda: Any = torch.cuda
    replace_all(CUDA_FUNCTIONS, cuda, cuda.memory, cuda.random)
    replace_all(_ACCELERATOR_FUNCTIONS, torch.accelerator, torch.accelerator.memory)
    replace_all(dict.fromkeys(("mark", "range_end", "range_pop", "range_push", "range_start"), _nothing), cuda.nvtx)
    replace_all(dict.fromkeys(("start", "stop"), _nothing), cuda.profiler)
    replace_builtin(torch._C, "_get_accelerator", lambda stock, *_, **__: torch.device(NAME))
    cuda.Event, cuda.Stream, cuda.default_generators = module.Event, _CudaStream, (torch.default_generator,)
    cuda.device = torch.accelerator.device_index = _CudaDevice  # type: ignore[assignment, misc]
    cuda.device_of = cuda.StreamContext = contextlib.nullcontext
    cuda.streams.Event, cuda.streams.Stream = cuda.Event, cuda.Stream
