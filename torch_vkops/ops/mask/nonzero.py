"""The operator that lists the coordinates of a mask's set elements, given their counts and the size of the list."""

import math
import struct

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.copy import strided
from torch_vkops.ops.mask import counts as counting
from torch_vkops.plan.operand import Operand, dense_strides
from torch_vkops.plan.planner import Planner, ceil_div, divisor
from torch_vkops.plan.symbols import computed

_COLUMNS = 8  # whose sizes fit in the push constants of one launch


def check(mask: torch.Tensor, counts: torch.Tensor, rows: int, fill: int, by_column: bool) -> torch.Tensor:
    if rows < 0:
        raise RuntimeError(f"nonzero_static: 'size' must be an non-negative integer, but is {rows}")
    if counts.dtype != torch.int32 or counts.shape != (counting.chunks(mask.numel()),):
        raise RuntimeError(f"nonzero: counts must be the mask's, but are {tuple(counts.shape)} of {counts.dtype}")
    shape = rows, mask.dim()
    return mask.new_empty_strided(shape, dense_strides(shape, (1, 0) if by_column else None), dtype=torch.int64)


def reference(mask: torch.Tensor, counts: torch.Tensor, rows: int, fill: int, by_column: bool) -> torch.Tensor:
    found = mask.nonzero()[:rows]
    return torch.cat([found, found.new_full((rows - len(found), mask.dim()), fill)])


@computed
def _words(value: int) -> tuple[int, ...]:
    return struct.unpack("<2I", struct.pack("<q", value))


def plan(
    planner: Planner, result: Operand, mask: Operand, counts: Operand, rows: int, fill: int, by_column: bool
) -> None:
    if not mask.numel:
        strided.fill(planner, result, strided.element_of(fill, torch.int64))
        return
    walked, counts = counting.walk(planner, mask), strided.dense(planner, counts)
    for end in range(len(mask.shape), 0, -_COLUMNS):
        sizes = mask.shape[max(end - _COLUMNS, 0) : end]
        planner.launch(
            "nonzero",
            ceil_div(max(mask.numel, rows), walked["chunk"]),
            nbytes=mask.numel + rows * len(sizes) * result.itemsize,
            RANK=len(sizes),
            counts=counts,
            target=result.view((), skip=(end - 1) * result.strides[1]),
            inner=divisor(math.prod(mask.shape[end:])),
            sizes=tuple(word for size in reversed(sizes) for word in divisor(size)),
            fill=_words(fill),
            rows=rows,
            row_stride=result.strides[0],
            column_stride=result.strides[1],
            **walked,
        )


# `counts` must be the result of `_mask_counts(mask)`. Rows beyond the set elements hold `fill`. With `by_column`, the
# result's columns are contiguous.
nonzero = Operator(
    "_nonzero(Tensor mask, Tensor counts, int rows, int fill=-1, bool by_column=True) -> Tensor", check, reference, plan
)
