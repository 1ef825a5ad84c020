"""Eager mode's fast path: captures a kernel once per signature, and on later calls only queues its launches.

A signature is the layouts of a call's tensors and the values of its other arguments. Since a kernel runs once per
signature, on placeholder tensors, it can favour clarity over speed. It must depend on nothing but the signature, and
must not change any tensor's metadata. Calls that need the host, such as fallbacks, run the kernel every time.
"""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch_vkops import runtime
from torch_vkops.execution import capture
from torch_vkops.execution.bound import BoundPlan
from torch_vkops.plan.operand import VECTOR_BYTES
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import internals, module, placeholders, tensors
from torch_vkops.torch_device.placeholders import PlaceholderBuffer

# The cache's capacity, in units of about 4 KiB. An entry weighs 1 per launch, plus 1 per `_PARTS_A_WEIGHT` key items.
_CAPACITY = 16384
_PARTS_A_WEIGHT = 64
_Tensor = torch.Tensor
_NUMBERS = {bool, int, float, complex}
_TENSORS = {_Tensor, torch.nn.Parameter}
_PLAIN = {*_NUMBERS, list, tuple, str, type(None)}


class _HostValue(bytes):
    """The value of a 0-dim CPU tensor in a signature. Kernels treat such a tensor as a number."""


class _CachedCall(NamedTuple):
    """The cache entry for one signature."""

    bound: BoundPlan
    captured: capture.Captured
    container: type | None  # list or tuple, or None if the kernel returns a single tensor
    fresh: tuple[Any, ...]  # if the only result is a new tensor, the arguments of `tensors.wrap` after the buffer
    in_place: bool  # whether the only result is the first argument


_calls: dict[tuple[Any, ...], _CachedCall | None] = {}  # None where the kernel has to run each time
_weight = 0


def forget() -> None:
    """Clears the cache."""
    global _weight
    _calls.clear()
    _weight = 0


def _plan_and_cache(key: tuple[Any, ...], plan: Callable[[], _CachedCall | None]) -> _CachedCall | None:
    """Plans a call and caches it. A full cache is cleared, so that hits need no LRU bookkeeping.

    A call that cannot be captured is cached without its `_HostValue`s, so that other values do not each try again.
    """
    global _weight
    any_value = tuple(part for part in key if type(part) is not _HostValue)
    if _calls.get(any_value, False) is None:
        return None
    call = plan()
    if _weight >= _CAPACITY:
        forget()
    _calls[key if call else any_value] = call
    _weight += max(1, call.bound.launches if call else 0) + len(key) // _PARTS_A_WEIGHT
    if call:
        runtime.context().pipelines.holders.add(forget)
    return call


