"""The gather operator and the scatter plan. Every form of integer indexing is one of the two, applied to a view.

With k index tensors, the indices select along the first k dimensions of the indexed tensor, and its other dimensions
broadcast against them: `result[p] = input[indices[0][p], ..., indices[k - 1][p], p]`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.errors import OutOfRangeError
from torch_vkops.ops.common import walk
from torch_vkops.ops.common.layout import broadcast
from torch_vkops.plan.operand import Operand, dense_strides, extent
from torch_vkops.plan.planner import FAULT, Planner, check_indexable

INDEX_DTYPES = (torch.int64, torch.int32)
_WRAPS, _FOLDED = 0x100, 0x200  # the index flags of data/indexing.glsl
_DIRECT, _CLAIM, _CLAIMED = range(3)  # the passes of data/scatter.comp
_MAX_LANES = 4  # separate loads per invocation


class _Index(NamedTuple):
    """An index tensor. Valid `values` are below `bound`, and adding 1 to a value moves `step` elements."""

    values: Operand
    kind: int  # the element size in bytes, plus the flags _WRAPS and _FOLDED
    bound: int
    step: int


def _plan_fold(planner: Planner, a: _Index, b: _Index) -> _Index:
    """Plans a launch that checks two index tensors and combines them into one of int32."""
    shape = broadcast("index", [a.values.shape, b.values.shape])
    folded, step = planner.scratch(shape, torch.int32), math.gcd(a.step, b.step) or 1
    bounds, steps = (a.bound, b.bound), (a.step // step, b.step // step)
    dims = walk.merged(folded.order, folded, walk.expanded(a.values, shape), walk.expanded(b.values, shape))
    planner.launch_each(
        "fold_indices",
        FIRST=a.kind,
        SECOND=b.kind,
        first=a.values,
        second=b.values,
        target=folded,
        fault=FAULT,
        bounds=bounds,
        steps=steps,
        **walk.arguments(dims, folded.itemsize),
    )
    return _Index(folded, folded.itemsize | _FOLDED, extent(bounds, steps), step)


def _single_index(
    planner: Planner, indexed: Operand, indices: Sequence[Operand], wrap: bool, shape: Sequence[int]
) -> tuple[Operand, Operand, dict[str, Any]]:
    """Combines all the index tensors into one, which is what the shaders take.

    Returns the indexed tensor at index zero and the combined index, both broadcast to `shape`, and the shader arguments
    that describe the index.
    """
    steps = walk.used_strides(indexed)
    each = (
        _Index(index, index.itemsize | _WRAPS * wrap, indexed.shape[k], steps[k]) for k, index in enumerate(indices)
    )
    one = functools.reduce(functools.partial(_plan_fold, planner), each)
    rest = indexed.view(indexed.shape[len(indices) :], steps[len(indices) :])
    named = {"INDEX": one.kind, "SIZE": indexed.itemsize, "fault": FAULT, "bound": one.bound, "step": one.step}
    return walk.expanded(rest, shape), walk.expanded(one.values, shape), named


def indexed_shape(input: torch.Tensor, indices: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Checks the index tensors, and returns the shape of what they select."""
    if not 1 <= len(indices) <= input.dim():
        raise IndexError(f"index: got {len(indices)} index tensors for {input.dim()} dimensions")
    if any(index.dtype not in INDEX_DTYPES for index in indices):
        raise IndexError(f"index: indices must be int64 or int32, but are {[index.dtype for index in indices]}")
    shape = broadcast("index", [input.shape[len(indices) :], *(index.shape for index in indices)])
    if 0 in input.shape[: len(indices)] and 0 not in shape:
        raise OutOfRangeError("index: every index is out of range for a dimension of size 0")
    return shape


def check(
    input: torch.Tensor, indices: Sequence[torch.Tensor], wrap: bool, order: Sequence[int] | None
) -> torch.Tensor:
    shape = indexed_shape(input, indices)
    if order is not None and sorted(order) != list(range(len(shape))):
        raise RuntimeError(f"index: order must name each of {len(shape)} dimensions once, but is {tuple(order)}")
    return input.new_empty_strided(shape, dense_strides(shape, order))


