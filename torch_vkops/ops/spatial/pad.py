"""The padding operator, which takes the arguments of `F.pad`. A negative amount crops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import images
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, check_indexable, divisor

_MODES = ("constant", "reflect", "replicate", "circular")  # numbered as in spatial/pad.comp
_EDGES = ("reflect", "replicate")
_MAX_RANK = 5  # what fits in the push constants


class _PaddedDim(NamedTuple):
    """One dimension: its size in the result, its size and stride in the input, and the padding before it."""

    out_size: int
    size: int
    stride: int
    before: int

    @property
    def unpadded(self) -> bool:
        return self.before == 0 and self.size == self.out_size


def _margins(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """Converts the `pad` argument of `F.pad` into (before, after) for each dimension, from first to last."""
    return [(0, 0)] * (rank - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))


def _allows(mode: str, size: int, before: int, after: int) -> bool:
    """Whether `mode` can pad a dimension of `size` by these amounts."""
    if mode == "constant":
        return size + min(before, 0) + min(after, 0) >= 0
    if mode == "circular":
        return 0 <= before <= size and 0 <= after <= size
    return size + before + after >= 0 and (mode == "replicate" or (before < size and after < size))


def check(input: torch.Tensor, pad: Sequence[int], mode: str, value: Any) -> torch.Tensor:
    sides, rank = len(pad) // 2, input.dim()
    if mode not in _MODES or len(pad) % 2 or sides > rank:
        raise RuntimeError(f"pad: mode {mode!r} cannot pad input {tuple(input.shape)} by {tuple(pad)}")
    if mode != "constant" and not (1 <= sides <= 3 and rank - sides in (1, 2)):
        raise RuntimeError(
            f"pad: mode {mode!r} pads the last 1 to 3 dimensions and needs 1 or 2 more, but got {sides} of {rank}"
        )
    if mode in _EDGES and any(size == 0 for size in input.shape[-sides - 1 :]):
        raise RuntimeError(f"pad: in mode {mode!r} only the batch may be empty, but input is {tuple(input.shape)}")
    margins = _margins(pad, rank)
    first = rank - sides
    if not all(_allows(mode, input.shape[dim], *margins[dim]) for dim in range(first, rank)):
        raise RuntimeError(f"pad: {tuple(pad)} is too much for input {tuple(input.shape)} in mode {mode!r}")
    shape = [size + before + after for size, (before, after) in zip(input.shape, margins, strict=True)]
    if mode == "constant" and all(amount <= 0 for amount in pad):
        return torch.empty_like(input[tuple(slice(size) for size in shape)])
    if mode in _EDGES and all(size == 0 for size in shape[first:]):
        raise RuntimeError(f"pad: {tuple(pad)} leaves nothing of input {tuple(input.shape)}")
    if mode in _EDGES and input.dtype == torch.bool:
        raise NotImplementedError(f"pad: input cannot be {input.dtype} in mode {mode!r}")
    return input.new_empty(shape) if mode == "circular" else images.result(input, shape)


def reference(input: torch.Tensor, pad: Sequence[int], mode: str, value: Any) -> torch.Tensor:
    return torch.constant_pad_nd(input, pad, value) if mode == "constant" else torch.ops.aten.pad(input, pad, mode)


def _dims(result: Operand, input: Operand, pad: Sequence[int]) -> list[_PaddedDim]:
    """Returns the dimensions, fastest first, with unpadded neighbours merged where the input's strides allow."""
    margins = _margins(pad, len(input.shape))
    dims: list[_PaddedDim] = []
    for i in sorted(range(len(margins)), key=lambda i: (result.shape[i] == 1, result.strides[i])):
        dim = _PaddedDim(result.shape[i], input.shape[i], input.strides[i] if input.shape[i] > 1 else 0, margins[i][0])
        if dims and dims[-1].unpadded and dim.unpadded and dim.stride == dims[-1].size * dims[-1].stride:
            dims[-1] = dims[-1]._replace(out_size=dims[-1].size * dim.size, size=dims[-1].size * dim.size)
        elif not (dim.unpadded and dim.size == 1):
            check_indexable("a padded dimension of the input", max(dim.before, dim.out_size - dim.before))
            dims.append(dim)
    return dims or [_PaddedDim(1, 1, 1, 0)]


def _plan_fill_and_copy(planner: Planner, result: Operand, input: Operand, pad: Sequence[int], element: bytes) -> None:
    """Plans constant padding as a fill and a copy, for an input that is empty or has too many dimensions."""
    strided.fill(planner, result, element)
    margins = _margins(pad, len(input.shape))
    kept = [size + min(before, 0) + min(after, 0) for size, (before, after) in zip(input.shape, margins, strict=True)]

    def inside(tensor: Operand, sign: int) -> Operand:
        skip = sum(max(sign * before, 0) * stride for (before, _), stride in zip(margins, tensor.strides, strict=True))
        return tensor.view(kept, tensor.strides, skip)

    if 0 not in kept:
        strided.copy(planner, inside(result, 1), inside(input, -1))


def plan(planner: Planner, result: Operand, input: Operand, pad: Sequence[int], mode: str, value: Any) -> None:
    element = strided.element_of(value if any(amount > 0 for amount in pad) else 0, input.dtype)
    first, *others = dims = _dims(result, input, pad)
    if len(dims) > _MAX_RANK or input.numel == 0:
        _plan_fill_and_copy(planner, result, input, pad, element)
        return
    vector = result.vector(first.out_size)
    aligned = input.vector(first.size, first.before, *(dim.stride for dim in others)) >= vector
    out_sizes = [first.out_size // vector, *(dim.out_size for dim in others)]
    planner.launch_each(
        "pad",
        result.numel // vector,
        accessed=2 * result.numel * input.itemsize,
        SIZE=input.itemsize,
        RANK=len(dims),
        VECTOR=vector,
        MODE=_MODES.index(mode),
        GATHER=not (first.stride == 1 and aligned and (first.unpadded or mode == "constant")),
        source=input,
        target=result,
        pattern=strided.pattern(element),
        out_sizes=tuple(word for size in out_sizes[: _MAX_RANK - 1] for word in divisor(size)),
        sizes=tuple(dim.size for dim in dims),
        strides=tuple(dim.stride for dim in dims),
        before=tuple(dim.before for dim in dims),
    )


pad = Operator(
    '_pad(Tensor input, SymInt[] pad, str mode="constant", Scalar value=0) -> Tensor', check, reference, plan
)
