"""Plans for copying, casting and filling tensors with any strides."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.kernels.operand import TYPE_CODES, VECTOR_BYTES, Operand, opaque_code
from torch_vkops.kernels.plan import NoShader, Planner, divisor

_MAX_RANK = 6  # what fits in the push constants
_TAIL_WORTH_A_LAUNCH = 1 << 16


class _Dim(NamedTuple):
    size: int
    target: int
    source: int


def _merged(shape: Sequence[int], target: Sequence[int], source: Sequence[int]) -> list[_Dim]:
    """The dimensions, fastest in the target first, with neighbours joined where both sides allow."""
    dims: list[_Dim] = []
    for dim in sorted(map(_Dim, shape, target, source), key=lambda dim: dim.target):
        if dims and dim[1:] == (dims[-1].size * dims[-1].target, dims[-1].size * dims[-1].source):
            dims[-1] = dims[-1]._replace(size=dims[-1].size * dim.size)
        elif dim.size > 1:
            dims.append(dim)
    return dims


def _pieces(target: Operand, source: Operand) -> Iterator[tuple[Operand, Operand, list[_Dim]]]:
    """Cuts a job into launches: a long odd run into vectors and a tail, and a high rank into slices."""
    dims = _merged(target.shape, target.strides, source.strides) or [_Dim(1, 1, 1)]
    parts = [(0, 0, dims)]
    if len(dims) == 1 and dims[0].size > _TAIL_WORTH_A_LAUNCH and (tail := dims[0].size % VECTOR_BYTES):
        body = dims[0]._replace(size=dims[0].size - tail)
        parts = [(0, 0, [body]), (body.size * body.target, body.size * body.source, [body._replace(size=tail)])]
    elif len(dims) > _MAX_RANK:
        sliced = sorted(dims[1:])[: len(dims) - _MAX_RANK]
        kept = [dim for dim in dims if dim not in sliced]
        parts = []
        for index in itertools.product(*(range(dim.size) for dim in sliced)):
            steps = list(zip(index, sliced, strict=True))
            parts.append((sum(i * dim.target for i, dim in steps), sum(i * dim.source for i, dim in steps), kept))
    for to, start, part in parts:
        yield target.view((), skip=to), source.view((), skip=start), part


def _vector(target: Operand, dims: list[_Dim], most: int = VECTOR_BYTES) -> int:
    return target.vector(dims[0].size, *(dim.target for dim in dims[1:]), most=most) if dims[0].target == 1 else 1


def _in_vectors(dims: list[_Dim], vector: int) -> list[_Dim]:
    return [_Dim(dims[0].size // vector, dims[0].target * vector, dims[0].source * vector), *dims[1:]]


def _walk(dims: list[_Dim]) -> dict[str, Any]:
    return {
        "RANK": len(dims),
        "count": math.prod(dim.size for dim in dims),
        "sizes": tuple(word for dim in dims for word in divisor(dim.size)),
        "target_strides": tuple(dim.target if dim.size > 1 else 0 for dim in dims),
    }


def _launch_copy(planner: Planner, target: Operand, source: Operand, dims: list[_Dim], valid: int = 0) -> None:
    if target.dtype == source.dtype:
        source_code = target_code = opaque_code(target.dtype)
    elif target.dtype in TYPE_CODES and source.dtype in TYPE_CODES:
        source_code, target_code = source.code, target.code
    else:
        raise NoShader(f"no shader converts {source.dtype} to {target.dtype}")
    vector = _vector(target, dims, most=VECTOR_BYTES // source.itemsize)
    step = dims[0].source
    adjacent = step == 1 and source.vector(*(dim.source for dim in dims[1:]), most=vector) == vector
    dims = _in_vectors(dims, vector)
    fastest = min((dim for dim in dims[1:] if dim.source), key=lambda dim: abs(dim.source), default=None)
    if fastest and abs(fastest.source) < abs(step) and not valid and len(dims) < _MAX_RANK:
        # A transpose: a few invocations write one run of the target, and the next ones read on in the source.
        first, run = dims[0], math.gcd(dims[0].size, 4)
        dims.remove(fastest)
        dims[:1] = [first._replace(size=run), fastest, _Dim(first.size // run, first.target * run, first.source * run)]
    planner.launch_each(
        "copy",
        FROM=source_code,
        TO=target_code,
        VECTOR=vector,
        GATHER=bool(valid) or not adjacent,
        PADDED=bool(valid),
        source=source,
        target=target,
        source_strides=tuple(dim.source if dim.size > 1 else 0 for dim in dims),
        step=step,
        valid=valid,
        **_walk(dims),
    )


def copy(planner: Planner, target: Operand, source: Operand) -> None:
    """Both have one shape, and they do not overlap."""
    for piece in _pieces(target, source):
        _launch_copy(planner, *piece)


def copy_padded(planner: Planner, target: Operand, source: Operand) -> None:
    """The target is contiguous and may have a longer last dimension, which is filled up with zeros."""
    if target.shape == source.shape:
        copy(planner, target, source)
        return
    outer = _merged(target.shape[:-1], target.strides[:-1], source.strides[:-1])
    _launch_copy(planner, target, source, [_Dim(target.shape[-1], 1, source.strides[-1]), *outer], source.shape[-1])


def element_of(value: Any, dtype: torch.dtype, count: int = 2) -> bytes:
    """Converts, or refuses, as the CPU does to fill `count` elements. It lets a single one overflow to infinity."""
    return bytes(torch.empty(min(count, 2), dtype=dtype, device="cpu").fill_(value)[:1].view(torch.uint8).tolist())


def pattern(element: bytes) -> tuple[int, ...]:
    """The words of a vector that repeats it."""
    return struct.unpack("<4I", element * (VECTOR_BYTES // len(element)))


def fill(planner: Planner, target: Operand, element: bytes) -> None:
    for start, _, dims in _pieces(target, target):
        vector = _vector(start, dims)
        walk = _walk(_in_vectors(dims, vector))
        planner.launch_each("fill", SIZE=target.itemsize, VECTOR=vector, target=start, pattern=pattern(element), **walk)


def dense(
    planner: Planner, source: Operand, order: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Operand:
    """`source`, or a copy of it if it is not already dense in `order` and of `dtype`."""
    if source.is_dense(order) and dtype in (None, source.dtype):
        return source
    result = planner.scratch(source.shape, dtype or source.dtype, order)
    copy(planner, result, source)
    return result
