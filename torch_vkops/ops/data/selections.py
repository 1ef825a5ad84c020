"""Converts PyTorch's forms of indexing into the view and the index tensors that ops/data/gather.py takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_vkops.dispatch import checks
from torch_vkops.errors import OutOfRangeError, warn
from torch_vkops.ops.common.layout import broadcast
from torch_vkops.ops.data.gather import INDEX_DTYPES
from torch_vkops.ops.mask import counts as counting
from torch_vkops.ops.mask.nonzero import nonzero
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import tensors

MASK_DTYPES = (torch.bool, torch.uint8)


class Selection(NamedTuple):
    """A view whose first dimensions are the indexed ones, and an index tensor for each of those dimensions."""

    view: torch.Tensor
    indices: list[torch.Tensor]


def check_index(
    operator: str,
    input: torch.Tensor,
    index: torch.Tensor,
    dtypes: Sequence[torch.dtype] = INDEX_DTYPES,
    error: type[Exception] = RuntimeError,
) -> None:
    """Raises unless `index` is on the device of `input` and has one of `dtypes`."""
    checks.same_device(operator, input=input, index=index)
    if index.dtype not in dtypes:
        raise error(f"{operator}: index must be {' or '.join(map(str, dtypes))}, but is {index.dtype}")


def check_vector(operator: str, index: torch.Tensor, error: type[Exception] = IndexError) -> None:
    if index.dim() > 1:
        raise error(f"{operator}: index must be a vector or a scalar, but has shape {tuple(index.shape)}")


def _selection(input: torch.Tensor, dims: Sequence[int], indices: Sequence[torch.Tensor], at: int) -> Selection:
    """Selects along `dims` with `indices`. In the result, the index dimensions follow the first `at` of the others."""
    if all(index.numel() for index in indices) and any(input.size(d) == 0 for d in dims):
        raise OutOfRangeError("index is out of bounds for dimension with size 0")
    others = [d for d in range(input.dim()) if d not in dims]
    rank, start = max(index.dim() for index in indices), len(dims) + at
    shape, strides = ([each[d] for d in (*dims, *others)] for each in (input.shape, input.stride()))
    shape[start:start], strides[start:start] = [1] * rank, [0] * rank
    shapes = ((*[1] * (at + rank - index.dim()), *index.shape, *[1] * (len(others) - at)) for index in indices)
    return Selection(input.as_strided(shape, strides), [i.view(own) for i, own in zip(indices, shapes, strict=True)])


def slices(operator: str, input: torch.Tensor, dim: int, index: torch.Tensor) -> Selection:
    """Selects whole slices along `dim`, as `index_select` does. A 0-dim input counts as a vector of one element."""
    dim = checks.dimension(operator, dim, input.dim())
    return _selection(torch.atleast_1d(input), [dim], [index], dim)


def elements(operator: str, input: torch.Tensor, dim: int, index: torch.Tensor) -> Selection:
    """Selects one element for each element of `index`, as `torch.gather` does."""
    dim = checks.dimension(operator, dim, input.dim())
    input, index = torch.atleast_1d(input, index)
    if input.dim() != index.dim() or any(index.size(d) > size for d, size in enumerate(input.shape) if d != dim):
        raise RuntimeError(
            f"{operator}: index must have as many dimensions as input and be no larger apart from dimension {dim}, "
            f"but their shapes are {tuple(index.shape)} and {tuple(input.shape)}"
        )
    shape = [input.size(dim), *(1 if d == dim else size for d, size in enumerate(index.shape))]
    return Selection(input.as_strided(shape, (input.stride(dim), *input.stride())), [index])


def _check_count(input: torch.Tensor, count: int) -> None:
    if count > input.dim():
        raise IndexError(f"too many indices for tensor of dimension {input.dim()} (got {count})")


def subscripts(input: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Selection:
    """Selects `input[indices]`, where None stands for a whole dimension. Pass masks through `without_masks` first."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    _check_count(input, len(indices))
    if not given:
        raise IndexError("at least one index must be provided")
    for index in given.values():
        check_index("index", input, index, error=IndexError)
    shapes = [tuple(index.shape) for index in given.values()]
    try:
        broadcast("index", shapes)
    except RuntimeError:
        raise IndexError(f"shape mismatch: indexing tensors could not be broadcast together: {shapes}") from None
    adjacent = max(given) - min(given) < len(given)
    return _selection(input, list(given), list(given.values()), min(given) if adjacent else 0)


def count_masks(indices: Sequence[torch.Tensor | None]) -> tuple[list[torch.Tensor], list[int]]:
    """Returns the counts of each mask among the subscripts, and how many elements each selects, which it waits for."""
    counts = []
    for index in indices:
        if index is not None and index.dtype in MASK_DTYPES:
            if index.dtype == torch.uint8:
                warn("indexing with dtype torch.uint8 is now deprecated, please use a dtype torch.bool instead.")
            counts.append(counting.count(index))
    return counts, list(map(counting.total, counts))


def without_masks(
    input: torch.Tensor, indices: Sequence[torch.Tensor | None], counts: Sequence[torch.Tensor], sizes: Sequence[int]
) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """Returns a view of `input` and integer subscripts that select the same elements, given `count_masks(indices)`.

    The view joins the dimensions of a mask if their strides allow it, so that one index tensor serves for all.
    """
    _check_count(input, len(indices))
    counted, integers = zip(counts, sizes, strict=True), list[torch.Tensor | None]()
    for index in indices:
        if index is None or index.dtype not in MASK_DTYPES:
            integers.append(index)
            continue
        checks.same_device("index", input=input, index=index)
        first, end, shape, strides = len(integers), len(integers) + index.dim(), input.shape, input.stride()
        if first == end:
            raise NoShader("its mask has no dimensions")
        if index.shape != shape[first:end]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor, "
                f"{list(shape[first:])} from where the mask applies"
            )
        if all(strides[d] == shape[d + 1] * strides[d + 1] for d in range(first, end - 1)):
            joined = (*shape[:first], index.numel(), *shape[end:])
            input, index = input.as_strided(joined, (*strides[:first], *strides[end - 1 :])), index.reshape(-1)
        coordinates = nonzero(index, *next(counted))
        integers += [coordinates.squeeze(1)] if index.dim() == 1 else coordinates.unbind(1)
    return input, integers


def has_mask(indices: Sequence[torch.Tensor | None]) -> bool:
    return any(index is not None and index.dtype in MASK_DTYPES for index in indices)


def only_mask(input: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """Returns the mask, viewed to broadcast against `input`, if the only subscript is a valid mask. Otherwise None."""
    given = [(d, index) for d, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        return None
    (first, mask), *_ = given
    if mask.dtype != torch.bool or len(indices) > input.dim() or mask.shape != input.shape[first : first + mask.dim()]:
        return None
    return mask.view((*mask.shape, *[1] * (input.dim() - first - mask.dim())))


def uploaded(input: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None] | None:
    """Returns `indices` with any CPU tensors moved to the device of `input`, or None if none needs to move."""
    if not any(index is not None and index.is_cpu for index in indices) or not tensors.is_ours(input):
        return None
    return [index.to(input.device) if index is not None and index.is_cpu else index for index in indices]