def describe(values: Any, key: list[Any], buffers: list[Buffer], addresses: list[int]) -> None:
    """Appends the signature of `values` to `key`, and each tensor's buffer and address to the other two lists.

    Raises AttributeError for a tensor that has no Vulkan buffer, unless it is a 0-dim CPU tensor.
    """
    for value in values:
        kind = type(value)
        if kind in _TENSORS or (kind not in _PLAIN and isinstance(value, _Tensor)):
            try:
                buffer = value.untyped_storage().buffer
            except AttributeError:
                if kind is not _Tensor or value.dim() or not value.is_cpu or torch.jit.is_tracing():
                    raise
                key += _HostValue, value.dtype, _HostValue(marshal.dumps(value.item(), 2))
                continue
            buffers.append(buffer)
            if offset := value.storage_offset():
                offset *= value.itemsize
                addresses.append(buffer.address + offset)
                key += value.shape, value.stride(), value.dtype, value.is_neg(), offset % VECTOR_BYTES
            else:
                addresses.append(buffer.address)
                key += value.shape, value.stride(), value.dtype, value.is_neg(), 0
        elif kind in _NUMBERS:
            key.append(marshal.dumps(value, 2))  # unlike ==, this tells 1 from 1.0 and 0.0 from -0.0
        elif kind is not list and kind is not tuple:
            key.append(value)
        elif value and type(value[0]) in _NUMBERS:
            key.append(marshal.dumps(value, 2))
        else:
            key.append(len(value))
            describe(value, key, buffers, addresses)


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """Yields the Vulkan tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif tensors.is_ours(value):
            yield value


def _placeholders(value: Any, shared: dict[Buffer, PlaceholderBuffer] | None) -> Any:
    """Replaces the Vulkan tensors in `value` with placeholder tensors.

    With `shared`, tensors that share a buffer get placeholder tensors that overlap in the same way.
    """
    if isinstance(value, list | tuple):
        return type(value)(_placeholders(item, shared) for item in value)
    if not tensors.is_ours(value):
        return value
    if shared is None:
        return capture.placeholder_for(value)
    buffer = tensors.locate(value)[0]
    placeholder = shared.setdefault(buffer, PlaceholderBuffer(buffer.nbytes))
    layout = value.shape, value.stride(), value.dtype, int(value.storage_offset())
    return tensors.wrap(placeholder, buffer.nbytes, *layout)


def _plan(
    kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], overlap: bool
) -> _CachedCall | None:
    """Captures and binds one call of a kernel. Returns None if the call cannot be captured."""
    if torch.jit.is_tracing():  # the tracer must see the kernel's calls. Its sizes are tensors, so it never gets a hit
        return None
    # A placeholder tensor is never lazily negated or conjugated, and a signature does not record conjugation.
    if any(tensor.is_neg() or tensor.is_complex() for tensor in _tensors_in((args, tuple(kwargs.values())))):
        return None
    shared: dict[Buffer, PlaceholderBuffer] | None = {} if overlap else None
    args, kwargs = _placeholders(args, shared), {name: _placeholders(value, shared) for name, value in kwargs.items()}
    given, container = list(_tensors_in(arguments := (*args, *kwargs.values()))), None

    def call() -> list[Any]:
        nonlocal container
        result = kernel(*args, **kwargs)
        container = None if isinstance(result, _Tensor) else list if isinstance(result, list) else tuple
        return list(result) if container else [result]

    captured = capture.capture(call, arguments, given, len(given), bool(module.benchmark))
    if captured is None:
        return None
    fresh: tuple[Any, ...] = ()
    if container is None and captured.sizes and (output := captured.outputs[0]) and output.layout:
        fresh = (*captured.sizes, *output.layout, output.offset // output.layout[2].itemsize)
    in_place = container is None and bool(args) and captured.outputs == [capture.Output(0, None, 0)]
    return _CachedCall(BoundPlan(captured.plan), captured, container, fresh, in_place)


def cached(kernel: Callable[..., Any], mutates: bool = False, at_autograd: bool = False) -> Callable[..., Any]:
    """Wraps a kernel in the signature cache. The kernel must return a tensor, or a tuple or list of tensors.

    With `mutates`, the signature includes how the arguments overlap, and the kernel sees that overlap. With
    `at_autograd`, calls that need a gradient or that a dispatch mode must see bypass the cache.
    """
    state, wrap = placeholders.state, tensors.wrap
    default_dtype, intercepted = torch.get_default_dtype, internals.intercepted

    @internals.untraced
    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        if state.capture is not None or (at_autograd and intercepted(args, kwargs)):
            return kernel(*args, **kwargs)
        parts: list[Any] = [kernel, module.benchmark, default_dtype()]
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
            call = _plan_and_cache(key, functools.partial(_plan, kernel, args, kwargs, overlap))
        if call is None:
            return kernel(*args, **kwargs)
        bound, captured, container, fresh, in_place = call
        context, first = runtime.context(), len(buffers)
        with context.lock:
            for nbytes in captured.sizes:
                buffers.append(buffer := context.allocator.reuse(nbytes) or context.allocate(nbytes))
                addresses.append(buffer.address)
            bound.run_locked(context, buffers, addresses)
        if fresh:
            return wrap(buffer, *fresh)
        if in_place:
            return args[0]
        results = captured.results((*args, *kwargs.values()), buffers[first:])
        return container(results) if container else results[0]

    return run
