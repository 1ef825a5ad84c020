"""Runs one of our operators on CPU tensors, with one upload of them all and no Vulkan tensor for any."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.execution import precision, templates
from torch_vkops.execution.bound import Layout
from torch_vkops.execution.calls import EagerCall
from torch_vkops.torch_device import internals, module, tensors, transfer

_CALLS_KEPT = 1024
_PLAIN = torch.Tensor, numbers.Number, str, torch.dtype, type(None)  # a signature may not tell other values apart
_calls: dict[tuple[Any, ...], EagerCall | None] = {}  # cleared when it is full


def forget(evicted: Collection[Any] = ()) -> None:
    _calls.clear()


def _bind(operator: internals.Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> EagerCall | None:
    if not all(isinstance(leaf, _PLAIN) for leaf in internals.leaves((args, kwargs))):
        return None
    layouts = tuple([Layout(a.shape, a.stride(), a.dtype) if isinstance(a, torch.Tensor) else a for a in args])
    runtime.context().pipelines.holders.add(forget)
    with internals.below_autograd():
        return templates.bind(operator, layouts, kwargs)


def run(operator: internals.Overload, args: Sequence[Any], kwargs: dict[str, Any], signature: Any) -> Any:
    """Queues the upload and the launches, and returns the result on the device, or None if the call cannot be bound.

    The call must be valid, and `transfer.can_upload_together` must hold. `signature` stands for all but its data.
    """
    args = [transfer.dense(a) if isinstance(a, torch.Tensor) else a for a in args]
    call: Any = _calls.get(key := (signature, module.benchmark, torch.get_default_dtype(), precision.current()), False)
    if call is False:
        if len(_calls) >= _CALLS_KEPT:
            forget()
        call = _calls[key] = _bind(operator, args, kwargs)
    if not (call and call.fresh):
        return None
    inputs, offsets = transfer.upload_together([a for a in args if isinstance(a, torch.Tensor)])
    result = tensors.allocate(call.sizes[0])
    call.bound.run([*[(inputs, offset) for offset in offsets], (result, 0)])
    return tensors.wrap(result, *call.fresh)
