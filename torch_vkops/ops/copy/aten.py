"""Kernels for copies, casts and fills, both on the device and between the device and others."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.dispatch import fallback
from torch_vkops.dispatch.overlap import is_dense, overlap, refuse_expanded
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution import eager
from torch_vkops.execution.planning import run_plan
from torch_vkops.ops.copy import strided
from torch_vkops.ops.copy.aten_memory import empty
from torch_vkops.plan.operand import FLOATS, MAX_INDEX
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals, tensors, transfer

aten = torch.ops.aten

_PART_ELEMENTS = 1 << 30


def _in_parts(target: torch.Tensor, *sources: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Splits dense tensors of one layout that are too long to index, such as a large storage viewed as bytes.

    Yields (target, *sources) for each part. Any other tensors make a single part.
    """
    each, count = (target, *sources), target.numel()
    long = count > MAX_INDEX and target.nbytes <= runtime.adapter().max_allocation
    if long and is_dense(target) and all(_same_strides(target, source) for source in sources):
        return zip(*(tensor.as_strided((count,), (1,)).split(_PART_ELEMENTS) for tensor in each), strict=True)
    return iter([each])


@eager.cached
def _copy_disjoint(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copies and casts between device tensors of one shape that do not overlap, ignoring their lazy bits."""
    for parts in _in_parts(target, source):
        run_plan(strided.copy, *parts)
    return target


def _lazy_bits(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Returns the flags that mark a view as lazily conjugated or negated."""
    return tensor.is_conj(), tensor.is_neg()


def _same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether copying the raw bytes from one tensor to another of the same shape would copy its values."""
    return _same_strides(a, b) and a.dtype == b.dtype and _lazy_bits(a) == _lazy_bits(b)


def _empty_like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Returns an empty dense tensor on `device`, with the shape, dtype, memory order and lazy bits of `tensor`."""
    result = torch.empty_like(tensor, device=device)
    internals.copy_lazy_bits(result, tensor)
    return result


def _with_lazy_bits_of(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Returns a new tensor with what `target` must hold in memory to have the values of `source`."""
    if source.dtype not in (*FLOATS, torch.complex64):
        raise NoShader(f"no shader resolves a conjugate or negative view of {source.dtype}")
    stored = source.conj() if source.is_conj() else source
    stored = aten._neg_view(stored) if source.is_neg() else stored
    if target.is_conj() != source.is_conj():
        stored = stored.conj_physical() if stored.is_complex() else stored.clone()
    return stored.neg() if target.is_neg() != source.is_neg() else stored


def _copy_on_device(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies between device tensors, which may overlap. A copy that no shader can do goes through the CPU."""
    try:
        if source.is_complex() and not (target.is_complex() or target.dtype == torch.bool):
            torch.empty(1, device="cpu").copy_(torch.ones(1, dtype=source.dtype, device="cpu"))  # PyTorch's warning
        if _lazy_bits(target) != _lazy_bits(source):
            source = _with_lazy_bits_of(target, source)
        elif overlap(target, source):
            source = _dense_copy(source)
        _copy_disjoint(target, source)
    except NoShader as reason:
        fallback.report("aten::copy_", str(reason))
        _upload(target, _host_copy(source))


def _dense_copy(source: torch.Tensor) -> torch.Tensor:
    result = _empty_like(source, source.device)
    _copy_disjoint(result, source)
    return result


def _host_copy(source: torch.Tensor) -> torch.Tensor:
    host = _empty_like(source, "cpu")
    _download(host, source)
    return host


def _upload(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies from another device to ours. As with CUDA, any change of dtype or memory order is done on the CPU."""
    dense = target if is_dense(target) else _empty_like(target, target.device)
    if not (source.is_cpu and _same_bytes(dense, source)):
        source = _empty_like(dense, "cpu").copy_(source)
    transfer.upload(dense, source)
    if dense is not target:
        _copy_disjoint(target, dense)


def _download(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies from our device to another. Any change of dtype or memory order is done after the transfer."""
    source = source if is_dense(source) else _dense_copy(source)
    if target.is_cpu and _same_bytes(target, source):
        transfer.download(target, source)
    else:
        target.copy_(_host_copy(source))


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.size() != target.size():  # not `shape`, which raises for a lazy module's parameters
        source = source.expand(target.shape)
    if target.numel() == 0:
        return
    refuse_expanded(target)
    if not tensors.is_ours(source):
        _upload(target, source)
    elif tensors.is_ours(target):
        _copy_on_device(target, source)
    else:
        _download(target, source)


# Registering `_copy_from` would not work: PyTorch's `copy_` sends Vulkan tensors to its own C++ Vulkan code, which
# stock wheels lack.
@implements(aten.copy_.default)
def copy_(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    with torch.no_grad(), internals.without_subclass_overrides():
        _copy(target, source)
    return target


# PyTorch's kernels for these two make several calls into Python, and cannot be traced. Ours are cached as one call.
@implements(aten.clone.default)
def clone(tensor: torch.Tensor, memory_format: torch.memory_format | None = None) -> torch.Tensor:
    if tensor.is_conj() and tensor.dtype == torch.complex64 and memory_format in (None, torch.preserve_format):
        return tensor.conj().conj_physical()  # one launch, where `copy_` would take two
    return torch.empty_like(tensor, memory_format=memory_format or torch.preserve_format).copy_(tensor)


_stock_to_copy = internals.generic_kernel(aten._to_copy.default)


@implements(aten._to_copy.default)
def _to_copy(tensor: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """Leaves transfers to PyTorch, without `non_blocking`, which would ask the PrivateUse1 device for pinned memory."""
    plain = options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    if plain and options.get("device") in (None, tensor.device):
        memory_format = options.get("memory_format") or torch.preserve_format
        return torch.empty_like(tensor, dtype=options.get("dtype"), memory_format=memory_format).copy_(tensor)
    return _stock_to_copy(tensor, **options)


@implements(aten.fill_.Scalar)
def fill_(target: torch.Tensor, value: Any) -> torch.Tensor:
    element = strided.element_of(value, target.dtype, target.numel())
    if element:
        for (part,) in _in_parts(target):
            run_plan(strided.fill, part, element)
    return target


@implements(aten.fill_.Tensor, cached=False)
def fill_with_tensor(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if value.dim() != 0:
        raise RuntimeError(f"fill_: value must have no dimensions, but has shape {tuple(value.shape)}")
    return copy_(target, value) if tensors.is_ours(value) else target.fill_(value.item())


@implements(aten.scalar_tensor.default)
def scalar_tensor(value: Any, **options: Any) -> torch.Tensor:
    """PyTorch's kernel makes two calls, and `x[...] = number` starts with it."""
    return fill_(empty((), **options), value)


@implements(aten.zero_.default)
def zero_(target: torch.Tensor) -> torch.Tensor:
    return fill_(target, 0)


@implements(aten._local_scalar_dense.default, cached=False)
def item(tensor: torch.Tensor) -> Any:
    return _host_copy(tensor).item()
