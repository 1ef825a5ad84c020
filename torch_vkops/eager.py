"""The short host path: a kernel runs once for each signature, on stand-ins, and after that only its launches do.

So a kernel may be as slow and as layered as is clearest. It must depend on nothing but its arguments' layouts and
scalar values, and change no tensor's metadata. Calls that need the host, such as fallbacks, simply run it each time.
"""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch_vkops import capture, runtime
from torch_vkops.backend import dispatch, module, planning, tensors
from torch_vkops.backend.planning import NeedsHost, Placeholder
from torch_vkops.kernels.operand import VECTOR_BYTES
from torch_vkops.program import Program
from torch_vkops.runtime.allocator import Buffer

_WEIGHT_KEPT = 16384  # of signatures. Each weighs 1 for a launch, about 4 KiB, and more if its key is long
_PARTS_A_WEIGHT = 64
_Tensor = torch.Tensor
_NUMBERS = {bool, int, float, complex}
_PLAIN = {*_NUMBERS, list, tuple, str, type(None)}


class _HostValue(bytes):
    """In a signature, the value of a 0-dim CPU tensor, which kernels take as a number."""


class _Call(NamedTuple):
    """What is kept for a signature."""

    program: Program
    fresh: tuple[tuple[Any, ...], ...]  # for each new tensor, the arguments of `tensors.wrap` after its buffer
    # The result is a tensor (None) or a tuple or list. Its items count through the new tensors and then the arguments.
    container: type | None
    items: tuple[int | None, ...]


_calls: dict[tuple[Any, ...], _Call | None] = {}  # None where the kernel has to run each time
_weight = 0


def forget() -> None:
    global _weight
    _calls.clear()
    _weight = 0


def _learn(key: tuple[Any, ...], plan: Callable[[], _Call | None]) -> _Call | None:
    """A full cache starts again, which unlike an order of use costs a hit nothing."""
    global _weight
    any_value = tuple(part for part in key if type(part) is not _HostValue)
    if _calls.get(any_value, False) is None:  # so that uploads of ever new numbers are not each planned in vain
        return None
    call = plan()
    if _weight >= _WEIGHT_KEPT:
        forget()
    _calls[key if call else any_value] = call
    _weight += max(1, call.program.launches if call else 0) + len(key) // _PARTS_A_WEIGHT
    if call:
        runtime.context().pipelines.holders.add(forget)
    return call


def describe(values: Any, key: list[Any], buffers: list[Buffer], addresses: list[int]) -> None:
    """Adds a signature to `key`, and each tensor to the other lists.

    Raises AttributeError for a tensor that has no buffer of ours, unless it is a number on the CPU.
    """
    for value in values:
        kind = type(value)
        if kind is _Tensor or (kind not in _PLAIN and isinstance(value, _Tensor)):
            try:
                buffer = value.untyped_storage().buffer
            except AttributeError:
                if kind is not _Tensor or value.dim() or not value.is_cpu or torch.jit.is_tracing():
                    raise
                key += _HostValue, value.dtype, _HostValue(marshal.dumps(value.item(), 2))
                continue
            buffers.append(buffer)
            offset = value.storage_offset()
            if offset:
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
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif tensors.is_ours(value):
            yield value


def _stand_ins(value: Any, shared: dict[Buffer, Placeholder] | None) -> Any:
    """With `shared`, they overlap as the tensors do."""
    if isinstance(value, list | tuple):
        return type(value)(_stand_ins(item, shared) for item in value)
    if not tensors.is_ours(value):
        return value
    if shared is None:
        return capture.stand_in_for(value)
    buffer = tensors.locate(value)[0]
    placeholder = shared.setdefault(buffer, Placeholder(buffer.nbytes))
    layout = value.shape, value.stride(), value.dtype, int(value.storage_offset())
    return tensors.wrap(placeholder, buffer.nbytes, *layout)


def _plan(kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], overlap: bool) -> _Call | None:
    if torch.jit.is_tracing():  # it has to see the kernel's calls. Its shapes are tensors, so it never finds a plan
        return None
    # A stand-in is never a lazy view, and a signature does not say whether a complex tensor is one.
    if any(tensor.is_neg() or tensor.is_complex() for tensor in _tensors_in((args, tuple(kwargs.values())))):
        return None
    shared: dict[Buffer, Placeholder] | None = {} if overlap else None
    args, kwargs = _stand_ins(args, shared), {name: _stand_ins(value, shared) for name, value in kwargs.items()}
    given = [tensors.locate(tensor) for tensor in _tensors_in((args, tuple(kwargs.values())))]
    collected = capture.Capture(given, given, bool(module.benchmark))
    try:
        with planning.collecting(collected):
            result = kernel(*args, **kwargs)
    except NeedsHost:
        return None
    container = None if isinstance(result, _Tensor) else list if isinstance(result, list) else tuple
    results = list(result) if container else [result]
    positions = {id(value): index for index, value in enumerate((*args, *kwargs.values()))}
    new = [tensor for tensor in results if tensor is not None and id(tensor) not in positions]
    if not all(tensors.is_ours(tensor) for tensor in results if tensor is not None):
        return None
    placeholders: list[Any] = [tensors.locate(tensor)[0] for tensor in new]
    if len(set(placeholders).difference(placeholder for placeholder, _ in given)) < len(placeholders):
        return None  # a result is a view of an argument or of another result
    indices = {id(tensor): index for index, tensor in enumerate(new)} | {k: len(new) + i for k, i in positions.items()}
    return _Call(
        Program(collected.finish(placeholders)),
        tuple(
            (p.nbytes, t.size(), t.stride(), t.dtype, t.storage_offset())
            for p, t in zip(placeholders, new, strict=True)
        ),
        container,
        tuple(None if tensor is None else indices[id(tensor)] for tensor in results),
    )


def cached(kernel: Callable[..., Any], mutates: bool = False, at_autograd: bool = False) -> Callable[..., Any]:
    """`kernel` returns a tensor, or a tuple or list of tensors. If it `mutates`, it sees which arguments overlap.

    `at_autograd`, it also runs each time that a gradient is wanted or a dispatch mode is waiting below.
    """
    state, default_dtype, wrap, intercepted = (
        planning.state,
        torch.get_default_dtype,
        tensors.wrap,
        dispatch.intercepted,
    )

    @dispatch.untraced
    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        if state.scope is not None or (at_autograd and intercepted(args, kwargs)):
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
            call = _learn(key, functools.partial(_plan, kernel, args, kwargs, overlap))
        if call is None:
            return kernel(*args, **kwargs)
        program, fresh, container, items = call
        made = []
        context = runtime.context()
        with context.lock:
            for layout in fresh:
                buffer = context.allocate(layout[0])
                buffers.append(buffer)
                addresses.append(buffer.address)
                made.append(wrap(buffer, *layout))
            program.launch_locked(context, buffers, addresses)
        if container is None:
            return made[0] if made else (*args, *kwargs.values())[items[0]]
        made += *args, *kwargs.values()
        return container([None if item is None else made[item] for item in items])

    return run
