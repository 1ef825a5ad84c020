"""`Operand`, a tensor as a plan sees it, and helpers for strides and dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from torch_vkops.plan.symbols import gcd

MAX_INDEX = 2**31 - 1  # shaders index elements with 32-bit signed integers
VECTOR_BYTES = 16  # the widest load or store in a shader

# The type codes of csrc_shaders/include/types.glsl: a kind, plus the size in bytes.
_FLOAT, _BFLOAT, _SIGNED, _UNSIGNED, _BOOL = (kind << 8 for kind in range(5))
_KINDS = {
    _FLOAT: (torch.float32, torch.float16),
    _BFLOAT: (torch.bfloat16,),
    _SIGNED: (torch.int8, torch.int16, torch.int32, torch.int64),
    _UNSIGNED: (torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    _BOOL: (torch.bool,),
}
TYPE_CODES = {dtype: kind | dtype.itemsize for kind, dtypes in _KINDS.items() for dtype in dtypes}
FLOATS = _KINDS[_FLOAT] + _KINDS[_BFLOAT]


def opaque_code(dtype: torch.dtype) -> int:
    """Returns the type code of the unsigned integer of `dtype`'s size, for copying elements bit for bit."""
    return _UNSIGNED | dtype.itemsize


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Returns strides with no gaps. `order` lists the dimensions from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int] | None = None) -> bool:
    """Whether a layout has no gaps or overlap with its dimensions in `order`; by default, whether it is contiguous."""
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape, order), strict=True))


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Returns the dimensions from outermost (largest stride) to innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def channels_last_order(rank: int) -> tuple[int, ...]:
    """Returns the dimensions of a channels-last tensor, from outermost to innermost."""
    return 0, *range(2, rank), 1


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements that a layout spans in memory, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Operand:
    """A tensor's layout within one of a plan's buffers. `slot` is that buffer's index in the plan."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # the slot's address modulo VECTOR_BYTES
    offset: int = 0  # bytes from the slot's address

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def code(self) -> int:
        """The dtype's type code, as shaders take it."""
        return TYPE_CODES[self.dtype]

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from outermost to innermost."""
        return memory_order(self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        return is_dense(self.shape, self.strides, order)

    def row_gap(self, order: Sequence[int] | None = None) -> int | None:
        """Returns the elements skipped after each row, a row being the innermost dimension in `order`.

        That is 0 for a dense operand, and None for one that is not even a slice of the columns of a dense tensor.
        """
        if self.is_dense(order):
            return 0
        *outer, inner = range(len(self.shape)) if order is None else order
        pitch = next((self.strides[dim] for dim in reversed(outer) if self.shape[dim] != 1), 0)
        wider = [pitch if dim == inner else size for dim, size in enumerate(self.shape)]
        fits = all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense_strides(wider, order), strict=True)
        )
        return pitch - self.shape[inner] if fits and pitch > self.shape[inner] else None

    def view(self, shape: Sequence[int], strides: Sequence[int] | None = None, skip: int = 0) -> Operand:
        """Returns another layout of the same memory, starting `skip` elements in. It is contiguous by default."""
        strides = dense_strides(shape) if strides is None else tuple(strides)
        return replace(self, shape=tuple(shape), strides=strides, offset=self.offset + skip * self.itemsize)

    def permute(self, *dims: int) -> Operand:
        return self.view([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def as_real(self) -> Operand:
        """Returns a complex operand's parts along a new last dimension, as `torch.view_as_real` does."""
        strides = *(2 * stride for stride in self.strides), 1
        return replace(self, shape=(*self.shape, 2), strides=strides, dtype=self.dtype.to_real())

    def vector(self, *counts: int, most: int = VECTOR_BYTES) -> int:
        """Returns the widest aligned vector access, in elements, that divides `most` and each of `counts`."""
        start = (self.misalignment + self.offset) // self.itemsize
        return gcd(VECTOR_BYTES // self.itemsize, most, start, *counts)
