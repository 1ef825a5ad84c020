"""Adds values to the elements that indices select, as ops/data/gather.py selects them, with the same bits on every run.

Atomic additions of floats would depend on their order, so there are two other ways. Single elements for a small target
are added exactly, by integer atomics. Otherwise the indices are sorted, and each run of equal ones is summed in order.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import walk
from torch_vkops.ops.common.layout import broadcast
from torch_vkops.ops.copy import strided
from torch_vkops.ops.data import gather
from torch_vkops.ops.reduce.passes import accumulator
from torch_vkops.ops.sort.passes import Records, sorted_records
from torch_vkops.plan.operand import FLOATS, Operand, extent
from torch_vkops.plan.planner import Planner, divisor

_WIDE_ROW = 16  # elements that share an index. From this many, sorting costs less than an atomic for each
_SMALL_TABLE, _LARGEST_TABLE = 1 << 14, 1 << 22  # in entries. Between these, a table must not outnumber the values
_BLOCK = 16  # sums in each sum of the next level, as in data/accumulate_runs.comp
_TOP_BLOCKS = 64  # the most sums at the highest level, which bounds the rounding error


def _may_repeat(target: Operand) -> bool:
    """Whether elements may share memory other than by a stride of 0, as those of `unfold` do."""
    span = 1
    for stride, size in sorted(zip(walk.used_strides(target), target.shape, strict=True)):
        if 0 < stride < span:
            return True
        span += (size - 1) * stride
    return False


def _plan_table(planner: Planner, target: Operand, size: int, adding: dict[str, Any], scaling: dict[str, Any]) -> None:
    """Plans exact sums in a table with an entry for each of the `size` elements that the target spans."""
    table = planner.scratch((size * (12 if target.dtype in FLOATS else 2),), torch.int32)  # see data/exact_sums.glsl
    strided.fill(planner, table, bytes(4))
    planner.launch_each("accumulate_atomic", TYPE=target.code, table=table, accessed=64 * adding["count"], **adding)
    planner.launch_each("accumulate_table", size, table=table, target=target.view((size,)), **scaling)


def _plan_runs(
    planner: Planner,
    target: Operand,
    values: Operand,
    row: Sequence[walk.Dim],
    records: Records,
    width: int,
    scaling: dict[str, Any],
) -> None:
    """Plans the sums of sorted runs of rows. A `row` has two dimensions, and is read `width` elements at a time."""
    (inner, outer), count = row, records.keys.numel
    blocks = [count]
    while blocks[-1] > _TOP_BLOCKS:
        blocks.append(blocks[-1] // _BLOCK)
    elements, top = inner.size * outer.size, len(blocks) - 1
    partials = planner.scratch((sum(blocks[1:]), elements), accumulator(target.dtype)) if top else None
    for level, sums in enumerate([*blocks[1:], count]):
        planner.launch_each(
            "accumulate_runs",
            sums * (elements // width),
            nbytes=(3 * count if level == top else blocks[level]) * elements * target.itemsize,
            VECTOR=width,
            PARTIAL=level < top,
            source=values,
            keys=records.keys,
            origins=records.indices,
            partials=partials if level else None,
            target=target if level == top else partials,
            vectors=divisor(inner.size // width),
            lines=divisor(outer.size),
            vector_strides=tuple(stride * width for stride in inner.strides[:2]),
            line_strides=outer.strides[:2],
            records=count,
            levels=level,
            **scaling,
        )


def plan_accumulate(
    planner: Planner, output: Operand, indices: Sequence[Operand], wrap: bool, values: Operand, alpha: Any = 1
) -> None:
    """Plans adding `alpha` times `values` to the selected elements of `output`. The selection must not be empty."""
    checks.needs_shader(output.dtype, integers=True)
    target, values, index, dims, named = gather.scatter_walk(planner, output, indices, wrap, values)
    del named["SIZE"]
    factor = strided.element_of(alpha, torch.float32 if output.dtype in FLOATS else output.dtype)
    scaling = {"TYPE": output.code, "alpha": strided.pattern(factor)[:2]}
    # A row is the elements that share an index, along at most two dimensions. Different rows are updated at the same
    # time, so where they might overlap, each element is a row.
    along = (d for d, dim in enumerate(dims) if dim.strides[0] and not dim.strides[2])
    chosen = [] if _may_repeat(output) else sorted(along, key=lambda d: dims[d].strides[0])[:2]
    single = walk.Dim(1, (0, 0, 0))
    row = [*(dims[d] for d in chosen), single, single][:2]
    size = extent(output.shape, output.strides)
    if row[0].size * row[1].size < _WIDE_ROW and size <= min(max(values.numel, _SMALL_TABLE), _LARGEST_TABLE):
        adding = named | {"source": values, "index": index, **walk.arguments(dims, output.itemsize)}
        _plan_table(planner, target, size, adding, scaling)
        return
    others = [dim for d, dim in enumerate(dims) if d not in chosen]
    records = Records(*(planner.scratch((math.prod(dim.size for dim in others),), torch.int32) for _ in range(2)))
    named |= walk.arguments(others or [single], 8)
    planner.launch_each("accumulate_keys", index=index, keys=records.keys, origins=records.indices, **named)
    width = min(walk.vector(row + others, 0, target, named["step"]), walk.vector(row + others, 1, values), 8)
    _plan_runs(planner, target, values, row, sorted_records(planner, records), width, scaling)


def check(
    input: torch.Tensor, indices: Sequence[torch.Tensor], values: torch.Tensor, wrap: bool, alpha: Any
) -> torch.Tensor:
    gather.scattered_shape("accumulate", input, indices, values)
    checks.arithmetic("accumulate", "input", input.dtype, allow_bool=True)
    return input.new_empty(input.shape)


def reference(
    input: torch.Tensor, indices: Sequence[torch.Tensor], values: torch.Tensor, wrap: bool, alpha: Any
) -> torch.Tensor:
    places = gather.reference(torch.arange(input.numel(), device="cpu").view(input.shape), indices, wrap, None)
    wide, terms = (x.double() if x.is_floating_point() else x for x in (input, values.expand(places.shape)))
    return wide.flatten().index_add(0, places.flatten(), terms.flatten(), alpha=alpha).view(input.shape)


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    indices: Sequence[Operand],
    values: Operand,
    wrap: bool,
    alpha: Any,
) -> None:
    strided.copy(planner, result, input)
    if 0 not in broadcast("index", [input.shape[len(indices) :], *(index.shape for index in indices)]):
        plan_accumulate(planner, result, indices, wrap, values, alpha)


# Returns a contiguous copy of `input` with the values added. To add in place, run `plan_accumulate`.
accumulate = Operator(
    "_accumulate(Tensor input, Tensor[] indices, Tensor values, bool wrap=False, Scalar alpha=1) -> Tensor",
    check,
    reference,
    plan,
)
