"""Kernels for `sort`, `topk`, `kthvalue` and the medians. Among equal values, the lower index always comes first."""

import functools
import math

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out, write_out
from torch_vkops.dispatch.overlap import refuse_overlaps
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.sort import sort as operators
from torch_vkops.ops.sort.sort import Pair

aten = torch.ops.aten


@implements(aten.sort.default)
@implements(aten.sort.stable)
def sort(input: torch.Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    return operators.sort(input, dim, descending)


@implements(aten.topk.default)
def topk(input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    results = operators.sort(input, dim, largest, k)
    checks.arithmetic("topk", "input", input.dtype)
    return results


def _length(operator: str, input: torch.Tensor, dim: int) -> int:
    """Checks the arguments of an operator that picks one element along `dim`, and returns that dimension's size."""
    dim = checks.dimension(operator, dim, input.dim())
    length = torch.atleast_1d(input).size(dim)
    if length == 0:
        raise IndexError(f"{operator}: Expected reduction dim {dim} to have non-zero size")
    checks.arithmetic(operator, "input", input.dtype)
    return length


def _reduced(picked: list[torch.Tensor], dim: int, keepdim: bool) -> Pair:
    """Returns values and indices that have size 1 along `dim` as contiguous tensors, by default without it."""
    values, indices = (part if keepdim else part.squeeze(dim) for part in picked)
    return values.clone(memory_format=torch.contiguous_format), indices.clone(memory_format=torch.contiguous_format)


@implements(aten.kthvalue.default)
def kthvalue(input: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    if not 1 <= k <= _length("kthvalue", input, dim):
        raise RuntimeError(f"kthvalue: selected number k out of range for dimension {dim}")
    least = operators.sort(input, dim, False, k)
    return _reduced([part.narrow(dim, k - 1, 1) if input.dim() else part for part in least], dim, keepdim)


@implements(aten.kthvalue.values, cached=False)
def kthvalue_out(input: torch.Tensor, *args: int, values: torch.Tensor, indices: torch.Tensor) -> Pair:
    refuse_overlaps(values, input)
    found = aten.kthvalue.default(input, *args)
    return write_out(values, found[0]), write_out(indices, found[1])


def _median_along(skip_nan: bool, input: torch.Tensor, dim: int, keepdim: bool = False) -> Pair:
    """Picks the lower median. Without `skip_nan`, a row that has a NaN gives its first one."""
    length = _length("median", input, dim)
    if not input.is_floating_point() or input.numel() <= 1:
        return kthvalue(input, (length + 1) // 2, dim, keepdim)
    values, indices = operators.sort(input, dim)
    numbers = (values == values).sum(dim, keepdim=True)  # they come before the NaNs
    if skip_nan:
        position = (numbers.masked_fill(numbers == 0, length) - 1).div(2, rounding_mode="trunc")
    else:
        position = numbers.masked_fill(numbers == length, (length - 1) // 2)
    return _reduced([values.gather(dim, position), indices.gather(dim, position)], dim, keepdim)


def _median_of_all(skip_nan: bool, input: torch.Tensor) -> torch.Tensor:
    if input.numel() == 0:
        return input.new_full((), math.nan, dtype=torch.float32).to(input.dtype)
    return _median_along(skip_nan, input.reshape(-1), 0)[0]


for _packet in (aten.median, aten.nanmedian):
    implements(_packet.default)(functools.partial(_median_of_all, _packet is aten.nanmedian))
    implements(_packet.dim)(functools.partial(_median_along, _packet is aten.nanmedian))
    implements_out(_packet.dim_values, _packet.dim)
implements_out(aten.sort.values_stable, aten.sort.stable)
implements_out(aten.topk.values, aten.topk.default)
