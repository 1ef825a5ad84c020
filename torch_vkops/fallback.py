"""Runs work meant for Vulkan on the CPU, and reports that it did."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops import config
from torch_vkops.backend import dispatch, planning
from torch_vkops.backend.registration import DEVICE, NAME, check_device
from torch_vkops.backend.tensors import is_ours
from torch_vkops.errors import FallbackError, FallbackWarning, warn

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


def _to_host(value: Any, originals: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """Notes in `originals` each copy that it makes, with the tensor that it is of."""
    if isinstance(value, list | tuple):
        return [_to_host(item, originals) for item in value]
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not is_ours(value):
        return value
    host = value.cpu()
    originals[id(host)] = (host, value)
    return host


@dispatch.untraced
def run(operator: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of every operator that has no other."""
    return because("it has no shader", operator, *args, **kwargs)


@dispatch.untraced
def because(reason: str, operator: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Any operator, by its schema: arguments that it writes are copied back."""
    schema = dispatch.schema(operator)
    named = dict(zip((parameter.name for parameter in schema.arguments), args, strict=False)) | kwargs
    written = {p.name for p in schema.arguments if p.alias_info and p.alias_info.is_write}
    if "batch_norm" in schema.name and named.get("training"):
        written |= {"running_mean", "running_var"}  # its schema does not admit to this
    for name, value in named.items():
        _check_devices(schema.name, name, value, name in written)
    report(schema.name, reason)
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    hosted = {name: _to_host(value, originals if name in written else {}) for name, value in named.items()}
    # torch unwraps a number that stands for a tensor on its way here, and only overload resolution takes it back.
    unwrapped = any(
        isinstance(p.type, torch.TensorType) and isinstance(named.get(p.name), int | float | complex)
        for p in schema.arguments
    )
    values = list(hosted.values())
    call = operator.overloadpacket if unwrapped else operator
    with dispatch.without_autocast():  # the CPU's autocast is not for tensors on our device
        result = call(*values[: len(args)], **{name: hosted[name] for name in kwargs})
    for host, original in originals.values():
        if original.shape != host.shape:
            original.resize_(host.shape).as_strided_(host.shape, host.stride())
        original.copy_(host)

    def to_device(value: torch.Tensor) -> torch.Tensor:
        if value.is_quantized:  # moving one would come back here, to allocate it
            raise NotImplementedError(f"{schema.name} gives a quantized tensor, which {DEVICE} cannot hold")
        return originals[id(value)][1] if id(value) in originals else value.to(DEVICE)

    return dispatch.map_tensors(to_device, result)
