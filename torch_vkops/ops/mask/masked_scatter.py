"""The `masked_scatter` operator, and the kernels for PyTorch's.

The result's size does not depend on the mask, so nothing is read back. A source that is too short is reported later,
like an index out of range.
"""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.overlap import refuse_expanded
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.common import walk
from torch_vkops.ops.common.layout import broadcast
from torch_vkops.ops.copy import strided
from torch_vkops.ops.mask import counts as counting
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import FAULT, Planner

aten = torch.ops.aten


def check(input: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    checks.same_dtype("masked_scatter", input=input, source=source)
    if mask.dtype != torch.bool:
        raise RuntimeError(f"masked_scatter_ only supports boolean masks, but got mask with dtype {mask.dtype}")
    return input.new_empty(broadcast("masked_scatter", [input.shape, mask.shape]))


def reference(input: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return input.masked_scatter(mask, source)


def plan(planner: Planner, result: Operand, input: Operand, mask: Operand, source: Operand) -> None:
    walked = counting.walk(planner, walk.expanded(mask, result.shape))
    counting.plan_counts(planner, counts := planner.scratch((walked["chunks"],), torch.int32), walked)
    planner.launch(
        "masked_scatter",
        walked["chunks"],
        SIZE=result.itemsize,
        VECTOR=result.vector(most=8),
        FLOATING=result.dtype.is_floating_point or result.dtype.is_complex,
        counts=counts,
        original=counting.aligned(planner, walk.expanded(input, result.shape), input.dtype),
        source=strided.dense(planner, source) if source.numel else None,
        target=result,
        fault=FAULT,
        available=source.numel,
        **walked,
    )


masked_scatter = Operator("_masked_scatter(Tensor input, Tensor mask, Tensor source) -> Tensor", check, reference, plan)
implements(aten.masked_scatter.default)(masked_scatter)


@implements(aten.masked_scatter_.default)
def masked_scatter_(input: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    refuse_expanded(input)
    result = masked_scatter(input, mask, source)
    if result.shape != input.shape:
        raise RuntimeError(f"masked_scatter_: mask {tuple(mask.shape)} cannot be broadcast to {tuple(input.shape)}")
    return input.copy_(result)
