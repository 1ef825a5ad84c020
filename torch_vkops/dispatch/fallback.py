"""Runs work meant for Vulkan on the CPU, and reports that it did."""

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
counters: dict[int, Counter[str]] = {}  # one for each open profile
_warned: set[str] = set()

# Arguments that torch keeps on the CPU whatever the device of the others.
_HOST_ARGUMENTS = {"indices", "lengths", "batch_sizes", "input_lengths", "target_lengths"}


def _report(name: str, reason: str, once_for: str) -> None:
    placeholders.needs_host(reason.rstrip("."))
    policy = config.fallback()
    if policy == "error":
        raise FallbackError(f"VKOPS_FALLBACK is 'error', and {name} would run on the CPU: {reason}")
    for counter in list(counters.values()):
        counter[name] += 1
    if policy == "warn" and once_for not in _warned:
        _warned.add(once_for)
        message = f"{name} runs on the CPU: {reason}\nVKOPS_FALLBACK=allow silences this, and =error forbids it."
        warn(message, FallbackWarning)


def report(name: str, reason: str) -> None:
    """Call before the work is done: it raises if `VKOPS_FALLBACK` is `error`."""
    _report(name, f"{reason}.", once_for=name)


def report_no_device(name: str, reason: str) -> None:
    """As `report`, with one warning for all operators."""
    _report(name, reason, once_for="")


def on_cpu(name: str, reason: str, function: Callable[..., Any], *args: Any) -> Any:
    """For a function that writes to none of its arguments."""
    report(name, reason)
    return internals.map_tensors(lambda t: t.to(DEVICE), function(*internals.map_tensors(torch.Tensor.cpu, args)))


def _check_devices(operator: str, named: dict[str, Any], written: set[str]) -> None:
    """Refuses tensors on other devices, except those that torch takes from the CPU."""
    for value in named.values():
        if isinstance(value, torch.device) and value.type == NAME:
            check_device(value)

    def checked(name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        on_host = tensor.is_cpu and name not in written and (tensor.dim() == 0 or name in _HOST_ARGUMENTS)
        return None if on_host else tensor

    tensors = {name: internals.map_tensors(functools.partial(checked, name), value) for name, value in named.items()}
    checks.same_device(operator, **tensors)


def _mirrors(written: list[torch.Tensor], given: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By id, a host copy of each of `given` that shares memory with one of `written`, with its strides and overlaps.

    So the CPU's kernel sees, and may refuse, the same aliasing, and draws random numbers in the same order.
    """
    copies: dict[int, torch.Tensor] = {}
    for buffer in {locate(tensor)[0] for tensor in written}:
        sharing = [tensor for tensor in given if tensor.numel() and locate(tensor)[0] is buffer]
        if sharing:
            mirror = mirrors.mirror(sharing, "cpu")
            copies |= {id(tensor): mirror.view_like(tensor) for tensor in sharing}
    return copies


def _to_host(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    """Takes the copy of a tensor from `copies`, by id, or adds it."""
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
    if target.shape != host.shape:
        target.set_(target.untyped_storage(), target.storage_offset(), host.shape, host.stride())
    mirrors.copy_back(target, host)


def _to_device(operator: str, result: torch.Tensor) -> torch.Tensor:
    if result.is_quantized or result.is_nested or result.layout != torch.strided:
        kind = "quantized" if result.is_quantized else "nested" if result.is_nested else result.layout
        raise NotImplementedError(f"{operator} gives a {kind} tensor, which {DEVICE} cannot hold. Keep it on the CPU.")
    return result.to(DEVICE)


def _ours_in(values: Any) -> list[torch.Tensor]:
    return [value for value in internals.leaves(list(values)) if is_ours(value)]


@internals.untraced
def run(operator: internals.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of every operator that has no other."""
    if "c10d" in operator.namespace:  # a collective writes after it has returned, and its schema does not say where
        raise RuntimeError(
            f"torch.distributed cannot send or receive a {DEVICE} tensor ({operator.name()}). "
            "Pass tensor.cpu(), and move the result back."
        )
    return because(NO_SHADER, operator, *args, **kwargs)


@internals.untraced
def because(reason: str, operator: internals.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Any operator, by its schema: arguments that it writes are copied back."""
    schema = internals.schema(operator)
    named = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | kwargs
    written = internals.written_arguments(operator, named)
    _check_devices(schema.name, named, written)
    report(schema.name, reason)
    targets = _ours_in(value for name, value in named.items() if name in written)
    copies = _mirrors(targets, _ours_in(named.values()))
    hosted = {name: _to_host(value, copies) for name, value in named.items()}
    # torch unwraps a number that stands for a tensor on its way here, and only overload resolution takes it back.
    unwrapped = any(
        isinstance(p.type, torch.TensorType) and isinstance(named.get(p.name), int | float | complex)
        for p in schema.arguments
    )

    def call(given: dict[str, Any]) -> Any:
        positional, keywords = list(given.values())[: len(args)], {name: given[name] for name in kwargs}
        with internals.without_autocast():  # the CPU's autocast is not for tensors on our device
            return (operator.overloadpacket if unwrapped else operator)(*positional, **keywords)

    result = widening.call(schema.name, call, hosted, written)
    for target in targets:
        _write_back(target, copies[id(target)])
    originals = {id(copies[id(target)]): target for target in targets}
    return internals.map_tensors(
        lambda t: originals[id(t)] if id(t) in originals else _to_device(schema.name, t), result
    )


_everything_else, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything_else.fallback(run, KEY)
# torch's kernel for this one serves every device, and refuses ours.
_aten.impl("mode.values", functools.partial(run, torch.ops.aten.mode.values), KEY)
