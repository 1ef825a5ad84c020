"""Describes a walk: a shader's iteration over several strided tensors of one shape, element by element."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_vkops.ops.common import layout
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import divisor

_MAX_RANK = 4  # what fits in the push constants of data/indexing.glsl


class Dim(NamedTuple):
    """One dimension of a walk."""

    size: int
    strides: tuple[int, ...]  # one for each tensor


def used_strides(operand: Operand) -> list[int]:
    """Returns the strides, with 0 for each dimension of size 0 or 1, whose stride is unused and may be of any size."""
    return [stride if size > 1 else 0 for size, stride in zip(operand.shape, operand.strides, strict=True)]


def expanded(operand: Operand, shape: Sequence[int]) -> Operand:
    """Returns a view of `operand` broadcast to `shape`."""
    return operand.view(shape, layout.expanded(operand.shape, operand.strides, shape))


def merged(order: Sequence[int], *operands: Operand) -> list[Dim]:
    """Returns the dimensions of a walk, fastest first, with neighbours merged where every operand's strides allow.

    `order` lists the operands' dimensions from slowest to fastest. Dimensions of size 1 are dropped.
    """
    dims: list[Dim] = []
    for index in reversed(order):
        dim = Dim(operands[0].shape[index], tuple(operand.strides[index] for operand in operands))
        if dims and dim.strides == tuple(dims[-1].size * stride for stride in dims[-1].strides):
            dims[-1] = dims[-1]._replace(size=dims[-1].size * dim.size)
        elif dim.size > 1:
            dims.append(dim)
    return dims or [Dim(1, (0,) * len(operands))]


def vector(dims: Sequence[Dim], which: int, start: Operand, *steps: int) -> int:
    """Returns how many adjacent elements of tensor number `which`, the operand `start`, fit in one aligned access.

    `steps` are further offsets, in elements, that the shader may add and that must keep the alignment.
    """
    first, *others = (dim.strides[which] for dim in dims)
    return start.vector(dims[0].size, *others, *steps) if first == 1 else 1


def slices(dims: Sequence[Dim], rank: int) -> dict[str, Any]:
    """Returns a walk's `RANK` and `count`, and the constants of include/slices.glsl for any dimensions past `rank`."""
    named = {"RANK": min(len(dims), rank), "count": math.prod(dim.size for dim in dims)}
    for k, (size, strides) in enumerate(dims[rank:]):
        named |= {"SLICE": math.prod(dim.size for dim in dims[:rank]), f"SLOW{k}_SIZE": size}
        named |= {f"SLOW{k}_{which}": stride % 2**32 for which, stride in enumerate(strides)}  # may be negative
    return named


def arguments(dims: Sequence[Dim], itemsize: int, width: int = 1) -> dict[str, Any]:
    """Returns the arguments of data/indexing.glsl, for invocations that each move `width` adjacent elements."""
    dims = [dims[0]._replace(size=dims[0].size // width), *dims[1:]]
    return slices(dims, _MAX_RANK) | {
        "nbytes": 2 * math.prod(dim.size for dim in dims) * width * itemsize,
        "sizes": tuple(word for dim in dims[:_MAX_RANK][:-1] for word in divisor(dim.size)),
        "strides": tuple(stride for dim in dims[:_MAX_RANK] for stride in dim.strides),
    }
