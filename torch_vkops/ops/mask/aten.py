"""Kernels whose result's size depends on their argument's values. Each waits for the device once, to read that size.

Such a kernel runs on every call, so the work on each side of the read is a cached function.
"""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out, implements_out_no_overlap
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution import eager
from torch_vkops.ops.mask import counts as counting
from torch_vkops.ops.mask import nonzero as operators

aten = torch.ops.aten


@eager.cached
def _coordinates(mask: torch.Tensor, counts: torch.Tensor, rows: int) -> torch.Tensor:
    return operators.nonzero(mask, counts, rows)


@implements(aten.nonzero.default, cached=False)
def nonzero(input: torch.Tensor) -> torch.Tensor:
    counts = counting.count(input)
    return _coordinates(input, counts, counting.total(counts))


@implements(aten.nonzero_static.default)
def nonzero_static(input: torch.Tensor, *, size: int, fill_value: int = -1) -> torch.Tensor:
    return operators.nonzero(input, counting.count(input), size, fill_value, False)


@eager.cached
def select(input: torch.Tensor, mask: torch.Tensor, counts: torch.Tensor, size: int) -> torch.Tensor:
    """Returns the `size` elements of `input` that a mask of the same shape selects, given the mask's counts."""
    positions = operators.nonzero(mask.reshape(-1), counts, size).squeeze(1)
    return aten.index_select.default(input.reshape(-1), 0, positions)


@implements(aten.masked_select.default, cached=False)
def masked_select(input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype}")
    if input.device != mask.device:
        checks.same_device("masked_select", input=input, mask=mask)
    if input.shape != mask.shape:
        input, mask = torch.broadcast_tensors(input, mask)
    counts = counting.count(mask)
    return select(input, mask, counts, counting.total(counts))


@implements(aten.repeat_interleave.Tensor, cached=False)
def repeat_interleave(repeats: torch.Tensor, *, output_size: int | None = None) -> torch.Tensor:
    """Returns each index of `repeats` as often as it says, by searching for each position among their running sums."""
    if repeats.dim() != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if repeats.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"repeat_interleave: repeats has to be Long or Int tensor, but is {repeats.dtype}")
    if not len(repeats):
        return torch.empty_like(repeats)
    ends = repeats.cumsum(0)
    least, total = torch.stack([repeats.min(), ends[-1]]).tolist()
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    if output_size not in (None, total):
        raise RuntimeError(f"repeat_interleave: output_size is {output_size}, but the repeats add up to {total}")
    positions = torch.arange(total, device=repeats.device)
    return torch.searchsorted(ends, positions, right=True, out_int32=repeats.dtype == torch.int32)


implements_out(aten.nonzero_static.out, aten.nonzero_static.default)
implements_out_no_overlap(aten.nonzero.out, aten.nonzero.default)
implements_out_no_overlap(aten.masked_select.out, aten.masked_select.default)
