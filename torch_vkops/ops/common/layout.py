"""Computes the shape and memory order that PyTorch gives a result whose operands broadcast. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_vkops.plan.operand import is_dense


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def broadcast(operator: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                raise RuntimeError(
                    f"{operator}: The size of tensor a ({result[dim]}) must match the size of tensor b ({size}) "
                    f"at non-singleton dimension {dim}"
                )
    return tuple(result)


def expanded(shape: Sequence[int], strides: Sequence[int], to: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a layout after broadcasting to the shape `to`, with 0 in each broadcast dimension."""
    new = len(to) - len(shape)
    return (0,) * new + tuple(s if a == b else 0 for s, a, b in zip(strides, shape, to[new:], strict=True))


def result_order(shape: tuple[int, ...], operands: Sequence[Strided]) -> tuple[int, ...]:
    """Returns the dimensions of a pointwise result from slowest to fastest, as PyTorch's TensorIterator orders them.

    The order of two dimensions is decided by the first operand whose strides tell them apart.
    """
    rank = len(shape)
    if all(operand.shape == shape for operand in operands):
        for usual in (tuple(range(rank)), (0, 2, 3, 1)):
            if len(usual) == rank and all(is_dense(*operand, usual) for operand in operands):
                return usual
    strides = [expanded(*operand, shape) for operand in operands]

    def is_slower(a: int, b: int) -> bool | None:
        for own in strides:
            if own[a] != 0 and own[b] != 0 and (own[a] != own[b] or shape[a] > shape[b]):
                return bool(own[a] >= own[b])
        return None

    dims = list(reversed(range(rank)))
    for moving in range(1, rank):
        for other in reversed(range(moving)):
            slower = is_slower(dims[other], dims[moving])
            if slower:
                dims[other], dims[moving], moving = dims[moving], dims[other], other
            elif slower is not None:
                break
    return tuple(reversed(dims))
