"""Steps through several tensors of one shape at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch_vkops.kernels.operand import Operand
from torch_vkops.kernels.plan import divisor
from torch_vkops.ops import layout

_MAX_RANK = 4  # what fits in the push constants of data/indexing.glsl


class Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


def expanded(operand: Operand, shape: Sequence[int]) -> Operand:
    return operand.view(shape, layout.expanded(operand.shape, operand.strides, shape))


def merged(order: Sequence[int], *operands: Operand) -> list[Dim]:
    """The dimensions, fastest in `order` first, with neighbours joined where every tensor allows."""
    dims: list[Dim] = []
    for index in reversed(order):
        dim = Dim(operands[0].shape[index], tuple(operand.strides[index] for operand in operands))
        if dims and dim.strides == tuple(dims[-1].size * stride for stride in dims[-1].strides):
            dims[-1] = dims[-1]._replace(size=dims[-1].size * dim.size)
        elif dim.size > 1:
            dims.append(dim)
    return dims or [Dim(1, (0,) * len(operands))]


def pieces(
    order: Sequence[int], *operands: Operand, rank: int = _MAX_RANK
) -> Iterator[tuple[list[Dim], list[Operand]]]:
    """For each launch, its dimensions and where it starts in each tensor. Above `rank` it takes several."""
    dims = merged(order, *operands)
    sliced = sorted(range(1, len(dims)), key=dims.__getitem__)[: max(len(dims) - rank, 0)]
    kept = [dim for d, dim in enumerate(dims) if d not in sliced]
    for index in itertools.product(*(range(dims[d].size) for d in sliced)):
        skips = (sum(i * dims[d].strides[k] for i, d in zip(index, sliced, strict=True)) for k in range(len(operands)))
        yield kept, [operand.view((), skip=skip) for operand, skip in zip(operands, skips, strict=True)]


def vector(dims: Sequence[Dim], which: int, start: Operand, *steps: int) -> int:
    """The most elements in one access to tensor number `which`, if it also moves by `steps`."""
    first, *others = (dim.strides[which] for dim in dims)
    return start.vector(dims[0].size, *others, *steps) if first == 1 else 1


def arguments(dims: Sequence[Dim], itemsize: int, width: int = 1) -> dict[str, Any]:
    """Those of data/indexing.glsl, for invocations that each move `width` elements of the fastest dimension."""
    sizes = [dims[0].size // width, *(dim.size for dim in dims[1:])]
    return {
        "RANK": len(dims),
        "count": math.prod(sizes),
        "nbytes": 2 * math.prod(sizes) * width * itemsize,
        "sizes": tuple(word for size in sizes[:-1] for word in divisor(size)),
        "strides": tuple(stride for dim in dims for stride in dim.strides),
    }
