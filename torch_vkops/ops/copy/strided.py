"""Plans for copying, casting and filling tensors with any strides."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.ops.common import walk
from torch_vkops.ops.copy import float8
from torch_vkops.plan.operand import TYPE_CODES, VECTOR_BYTES, Operand, opaque_code
from torch_vkops.plan.planner import NoShader, Planner, divisor
from torch_vkops.plan.symbols import computed, gcd

_MAX_RANK = 6  # what fits in the push constants
_TAIL_WORTH_A_LAUNCH = 1 << 16  # above this many elements, vector accesses are worth a second launch for the tail


class _CopyDim(NamedTuple):
    """One dimension of a copy: its size, and its strides in the target and the source."""

    size: int
    target: int
    source: int


def _by_stride(target: Operand) -> list[int]:
    """Returns the dimensions from the largest stride to the smallest."""
    return sorted(range(len(target.shape)), key=target.strides.__getitem__)[::-1]


def _as_dims(dims: Sequence[walk.Dim]) -> list[_CopyDim]:
    """Converts the dimensions of a (target, source) walk, and drops those of size 1."""
    return [_CopyDim(size, *strides) for size, strides in dims if size > 1]


def _pieces(target: Operand, source: Operand) -> Iterator[tuple[Operand, Operand, list[_CopyDim]]]:
    """Yields (target, source, dimensions) for each launch of a copy or fill.

    There is one launch, except that a long 1-D copy that is not a whole number of vectors has a second for its tail.
    """
    first, *others = _as_dims(walk.merged(_by_stride(target), target, source)) or [_CopyDim(1, 1, 1)]
    tail = first.size % VECTOR_BYTES if first.size > _TAIL_WORTH_A_LAUNCH and not others else 0
    body = first.size - tail
    yield target, source, [first._replace(size=body), *others]
    if tail:
        rest = target.view((), skip=body * first.target), source.view((), skip=body * first.source)
        yield *rest, [first._replace(size=tail)]


def _vector(target: Operand, dims: list[_CopyDim], most: int = VECTOR_BYTES) -> int:
    """Returns how many elements of the target fit in one aligned store."""
    return target.vector(dims[0].size, *(dim.target for dim in dims[1:]), most=most) if dims[0].target == 1 else 1


def _in_vectors(dims: list[_CopyDim], vector: int) -> list[_CopyDim]:
    """Rescales the fastest dimension to count vectors instead of elements."""
    return [_CopyDim(dims[0].size // vector, dims[0].target * vector, dims[0].source * vector), *dims[1:]]


def _arguments(dims: list[_CopyDim]) -> dict[str, Any]:
    """Returns the arguments that copy/copy.glsl and copy/fill.comp share."""
    return walk.slices([walk.Dim(size, (target, source)) for size, target, source in dims], _MAX_RANK) | {
        "sizes": tuple(word for dim in dims[:_MAX_RANK] for word in divisor(dim.size)),
        "target_strides": tuple(dim.target if dim.size > 1 else 0 for dim in dims[:_MAX_RANK]),
    }


def _conversion(source: torch.dtype, target: torch.dtype) -> tuple[str, dict[str, Any]]:
    """Returns the shader that copies from one dtype to another, and the constants that name the two."""
    if source == target:
        return "copy", {"FROM": opaque_code(source), "TO": opaque_code(target)}
    if source in TYPE_CODES and target in TYPE_CODES:
        return "copy", {"FROM": TYPE_CODES[source], "TO": TYPE_CODES[target]}
    if source in float8.CODES and target in float8.CODES:
        return "copy_float8", float8.constants(source, target)
    raise NoShader(f"no shader converts {source} to {target}")


def _plan_piece(planner: Planner, target: Operand, source: Operand, dims: list[_CopyDim], valid: int = 0) -> None:
    """Adds one launch of copy/copy.glsl.

    If `valid` is not 0, only that many elements of the fastest dimension are read, and the rest become zeros.
    """
    shader, types = _conversion(source.dtype, target.dtype)
    vector = _vector(target, dims, most=VECTOR_BYTES // source.itemsize)
    step = dims[0].source
    adjacent = step == 1 and source.vector(*(dim.source for dim in dims[1:]), most=vector) == vector
    nbytes = target.itemsize * math.prod(dim.size for dim in dims)
    nbytes += source.itemsize * math.prod(dim.size for dim in dims if dim.source)
    dims = _in_vectors(dims, vector)
    fastest = min((dim for dim in dims[1:] if dim.source), key=lambda dim: abs(dim.source), default=None)
    if fastest and abs(fastest.source) < abs(step) and not valid and len(dims) < _MAX_RANK:
        # A transpose. To coalesce both sides, a few invocations write a run of the target, and the next ones move along
        # the source's fastest dimension.
        first, run = dims[0], gcd(dims[0].size, 4)
        dims.remove(fastest)
        dims[:1] = [
            first._replace(size=run),
            fastest,
            _CopyDim(first.size // run, first.target * run, first.source * run),
        ]
    planner.launch_each(
        shader,
        nbytes=nbytes,
        **types,
        VECTOR=vector,
        GATHER=bool(valid) or not adjacent,
        PADDED=bool(valid),
        source=source,
        target=target,
        source_strides=tuple(dim.source if dim.size > 1 else 0 for dim in dims[:_MAX_RANK]),
        step=step,
        valid=valid,
        **_arguments(dims),
    )


def copy(planner: Planner, target: Operand, source: Operand) -> None:
    """Plans a copy, with a cast if the dtypes differ. The operands must have one shape and must not overlap."""
    if source.dtype == torch.complex64 and target.dtype in TYPE_CODES and target.dtype != torch.bool:
        parts = source.as_real()
        source = parts.view(source.shape, parts.strides[:-1])
    if target.dtype == torch.complex64 and source.dtype in TYPE_CODES:
        copy_padded(planner, target.as_real(), source.view((*source.shape, 1), (*source.strides, 0)))
        return
    for piece in _pieces(target, source):
        _plan_piece(planner, *piece)


def copy_padded(planner: Planner, target: Operand, source: Operand) -> None:
    """Plans a copy into a target whose last dimension is contiguous, may be longer, and is padded with zeros."""
    if target.shape == source.shape:
        copy(planner, target, source)
        return
    outer = _as_dims(walk.merged([dim for dim in _by_stride(target) if dim < len(target.shape) - 1], target, source))
    step = source.strides[-1] if source.shape[-1] > 1 else 0
    _plan_piece(planner, target, source, [_CopyDim(target.shape[-1], 1, step), *outer], source.shape[-1])


@computed
def element_of(value: Any, dtype: torch.dtype, count: int = 2) -> bytes:
    """Returns the bytes of `value` in `dtype`, or raises, as the CPU does when it fills `count` elements.

    The count matters because the CPU lets a value overflow to infinity only when it fills a single element.
    """
    return bytes(torch.empty(min(count, 2), dtype=dtype, device="cpu").fill_(value)[:1].view(torch.uint8).tolist())


@computed
def pattern(element: bytes) -> tuple[int, ...]:
    """Returns the four 32-bit words of a vector that repeats `element`."""
    return struct.unpack("<4I", element * (VECTOR_BYTES // len(element)))


def fill(planner: Planner, target: Operand, element: bytes) -> None:
    """Plans writing the bytes `element` to every element of `target`."""
    for start, _, dims in _pieces(target, target):
        vector = _vector(start, dims)
        named = _arguments(_in_vectors(dims, vector))
        named["nbytes"] = named["count"] * vector * target.itemsize
        planner.launch_each(
            "fill", SIZE=target.itemsize, VECTOR=vector, target=start, pattern=pattern(element), **named
        )


def dense(
    planner: Planner, source: Operand, order: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Operand:
    """Returns `source` if it is dense in `order` and has `dtype`. Otherwise plans a scratch copy and returns that."""
    if source.is_dense(order) and dtype in (None, source.dtype):
        return source
    result = planner.scratch(source.shape, dtype or source.dtype, order)
    copy(planner, result, source)
    return result


def in_rows(planner: Planner, source: Operand, order: Sequence[int] | None = None) -> Operand:
    """As `dense`, but also keeps a slice of the columns of a dense tensor, if its rows allow accesses as wide."""
    gap, length = source.row_gap(order), source.shape[order[-1] if order else -1]
    if gap and source.vector(length, gap, most=4) == gcd(length, 4, VECTOR_BYTES // source.itemsize):
        return source
    return dense(planner, source, order)


def aligned(planner: Planner, source: Operand, count: int) -> Operand:
    """Returns `source`, or a copy unless it is contiguous and each `count` of its elements can be one load."""
    if source.is_dense() and source.vector(most=count) == count:
        return source
    copy(planner, result := planner.scratch(source.shape, source.dtype), source)
    return result


def staged(
    planner: Planner, result: Operand, order: Sequence[int] | None, plan: Callable[..., None], *rest: Any
) -> None:
    """Calls `plan` for a scratch result that is dense in `order`, and then copies that to `result`."""
    target = planner.scratch(result.shape, result.dtype, order)
    plan(planner, target, *rest)
    copy(planner, result, target)
