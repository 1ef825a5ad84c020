"""Runs work meant for Vulkan on the CPU, and reports that it did."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops import config
from torch_vkops.backend import dispatch, planning, twins, widening
from torch_vkops.backend.registration import DEVICE, NAME, check_device
from torch_vkops.backend.tensors import is_ours, locate
from torch_vkops.errors import FallbackError, FallbackWarning, warn

NO_SHADER = "it has no shader"
counters: dict[int, Counter[str]] = {}  # one for each open profile
_warned: set[str] = set()

# Arguments that torch keeps on the CPU whatever the device of the others.
_HOST_ARGUMENTS = {"indices", "lengths", "batch_sizes", "input_lengths", "target_lengths"}


def _report(name: str, reason: str, once_for: str) -> None:
    planning.refuse(reason.rstrip("."))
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
    return dispatch.map_tensors(lambda t: t.to(DEVICE), function(*dispatch.map_tensors(torch.Tensor.cpu, args)))


def _check_devices(operator: str, name: str, value: Any, written: bool) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            _check_devices(operator, name, item, written)
    elif isinstance(value, torch.device) and value.type == NAME:
        check_device(value)
    elif isinstance(value, torch.Tensor) and not is_ours(value):
        stays_on_host = value.is_cpu and (value.dim() == 0 or name in _HOST_ARGUMENTS)
        if written or not stays_on_host:
            raise RuntimeError(
                f"{operator} expected all tensors on one device, but {name} is on {value.device} "
                f"and others are on {DEVICE}"
            )


def _mirrors(written: list[torch.Tensor], given: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By id, a host copy of each of `given` that shares memory with one of `written`, with its strides and overlaps.

    So the CPU's kernel sees, and may refuse, the same aliasing, and draws random numbers in the same order.
    """
    mirrors: dict[int, torch.Tensor] = {}
    for buffer in {locate(tensor)[0] for tensor in written}:
        sharing = [tensor for tensor in given if tensor.numel() and locate(tensor)[0] is buffer]
        if sharing:
            twin = twins.twin(sharing, "cpu")
            mirrors |= {id(tensor): twin.view_like(tensor) for tensor in sharing}
    return mirrors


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
    twins.copy_back(target, host)


def _to_device(operator: str, result: torch.Tensor) -> torch.Tensor:
    if result.is_quantized or result.is_nested or result.layout != torch.strided:
        kind = "quantized" if result.is_quantized else "nested" if result.is_nested else result.layout
        raise NotImplementedError(f"{operator} gives a {kind} tensor, which {DEVICE} cannot hold. Keep it on the CPU.")
    return result.to(DEVICE)


def _ours_in(values: Any) -> list[torch.Tensor]:
    return [value for value in dispatch.leaves(list(values)) if is_ours(value)]


@dispatch.untraced
def run(operator: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of every operator that has no other."""
    if "c10d" in operator.namespace:  # a collective writes after it has returned, and its schema does not say where
        raise RuntimeError(
            f"torch.distributed cannot send or receive a {DEVICE} tensor ({operator.name()}). "
            "Pass tensor.cpu(), and move the result back."
        )
    return because(NO_SHADER, operator, *args, **kwargs)


@dispatch.untraced
def because(reason: str, operator: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Any operator, by its schema: arguments that it writes are copied back."""
    schema = dispatch.schema(operator)
    named = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | kwargs
    written = dispatch.written_arguments(operator, named)
    for name, value in named.items():
        _check_devices(schema.name, name, value, name in written)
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
        with dispatch.without_autocast():  # the CPU's autocast is not for tensors on our device
            return (operator.overloadpacket if unwrapped else operator)(*positional, **keywords)

    result = widening.call(schema.name, call, hosted, written)
    for target in targets:
        _write_back(target, copies[id(target)])
    originals = {id(copies[id(target)]): target for target in targets}
    return dispatch.map_tensors(
        lambda t: originals[id(t)] if id(t) in originals else _to_device(schema.name, t), result
    )
