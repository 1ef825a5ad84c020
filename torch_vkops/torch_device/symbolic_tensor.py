"""Symbolic tensors: placeholder tensors whose sizes and strides may be symbols (plan/symbols.py).

PyTorch's C++ code cannot take symbols, so the views and factories that kernels use are written out here, with the
strides that PyTorch gives. Anything else raises `Untraceable`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from torch_vkops.plan.operand import channels_last_order, dense_strides, extent, is_dense, memory_order
from torch_vkops.plan.planner import check_representable
from torch_vkops.torch_device.placeholders import PlaceholderBuffer
from torch_vkops.torch_device.registration import DEVICE

aten = torch.ops.aten
HANDLERS: dict[Any, Callable[..., Any]] = {}  # what to call for each operator, in place of the dispatcher


class Untraceable(Exception):
    """Raised when a kernel does something that a symbolic tensor cannot follow."""


def _sizes(given: Sequence[Any]) -> tuple[int, ...]:
    """Accepts sizes as one sequence or as separate arguments, as PyTorch's methods do."""
    return tuple(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)


def _order(memory_format: torch.memory_format, rank: int) -> Sequence[int]:
    """Returns the dimensions of a memory format, from outermost to innermost."""
    if memory_format == torch.contiguous_format:
        return range(rank)
    if {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format) != rank:
        raise Untraceable(f"{memory_format} at rank {rank}")
    return channels_last_order(rank)


def _view_strides(old: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> tuple[int, ...] | None:
    """Returns the strides that show a layout in the shape `new`, or None if that takes a copy.

    Each run of old dimensions that is evenly spaced in memory must be covered by a run of new ones.
    """
    if not old:
        return (1,) * len(new)
    found: list[int] = []  # from the last dimension backwards
    step, run = strides[-1], 1
    for dim in reversed(range(len(old))):
        run *= old[dim]
        if dim == 0 or (old[dim - 1] != 1 and strides[dim - 1] != run * step):
            covered = 1
            for size in reversed(new[: len(new) - len(found)]):
                if size != 1 and covered >= run:
                    break
                found.append(covered * step)
                covered *= size
            if covered != run:
                return None
            step, run = strides[dim - 1], 1
    return tuple(reversed(found)) if len(found) == len(new) else None


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any = DEVICE) -> Any:
    """Returns a symbolic tensor on a new placeholder buffer."""
    if min((*shape, *strides), default=0) < 0:
        raise Untraceable("a negative size or stride")
    buffer = PlaceholderBuffer(extent(shape, strides) * dtype.itemsize)
    check_representable("a size or stride", [buffer.nbytes, *strides])
    return SymbolicTensor(buffer, shape, strides, dtype, 0, torch.device(device))


_Base: Any = torch.Tensor  # the methods below take fewer forms of argument than those that they override


