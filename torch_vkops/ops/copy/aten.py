"""Copies, casts and fills: on the device, and between it and other devices."""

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
from torch_vkops.plan.operand import MAX_INDEX
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals, tensors, transfer

aten = torch.ops.aten

_PART = 1 << 30


def _in_parts(target: torch.Tensor, *sources: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Cuts up dense tensors of one layout that are too long to index, as the bytes of a large storage are."""
    each, count = (target, *sources), target.numel()
    long = count > MAX_INDEX and target.nbytes <= runtime.adapter().max_allocation
    if long and is_dense(target) and all(_same_strides(target, source) for source in sources):
        return zip(*(tensor.as_strided((count,), (1,)).split(_PART) for tensor in each), strict=True)
    return iter([each])


@eager.cached
def _copy_apart(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copies bytes, whatever the lazy bits, between tensors of one shape that do not overlap."""
    for parts in _in_parts(target, source):
        run_plan(strided.copy, *parts)
    return target


def _lazy_bits(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.is_conj(), tensor.is_neg()


def _same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether equal values have equal bytes at equal offsets, in two tensors of one shape."""
    return _same_strides(a, b) and a.dtype == b.dtype and _lazy_bits(a) == _lazy_bits(b)


def _like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """A dense tensor that is otherwise as like `tensor` as can be."""
    result = torch.empty_like(tensor, device=device)
    internals.copy_lazy_bits(result, tensor)
    return result


def _within(target: torch.Tensor, source: torch.Tensor) -> None:
    try:
        if _lazy_bits(target) != _lazy_bits(source):
            raise NoShader("no shader resolves a conjugate or negative view")
        if overlap(target, source):
            source = _dense_copy(source)
        _copy_apart(target, source)
    except NoShader as reason:
        fallback.report("aten::copy_", str(reason))
        _upload(target, _on_host(source))


def _dense_copy(source: torch.Tensor) -> torch.Tensor:
    result = _like(source, source.device)
    _copy_apart(result, source)
    return result


def _on_host(source: torch.Tensor) -> torch.Tensor:
    host = _like(source, "cpu")
    _download(host, source)
    return host


# A transfer that also changes dtype or strides does that on the host, as CUDA's does.
def _upload(target: torch.Tensor, source: torch.Tensor) -> None:
    landing = target if is_dense(target) else _like(target, target.device)
    if not (source.is_cpu and _same_bytes(landing, source)):
        source = _like(landing, "cpu").copy_(source)
    transfer.upload(landing, source)
    if landing is not target:
        _copy_apart(target, landing)


def _download(target: torch.Tensor, source: torch.Tensor) -> None:
    source = source if is_dense(source) else _dense_copy(source)
    if target.is_cpu and _same_bytes(target, source):
        transfer.download(target, source)
    else:
        target.copy_(_on_host(source))


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.size() != target.size():  # a lazy module's parameters refuse `shape`
        source = source.expand(target.shape)
    if target.numel() == 0:
        return
    refuse_expanded(target)
    if not tensors.is_ours(source):
        _upload(target, source)
    elif tensors.is_ours(target):
        _within(target, source)
    else:
        _download(target, source)


# Not `_copy_from`: torch's own `copy_` sends Vulkan tensors to a C++ back end that stock wheels do not have.
@implements(aten.copy_.default)
def copy_(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    with torch.no_grad(), internals.without_subclass_overrides():
        _copy(target, source)
    return target


# Each is several calls into Python, unless it is cached whole.
implements(aten.clone.default)(internals.generic_kernel(aten.clone.default))
_stock_to_copy = internals.generic_kernel(aten._to_copy.default)


@implements(aten._to_copy.default)
def _to_copy(tensor: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """With `non_blocking`, torch would ask the stand-by for pinned memory."""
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


@implements(aten.zero_.default)
def zero_(target: torch.Tensor) -> torch.Tensor:
    return fill_(target, 0)


@implements(aten._local_scalar_dense.default, cached=False)
def item(tensor: torch.Tensor) -> Any:
    return _on_host(tensor).item()