def reference(
    input: torch.Tensor, indices: Sequence[torch.Tensor], wrap: bool, order: Sequence[int] | None
) -> torch.Tensor:
    if not wrap and any((index < 0).any() for index in indices):
        raise OutOfRangeError("index: a negative index is out of range")
    sizes = input.shape[len(indices) :]
    rest = (torch.arange(size, device="cpu").view(size, *[1] * (len(sizes) - 1 - d)) for d, size in enumerate(sizes))
    return torch.ops.aten.index(input, [*indices, *rest])


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    indices: Sequence[Operand],
    wrap: bool,
    order: Sequence[int] | None,
) -> None:
    source, index, named = _single_index(planner, input, indices, wrap, result.shape)
    dims = walk.merged(result.order, result, source, index)
    width = walk.vector(dims, 0, result)
    row = 1 if dims[0].strides[2] else min(width, walk.vector(dims, 1, source, named["step"]))
    rows = row * result.itemsize >= 4 and row > 1
    width = row if rows else min(width, _MAX_LANES)
    named |= {"source": source, "index": index, "target": result}
    named["FLOATING"] = result.dtype.is_floating_point or result.dtype.is_complex
    planner.launch_each("gather", VECTOR=width, ROWS=rows, **named, **walk.arguments(dims, result.itemsize, width))


# With `wrap`, negative indices count from the end. `order` lists the result's dimensions from slowest to fastest.
gather = Operator(
    "_gather(Tensor input, Tensor[] indices, bool wrap=False, int[]? order=None) -> Tensor", check, reference, plan
)


def scattered_shape(
    operator: str, input: torch.Tensor, indices: Sequence[torch.Tensor], values: torch.Tensor
) -> tuple[int, ...]:
    """Checks that `values` can be written to what the indices select, and returns the shape of that."""
    checks.same_device(operator, input=input, values=values)
    checks.same_dtype(operator, input=input, values=values)
    shape = indexed_shape(input, indices)
    if broadcast(operator, [shape, values.shape]) != shape:
        raise RuntimeError(
            f"{operator}: shape mismatch: values of shape {tuple(values.shape)} cannot be broadcast to {shape}"
        )
    return shape


def scatter_walk(
    planner: Planner, output: Operand, indices: Sequence[Operand], wrap: bool, values: Operand
) -> tuple[Operand, Operand, Operand, list[walk.Dim], dict[str, Any]]:
    """Returns a scatter's target, values and single index, a walk over those three, and the index's arguments."""
    shape = broadcast("index", [output.shape[len(indices) :], *(index.shape for index in indices)])
    check_indexable(f"a selection of shape {shape}", math.prod(shape))
    target, index, named = _single_index(planner, output, indices, wrap, shape)
    values = walk.expanded(values, shape)
    order = sorted(range(len(shape)), key=lambda d: -(values.strides[d] or target.strides[d] or index.strides[d]))
    return target, values, index, walk.merged(order, target, values, index), named


def plan_scatter(planner: Planner, output: Operand, indices: Sequence[Operand], wrap: bool, values: Operand) -> None:
    """Plans the reverse of `gather`: writes `values` into the selected elements of `output`.

    `values` must broadcast to the selection, which must not be empty. If repeated indices could leave an element with
    parts of two values, a first launch picks one writer for each place (see data/scatter.comp).
    """
    target, values, index, dims, named = scatter_walk(planner, output, indices, wrap, values)
    width = min(walk.vector(dims, 0, target, named["step"]), walk.vector(dims, 1, values))
    width = 1 if dims[0].strides[2] else width
    named |= {"VECTOR": width, "source": values, "index": index, **walk.arguments(dims, target.itemsize, width)}
    named["accessed"] = 2 * values.numel * values.itemsize
    whole = output.itemsize <= 4 <= width * output.itemsize
    if whole or extent(values.shape, values.strides) == 1:
        planner.launch_each("scatter", PASS=_DIRECT, target=target, claims=None, **named)
    else:
        claims = planner.scratch((extent(output.shape, output.strides) // width,), torch.int32)
        planner.launch_each("scatter", PASS=_CLAIM, target=claims, claims=None, **named)
        planner.launch_each("scatter", PASS=_CLAIMED, target=target, claims=claims, **named)