class SymbolicTensor(_Base):
    """A layout on a placeholder buffer. A 0-dim one on the CPU stands for a scalar, and `value` is its item."""

    is_symbolic = True
    shape: tuple[int, ...] = ()  # these three hide the base class's properties, so that instances can set them
    dtype: Any = None
    device: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # With this policy, C++ code that asks for a size gets to `__torch_dispatch__`.
        return cls._make_wrapper_subclass(cls, (), device="meta", dispatch_sizes_strides_policy="sizes")

    def __init__(
        self,
        buffer: PlaceholderBuffer,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        offset: int = 0,
        device: torch.device = DEVICE,
        value: Any = None,
    ) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self._buffer, self._strides, self._offset, self._value = buffer, tuple(strides), offset, value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in HANDLERS:
            raise Untraceable(function)
        return HANDLERS[function](*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, *args: Any, **kwargs: Any) -> Any:
        raise Untraceable(function)

    def __repr__(self) -> str:
        return f"SymbolicTensor({self.shape}, {self._strides}, {self.dtype})"

    itemsize = property(lambda self: self.dtype.itemsize)
    ndim = property(lambda self: len(self.shape))
    is_cpu = property(lambda self: self.device.type == "cpu")

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def storage_offset(self) -> int:
        return self._offset

    def untyped_storage(self) -> Any:
        return SimpleNamespace(buffer=self._buffer)

    def item(self) -> Any:
        if self._value is None:
            raise Untraceable("item")
        return self._value

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def is_neg(self) -> bool:
        return False

    is_conj = is_neg

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        self._refuse_empty()
        return is_dense(self.shape, self._strides, _order(memory_format, self.dim()))

    def new_empty(self, *shape: Any, **options: Any) -> Any:
        return self.new_empty_strided(_sizes(shape), dense_strides(_sizes(shape)), **options)

    def new_empty_strided(self, shape: Any, strides: Any, dtype: Any = None, device: Any = None) -> Any:
        return empty(shape, strides, dtype or self.dtype, device or self.device)

    def empty_like(self, memory_format: torch.memory_format | None = None, **options: Any) -> Any:
        self._refuse_empty()
        shape, strides = self.shape, self._strides
        if memory_format not in (None, torch.preserve_format):
            strides = dense_strides(shape, _order(memory_format, len(shape)))
        elif not is_dense(shape, strides, memory_order(strides)):
            if 0 in strides:
                raise Untraceable("the memory order of an expanded tensor")
            strides = dense_strides(shape, sorted(range(len(shape)), key=lambda d: (-strides[d], -shape[d])))
        return self.new_empty_strided(shape, strides, **options)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return self if self.is_contiguous(memory_format) else self.clone(memory_format=memory_format)

    def to(self, dtype: torch.dtype) -> Any:
        return self if dtype == self.dtype else HANDLERS[aten._to_copy.default](self, dtype=dtype)

    def clone(self, **options: Any) -> Any:
        return HANDLERS[aten.clone.default](self, **options)

    def copy_(self, source: Any) -> Any:
        return HANDLERS[aten.copy_.default](self, source)

    def fill_(self, value: Any) -> Any:
        return HANDLERS[aten.fill_.Scalar](self, value)

    def mean(self, dim: Sequence[int], keepdim: bool = False) -> Any:
        return HANDLERS[aten.mean.dim](self, list(dim), keepdim)

    def permute(self, *dims: Any) -> Any:
        return self.as_strided([self.shape[dim] for dim in _sizes(dims)], [self._strides[dim] for dim in _sizes(dims)])

    def movedim(self, source: int, target: int) -> Any:
        dims = list(range(self.dim()))
        dims.insert(target % self.dim(), dims.pop(source))
        return self.permute(dims)

    def transpose(self, a: int, b: int) -> Any:
        dims = list(range(self.dim()))
        dims[a], dims[b] = dims[b], dims[a]
        return self.permute(dims)

    def t(self) -> Any:
        return self.transpose(0, -1)

    def unsqueeze(self, dim: int) -> Any:
        shape, strides, dim = list(self.shape), list(self._strides), dim % (self.dim() + 1)
        strides.insert(dim, shape[dim] * strides[dim] if dim < len(shape) else 1)
        shape.insert(dim, 1)
        return self.as_strided(shape, strides)

    def squeeze(self, dim: int | None = None) -> Any:
        chosen = range(self.dim()) if dim is None else [dim % self.dim()]
        return self.permute([d for d in range(self.dim()) if d not in chosen or self.shape[d] != 1])

    def expand(self, *sizes: Any) -> Any:
        shape, strides = list(self.shape), list(self._strides)
        for dim, size in zip(range(-1, -len(_sizes(sizes)) - 1, -1), reversed(_sizes(sizes)), strict=True):
            if -dim > len(shape):
                strides.insert(0, shape[0] * strides[0] if self.shape else 0)
                shape.insert(0, 1)
            if size != shape[dim]:
                if shape[dim] != 1 or size < 0:
                    raise Untraceable("expand")
                shape[dim], strides[dim] = size, 0
        return self.as_strided(shape, strides)

    def view(self, *sizes: Any, copy: bool = False) -> Any:
        self._refuse_empty()
        shape = [self.numel() // -math.prod(_sizes(sizes)) if size == -1 else size for size in _sizes(sizes)]
        if math.prod(shape) != self.numel() or min(shape, default=1) < 1:
            raise Untraceable("a shape with another number of elements")
        if (strides := _view_strides(self.shape, self._strides, shape)) is not None:
            return self.as_strided(shape, strides)
        if not copy:
            raise Untraceable("a view that needs a copy")
        return self.contiguous().view(shape)

    reshape = functools.partialmethod(view, copy=True)

    def flatten(self) -> Any:
        return self if self.dim() == 1 else self.reshape(self.numel())

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return SymbolicTensor(self._buffer, shape, strides, self.dtype, self._offset, self.device)

    def _refuse_empty(self) -> None:
        """PyTorch has rules of its own for the strides of tensors with no elements."""
        if 0 in self.shape:
            raise Untraceable("an empty tensor")


def _at_least_1d(*tensors: SymbolicTensor) -> Any:
    first, *others = (tensor if tensor.dim() else tensor.unsqueeze(0) for tensor in tensors)
    return (first, *others) if others else first


HANDLERS[torch.empty_like] = SymbolicTensor.empty_like
HANDLERS[torch.atleast_1d] = _at_least_1d
HANDLERS[aten._unsafe_view] = SymbolicTensor.view
HANDLERS[aten.reshape.default] = SymbolicTensor.reshape
