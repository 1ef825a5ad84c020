"""Eager mode's fast path: binds a call once per signature, and on later calls only queues its launches.

A signature is the layouts of a call's tensors and the values of its other arguments. A new one is bound by a template
if there is one, and otherwise its kernel is captured. Since a kernel runs so seldom, on placeholder tensors, it can
favour clarity over speed. It must depend on nothing but the signature, and must not change any tensor's metadata. Calls
that need the host, such as fallbacks, run the kernel every time.
"""

from __future__ import annotations

import functools
import marshal
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.execution import capture, precision, templates
from torch_vkops.execution.bound import BoundPlan
from torch_vkops.execution.calls import Kernel
from torch_vkops.plan.operand import VECTOR_BYTES
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import internals, module, placeholders, recycling

# The capacity of each generation of the cache, in units of about 4 KiB. An entry weighs 1 per launch, plus 1 per
# `_PARTS_A_WEIGHT` key items.
_CAPACITY = 8192
_PARTS_A_WEIGHT = 64
_Tensor, _COMPLEX = torch.Tensor, torch.complex64
_NUMBERS = {bool, int, float, complex}
_TENSORS = {_Tensor, torch.nn.Parameter}
_AS_THEY_ARE = {int, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.layout}
_PLAIN = {*_NUMBERS, list, tuple}


class _HostValue(bytes):
    """The value of a 0-dim CPU tensor in a signature. Kernels treat such a tensor as a number."""


_Entry = tuple[BoundPlan, Any, bool, list[int], tuple[Any, ...], Any, recycling.Spares]  # an `EagerCall`, and spares
# The cache has two generations, so that hits need no LRU bookkeeping. When `_calls` is full it replaces `_older`, from
# which a signature that is still in use comes back. An entry is None where the kernel has to run each time.
_calls: dict[tuple[Any, ...], _Entry | None] = {}
_older: dict[tuple[Any, ...], _Entry | None] = {}
_weight = 0


def forget() -> None:
    """Clears the cache and the templates."""
    global _weight
    _calls.clear()
    _older.clear()
    templates.forget()
    _weight = 0


def _forget_users_of(pipelines: Collection[Any]) -> None:
    """Drops the calls and templates that would keep evicted pipelines alive."""
    stale: Callable[[BoundPlan], bool] = operator.methodcaller("uses", pipelines)
    for generation in (_calls, _older):
        for key, call in list(generation.items()):
            if call and stale(call[0]):
                generation.pop(key, None)
    templates.forget(stale)


def _bind_and_cache(
    key: tuple[Any, ...], kernel: Kernel, args: Any, kwargs: Any, traceable: bool, overlap: bool
) -> Any:
    """Returns the entry for a signature that is not in `_calls`, or None.

    A call that cannot be captured is cached without its `_HostValue`s, so that other values do not each try again.
    """
    global _calls, _older, _weight
    any_value = tuple([part for part in key if type(part) is not _HostValue]) if _HostValue in key else key
    if any_value is not key and _calls.get(any_value, False) is None:
        return None
    call: Any = _older.pop(key, False) if _older else False
    if call is False:
        call = templates.bind(kernel, args, kwargs, traceable, overlap)
        call = call and (*call, recycling.spares_for(call.fresh))
    if _weight >= _CAPACITY:
        _calls, _older, _weight = {}, _calls, 0
    _calls[key if call else any_value] = call
    _weight += ((call and len(call[0].launches)) or 1) + len(key) // _PARTS_A_WEIGHT
    if call:
        runtime.context().pipelines.holders.add(_forget_users_of)
    return call


def describe(values: Any, key: list[Any], buffers: list[Buffer], addresses: list[int]) -> None:
    """Appends the signature of `values` to `key`, and each tensor's buffer and address to the other two lists.

    Raises AttributeError for a tensor that has no Vulkan buffer, unless it is a 0-dim CPU tensor.
    """
    for value in values:
        kind = type(value)
        if kind is not _Tensor and kind in _AS_THEY_ARE:  # `is` spares a plain tensor both set lookups
            key.append(value)
        elif kind is _Tensor or kind in _TENSORS or (kind not in _PLAIN and isinstance(value, _Tensor)):
            try:
                buffer = value.untyped_storage().buffer
            except AttributeError:
                if kind is not _Tensor or value.dim() or not value.is_cpu or torch.jit.is_tracing():
                    raise
                key += _HostValue, value.dtype, _HostValue(marshal.dumps(value.item(), 2))
                continue
            buffers.append(buffer)
            dtype = value.dtype
            lazy = value.is_neg() or (dtype is _COMPLEX and value.is_conj())  # see `capture.has_placeholder`
            if offset := value.storage_offset():
                offset *= value.itemsize
                addresses.append(buffer.address + offset)
                key += value.shape, value.stride(), dtype, lazy, offset % VECTOR_BYTES
            else:
                addresses.append(buffer.address)
                key += value.shape, value.stride(), dtype, lazy, 0
        elif kind in _NUMBERS:
            key.append(marshal.dumps(value, 2))  # unlike ==, this tells 1 from 1.0 and 0.0 from -0.0
        elif kind is not list and kind is not tuple:
            key.append(value)
        elif value and type(value[0]) in _NUMBERS:
            key.append(marshal.dumps(value, 2))
        else:
            key.append(len(value))
            describe(value, key, buffers, addresses)


def cached(kernel: Kernel, mutates: bool = False, at_autograd: bool = False, traceable: bool = True) -> Kernel:
    """Wraps a kernel in the signature cache. The kernel must return a tensor, or a tuple or list of tensors.

    With `mutates`, the signature includes how the arguments overlap, and the kernel sees that overlap. With
    `at_autograd`, calls that need a gradient or that a dispatch mode must see bypass the cache. Only a `traceable`
    kernel is ever given symbols.
    """
    state, result, get_context = placeholders.state, recycling.result, runtime.context
    default_dtype, fp32_precision, intercepted = torch.get_default_dtype, precision.current, internals.intercepted

    @internals.untraced
    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        if state.capture is not None or (at_autograd and intercepted(args, kwargs)):
            return kernel(*args, **kwargs)
        parts: list[Any] = [kernel, module.benchmark, default_dtype(), fp32_precision()]
        buffers: list[Buffer] = []
        addresses: list[int] = []
        try:
            describe(args, parts, buffers, addresses)
            if kwargs:
                parts += kwargs
                describe(kwargs.values(), parts, buffers, addresses)
        except (AttributeError, ValueError, RuntimeError):  # on another device, symbolic, lazy, or with no storage
            parts.clear()
        if not parts:
            return kernel(*args, **kwargs)
        overlap = mutates and len(buffers) > 1 and len(set(buffers)) < len(buffers)
        if overlap:
            parts += [(buffers.index(b), address - b.address) for b, address in zip(buffers, addresses, strict=True)]
        call: Any = _calls.get(key := tuple(parts), False)
        if call is False:
            call = _bind_and_cache(key, kernel, args, kwargs, traceable, overlap)
        if call is None:
            return kernel(*args, **kwargs)
        bound, container, in_place, sizes, fresh, outputs, spares = call
        context, first = get_context(), len(buffers)
        with context.lock:
            for nbytes in sizes:
                buffers.append(buffer := context.allocator.reuse(nbytes) or context.allocate(nbytes))
                addresses.append(buffer.address)
            bound.run_locked(context, buffers, addresses)
        if fresh:
            return result(spares, buffer, fresh)
        if in_place:
            return args[0]
        results = capture.results(outputs, sizes, (*args, *kwargs.values()), buffers[first:])
        return container(results) if container else results[0]

    return run
