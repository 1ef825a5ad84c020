"""The CPU fallback: runs operators that have no shader on the CPU, and reports that as `VKOPS_FALLBACK` says."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops import config
from torch_vkops.dispatch import checks, widening
from torch_vkops.errors import FallbackError, FallbackWarning, warn
from torch_vkops.torch_device import internals, mirrors, placeholders
from torch_vkops.torch_device.registration import DEVICE, KEY, NAME, check_device
from torch_vkops.torch_device.tensors import is_ours, locate

NO_SHADER = "it has no shader"
counters: dict[int, Counter[str]] = {}  # fallbacks by operator name: one counter for each active profile
_warned: set[str] = set()

# Arguments that PyTorch accepts on the CPU even when the other arguments are on a device.
_HOST_ARGUMENTS = {"indices", "lengths", "batch_sizes", "input_lengths", "target_lengths"}


def _report(name: str, reason: str, warning_key: str) -> None:
    """Raises, or counts the fallback and warns once for each `warning_key`. During a capture it raises `NeedsHost`."""
    placeholders.needs_host(reason.rstrip("."))
    policy = config.fallback()
    if policy == "error":
        raise FallbackError(f"VKOPS_FALLBACK is 'error', and {name} would run on the CPU: {reason}")
    for counter in list(counters.values()):
        counter[name] += 1
    if policy == "warn" and warning_key not in _warned:
        _warned.add(warning_key)
        message = f"{name} runs on the CPU: {reason}\nVKOPS_FALLBACK=allow silences this, and =error forbids it."
        warn(message, FallbackWarning)


def report(name: str, reason: str) -> None:
    """Reports that `name` falls back to the CPU. Call it before doing the work: it raises if that is forbidden."""
    _report(name, f"{reason}.", warning_key=name)


def report_no_device(name: str, reason: str) -> None:
    """Reports a fallback that happens because there is no Vulkan device. All such fallbacks share one warning."""
    _report(name, reason, warning_key="")


def on_cpu(name: str, reason: str, function: Callable[..., Any], *args: Any) -> Any:
    """Reports a fallback, calls `function` on CPU copies of `args`, and moves the results to the device.

    `function` must not write to its arguments, since they are not copied back.
    """
    report(name, reason)
    return internals.map_tensors(lambda t: t.to(DEVICE), function(*internals.map_tensors(torch.Tensor.cpu, args)))


def _check_devices(operator: str, named: dict[str, Any], written: set[str]) -> None:
    """Raises if the arguments mix devices. Like PyTorch, it allows 0-dim CPU inputs and CPU `_HOST_ARGUMENTS`."""
    for value in named.values():
        if isinstance(value, torch.device) and value.type == NAME:
            check_device(value)

    def checked(name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        on_host = tensor.is_cpu and name not in written and (tensor.dim() == 0 or name in _HOST_ARGUMENTS)
        return None if on_host else tensor

    tensors = {name: internals.map_tensors(functools.partial(checked, name), value) for name, value in named.items()}
    checks.same_device(operator, **tensors)


def _mirror_written(written: list[torch.Tensor], given: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns a CPU mirror of each tensor in `given` that shares memory with one in `written`, by the tensor's id.

    The mirrors keep the tensors' strides and overlaps. The CPU kernel therefore sees (and may reject) the same
    aliasing, and draws random numbers in the same order.
    """
    copies: dict[int, torch.Tensor] = {}
    for buffer in {locate(tensor)[0] for tensor in written}:
        sharing = [tensor for tensor in given if tensor.numel() and locate(tensor)[0] is buffer]
        if sharing:
            mirror = mirrors.mirror(sharing, "cpu")
            copies |= {id(tensor): mirror.view_like(tensor) for tensor in sharing}
    return copies


def _to_host(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    """Moves an argument to the CPU. `copies` caches the CPU copy of each tensor by the tensor's id."""
    if isinstance(value, list | tuple):
        return [_to_host(item, copies) for item in value]
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not is_ours(value):
        return value
    if id(value) not in copies:
        copies[id(value)] = value.cpu()
    return copies[id(value)]


def _write_back(target: torch.Tensor, host: torch.Tensor) -> None:
    """Copies `host` into `target`, after resizing `target` if the CPU kernel resized `host`."""
    if target.shape != host.shape:
        target.set_(target.untyped_storage(), target.storage_offset(), host.shape, host.stride())
    mirrors.copy_back(target, host)


def _to_device(operator: str, result: torch.Tensor) -> torch.Tensor:
    if result.is_quantized or result.is_nested or result.layout != torch.strided:
        kind = "quantized" if result.is_quantized else "nested" if result.is_nested else result.layout
        raise NotImplementedError(f"{operator} gives a {kind} tensor, which {DEVICE} cannot hold. Keep it on the CPU.")
    return result.to(DEVICE)


def _ours_in(values: Any) -> list[torch.Tensor]:
    """Returns the tensors among the nested `values` that are on our device."""
    return [value for value in internals.leaves(list(values)) if is_ours(value)]


@internals.untraced
def run(operator: internals.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `operator` on the CPU. This is the fallback kernel for all operators that have no kernel of their own."""
    if "c10d" in operator.namespace:  # collectives write asynchronously, and their schemas do not say to what
        raise RuntimeError(
            f"torch.distributed cannot send or receive a {DEVICE} tensor ({operator.name()}). "
            "Pass tensor.cpu(), and move the result back."
        )
    if internals.is_only_for_cuda(operator):
        raise NotImplementedError(
            f"{operator.name()} has a kernel only for CUDA, so it can run neither on {DEVICE} nor on the CPU. "
            "Use the program's or the library's plain PyTorch path."
        )
    return run_with_reason(NO_SHADER, operator, *args, **kwargs)


@internals.untraced
def run_with_reason(reason: str, operator: internals.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs any operator on the CPU, and reports `reason`. The arguments that the operator writes are copied back."""
    schema = internals.schema(operator)
    named = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | kwargs
    written = internals.written_arguments(operator, named)
    _check_devices(schema.name, named, written)
    report(schema.name, reason)
    targets = _ours_in(value for name, value in named.items() if name in written)
    copies = _mirror_written(targets, _ours_in(named.values()))
    on_host = {name: _to_host(value, copies) for name, value in named.items()}
    # In `x + 1`, PyTorch wraps the number in a tensor, and unwraps it again before it calls a Python kernel. The
    # overload rejects a number for a Tensor argument, so such a call has to go through overload resolution again.
    unwrapped = any(
        isinstance(p.type, torch.TensorType) and isinstance(named.get(p.name), int | float | complex)
        for p in schema.arguments
    )

    def call(given: dict[str, Any]) -> Any:
        positional, keywords = list(given.values())[: len(args)], {name: given[name] for name in kwargs}
        with internals.without_autocast():  # CPU autocast must not affect tensors that came from our device
            return (operator.overloadpacket if unwrapped else operator)(*positional, **keywords)

    result = widening.call(schema.name, call, on_host, written)
    for target in targets:
        _write_back(target, copies[id(target)])
    originals = {id(copies[id(target)]): target for target in targets}
    return internals.map_tensors(
        lambda t: originals[id(t)] if id(t) in originals else _to_device(schema.name, t), result
    )


_everything_else, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything_else.fallback(run, KEY)
# `mode.values` never reaches the fallback by itself: PyTorch has one kernel for all devices, which rejects ours.
_aten.impl("mode.values", functools.partial(run, torch.ops.aten.mode.values), KEY)
