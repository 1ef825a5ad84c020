"""Detects when a tensor that is being written shares memory with itself or with an input."""

from typing import Any

import torch

from torch_vkops.plan import operand
from torch_vkops.plan.operand import extent, memory_order
from torch_vkops.torch_device import internals, tensors

_REFUSAL = "unsupported operation: {} refer to a single memory location. Please clone() the tensor first."


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's elements have no gaps and no overlap, in any order of its dimensions."""
    return tensor.is_contiguous() or operand.is_dense(tensor.shape, tensor.stride(), memory_order(tensor.stride()))


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Returns whether the byte ranges that two device tensors span intersect. Their elements may still be distinct."""
    (a_buffer, a_start), (b_buffer, b_start) = tensors.locate(a), tensors.locate(b)
    return (
        a_buffer is b_buffer
        and a_start < b_start + extent(b.shape, b.stride()) * b.itemsize
        and b_start < a_start + extent(a.shape, a.stride()) * a.itemsize
    )


def refuse_expanded(target: torch.Tensor) -> None:
    """Raises if `target` has a stride of 0 that makes several of its elements share memory."""
    if any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError(_REFUSAL.format("several elements of the written-to tensor"))


def _may_overlap(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Returns whether the tensors may share elements. Like PyTorch, it raises if they certainly do."""
    if not (all(tensors.is_ours(t) and t.numel() for t in (target, source)) and overlap(target, source)):
        return False
    if is_dense(target) and is_dense(source):
        raise RuntimeError(_REFUSAL.format("some elements of the input tensor and the written-to tensor"))
    return True


def clone_if_overlapping(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Returns `source`, or a clone if writing to `target` might change it. Raises if they certainly overlap."""
    return source.clone() if _may_overlap(target, source) else source


def refuse_overlaps(out: torch.Tensor, arguments: Any) -> None:
    """Raises if `out` is expanded, or certainly overlaps a tensor in the nested `arguments`."""
    refuse_expanded(out)
    for value in internals.leaves(arguments):
        if isinstance(value, torch.Tensor):
            _may_overlap(out, value)
