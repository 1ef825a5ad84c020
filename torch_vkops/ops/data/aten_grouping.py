"""Kernels that reduce the values which share an index: `scatter_reduce`, `index_reduce`, `embedding_bag`, `F.fold`."""

import math
from collections.abc import Sequence

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out, implements_out_no_overlap
from torch_vkops.dispatch.overlap import clone_if_overlapping
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.data import selections
from torch_vkops.ops.data.aten_scattering import check_slices, on_a_copy, scatter_, scattered_values
from torch_vkops.ops.data.gather import INDEX_DTYPES
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten
_BAG_SUM, _BAG_MEAN = 0, 1  # of PyTorch's numbers for the `mode` of `embedding_bag`


def _group_maxima(values: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Replaces each value by the greatest along `dim` that has the same index. NaN counts as the greatest.

    Once sorted by value and then, stably, by index, each group ends with its maximum.
    """
    values, index = values.transpose(dim, -1), index.transpose(dim, -1)
    ascending, by_value = values.sort()
    keys, by_index = index.gather(-1, by_value).sort(stable=True)
    ends = torch.searchsorted(keys.contiguous(), index.contiguous(), right=True) - 1
    return ascending.gather(-1, by_index.gather(-1, ends)).transpose(dim, -1)


def _scatter_extremes(
    input: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, greatest: bool, include_self: bool
) -> None:
    """Stores each group's maximum or minimum. All writers of an element store the same bits, so any one may win."""
    reverse = torch.neg if src.is_floating_point() else torch.bitwise_not
    best = _group_maxima(src, dim, index) if greatest else reverse(_group_maxima(reverse(src), dim, index))
    if include_self:
        best = (torch.maximum if greatest else torch.minimum)(best, input.gather(dim, index))
    scatter_(input, dim, index, best)


def _divide_by_counts(input: torch.Tensor, dim: int, index: torch.Tensor, include_self: bool) -> None:
    """Turns each group's sum into its mean. Integers round down."""
    counts = torch.full_like(input, int(include_self), dtype=torch.int32)
    scatter_(counts, dim, index, counts.new_ones(()).expand(index.shape), alpha=1)
    rounding = None if input.is_floating_point() else "floor"
    input.copy_(torch.div(widened(input), counts.clamp_(min=1), rounding_mode=rounding))


@implements(aten.scatter_reduce_.two)
def scatter_reduce_(
    input: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, reduce: str, *, include_self: bool = True
) -> torch.Tensor:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce == "prod":
        raise NoShader("no shader multiplies through indices")
    if reduce not in ("sum", "mean", "amax", "amin"):
        raise RuntimeError(f"scatter_reduce: reduce must be sum, prod, mean, amax or amin, but is {reduce!r}")
    checks.needs_shader(input.dtype, integers=True)
    if (values := scattered_values(input, dim, index, src)) is None:
        return input
    target, index = torch.atleast_1d(input, clone_if_overlapping(input, index))
    if reduce in ("amax", "amin"):
        selections.elements("scatter_reduce", target, dim, index)  # checks the index's shape
        _scatter_extremes(target, dim, index, values, reduce == "amax", include_self)
        return input
    if not include_self:
        scatter_(target, dim, index, input.new_zeros(()).expand(index.shape))
    scatter_(target, dim, index, values, alpha=1)
    if reduce == "mean":
        _divide_by_counts(target, dim, index, include_self)
    return input


@implements(aten.index_reduce_.default)
def index_reduce_(
    input: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, reduce: str, *, include_self: bool = True
) -> torch.Tensor:
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(f"index_reduce: reduce must be prod, mean, amax or amin, but is {reduce!r}")
    dim = check_slices("index_reduce", input, dim, index, source)
    spread = index.view([index.numel() if d == dim else 1 for d in range(source.dim())]).expand(source.shape)
    return scatter_reduce_(input, dim, spread, source, reduce, include_self=include_self)


for _functional, _in_place, _out in (
    (aten.scatter_reduce.two, aten.scatter_reduce_.two, aten.scatter_reduce.two_out),
    (aten.index_reduce.default, aten.index_reduce_.default, aten.index_reduce.out),
):
    implements(_functional)(on_a_copy(_in_place))
    implements_out_no_overlap(_out, _functional, may_overlap_first=True)


@overrides(aten.embedding_bag.padding_idx)
def embedding_bag(
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    scales: torch.Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[torch.Tensor, ...]:
    """Adds up each bag's rows. The other three results serve only the backward pass, which does not come here.

    PyTorch's own kernel gets every other call, and so raises the errors.
    """
    checks.needs_shader(weight.dtype)
    bags = offsets.numel() - include_last_offset
    if not (
        (weight.dim(), indices.dim(), offsets.dim()) == (2, 1, 1)
        and indices.dtype in INDEX_DTYPES
        and offsets.dtype in INDEX_DTYPES
        and bags >= 0
        and mode in (_BAG_SUM, _BAG_MEAN)
        and (scales is None or (mode, scales.dtype, scales.shape) == (_BAG_SUM, weight.dtype, indices.shape))
        and (padding_idx is None or -len(weight) <= padding_idx < len(weight))
    ):
        raise NoShader("it is not a sum or a mean of valid bags")
    positions = torch.arange(indices.numel(), dtype=offsets.dtype, device=indices.device)
    bag = torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
    if padding_idx is not None:
        bag = bag.masked_fill(indices == padding_idx % len(weight), bags)  # a spare bag, as after the last offset
    rows = weight.index_select(0, indices)
    rows = rows if scales is None and mode == _BAG_SUM else widened(rows)
    rows = rows if scales is None else rows * scales.unsqueeze(1)
    result = rows.new_zeros(bags + 1, weight.size(1)).index_add_(0, bag, rows)[:bags]
    if mode == _BAG_MEAN:
        sizes = bag.new_zeros(bags + 1).index_add_(0, bag, torch.ones_like(bag))[:bags]
        result = result / sizes.clamp(min=1).unsqueeze(1)
    return result.to(weight.dtype), *(indices.new_empty(0) for _ in range(3))


@implements(aten.col2im.default)
def col2im(
    input: torch.Tensor,
    size: Sequence[int],
    window: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> torch.Tensor:
    """Implements `F.fold`. Unfolding an image of its own pixel numbers tells where each value is to be added."""
    shape = aten.col2im(torch.empty_like(input, device="meta"), size, window, dilation, padding, stride).shape
    checks.needs_shader(input.dtype, integers=True)
    (height, width), (top, left) = size, padding
    padded = height + 2 * top, width + 2 * left
    numbers = torch.arange(math.prod(padded), dtype=torch.int32, device=input.device).view(1, *padded)
    pixels = aten.im2col(numbers, window, dilation, (0, 0), stride).view(-1)
    images = input.new_zeros(*shape[:-2], *padded)
    images.flatten(-2).index_add_(-1, pixels, input.reshape(*shape[:-2], pixels.numel()))
    return images[..., top : top + height, left : left + width].contiguous()


implements_out(aten.col2im.out, aten.col2im.default)
