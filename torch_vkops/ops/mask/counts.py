"""Counts the set elements in each chunk of a mask, which is the first of the two launches of every use of a mask.

There are few chunks, so each workgroup of the second launch adds up the counts before its own, and the host adds them
all to get a result's size. No launch is spent on a prefix sum.
"""

from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.execution import eager
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import Planner, ceil_div
from torch_vkops.torch_device import transfer

_TILE = 2048  # the most elements that a workgroup of mask/chunks.glsl takes at once
_MOST_CHUNKS = 512


def _chunk(length: int) -> int:
    """Returns the number of elements in each chunk of a mask, which is a whole number of tiles."""
    return _TILE * ceil_div(max(length, 1), _TILE * _MOST_CHUNKS)


def chunks(length: int) -> int:
    return ceil_div(length, _chunk(length))


def aligned(planner: Planner, source: Operand, dtype: torch.dtype) -> Operand:
    """Returns `source`, or else a copy, such that it is contiguous, has `dtype` and starts at a whole vector."""
    if source.is_dense() and source.dtype == dtype and source.vector() * source.itemsize == VECTOR_BYTES:
        return source
    strided.copy(planner, result := planner.scratch(source.shape, dtype), source)
    return result


def walk(planner: Planner, mask: Operand) -> dict[str, Any]:
    """Returns the arguments of mask/chunks.glsl. A mask that is not already dense bytes is first copied."""
    if mask.numel:
        mask = aligned(planner, mask, mask.dtype if mask.dtype in (torch.uint8, torch.int8) else torch.bool)
    sizes = {"length": mask.numel, "chunk": _chunk(mask.numel), "chunks": chunks(mask.numel)}
    return {"THREADS": 256 if planner.threads == 256 else 128, "mask": mask, **sizes}


def check(mask: torch.Tensor) -> torch.Tensor:
    return mask.new_empty(chunks(mask.numel()), dtype=torch.int32)


def reference(mask: torch.Tensor) -> torch.Tensor:
    length = mask.numel()
    padded = torch.constant_pad_nd(mask.flatten().bool(), [0, -length % _chunk(length)])
    return padded.view(-1, _chunk(length)).sum(1)


def plan_counts(planner: Planner, result: Operand, walked: dict[str, Any]) -> None:
    """Plans the counts for a mask, given its `walk`."""
    planner.launch("mask_count", walked["chunks"], target=result, **walked)


def plan(planner: Planner, result: Operand, mask: Operand) -> None:
    plan_counts(planner, result, walk(planner, mask))


# The mask may have any dtype and shape. Its elements are taken in row-major order, and are set if they are not zero.
mask_counts = Operator("_mask_counts(Tensor mask) -> Tensor", check, reference, plan)


@eager.cached
def count(mask: torch.Tensor) -> torch.Tensor:
    """Like `mask_counts`, but a repeated call skips the dispatcher, and a dtype with no shader raises `NoShader`."""
    checks.needs_shader(mask.dtype, integers=True)
    return mask_counts(mask)


def total(counts: torch.Tensor) -> int:
    """Waits for a mask's counts, and returns how many of its elements are set."""
    return sum(transfer.to_host(counts).tolist())
