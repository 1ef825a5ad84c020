"""The Fourier transform operator, over any set of dimensions.

`kind` is "forward" or "inverse" for a whole spectrum, "to_half" for the half that determines the spectrum of a real
input, or "from_half" for its inverse, whose result has `length` reals. The halved dimension is the last of `dims`.
"""

import math
from collections.abc import Sequence

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.spectral.passes import End, Holds, plan_transforms
from torch_vkops.plan.operand import Operand, dense_strides, memory_order
from torch_vkops.plan.planner import NoShader, Planner

aten = torch.ops.aten
_REAL, _COMPLEX = (torch.float32, torch.float64), (torch.complex64, torch.complex128)
_INPUTS = {"forward": _REAL + _COMPLEX, "inverse": _COMPLEX, "to_half": _REAL, "from_half": _COMPLEX}
_POWERS = (0.0, -0.5, -1.0)  # of the number of points, by which each `normalization` scales the result


def _result_order(strides: Sequence[int], dims: Sequence[int], real: bool) -> list[int]:
    """Returns the result's memory order as MKL and cuFFT give it: the transformed dimensions are innermost."""
    last = dims[-1:] if real else ()
    return sorted(memory_order(strides), key=lambda dim: (dim in dims, dim in last))


def check(input: torch.Tensor, kind: str, dims: Sequence[int], normalization: int, length: int) -> torch.Tensor:
    if kind not in _INPUTS or normalization not in range(len(_POWERS)):
        raise RuntimeError(f"fft: unknown kind {kind!r} or normalization {normalization}")
    if input.dtype not in _INPUTS[kind]:
        raise RuntimeError(f"fft: input must be one of {_INPUTS[kind]}, but is {input.dtype}")
    if not dims or not input.dim():
        raise RuntimeError("fft: there must be a dimension to transform")
    dims = [checks.dimension("fft", dim, input.dim()) for dim in dims]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"fft: dims must be unique, but are {tuple(dims)}")
    shape, halved = list(input.shape), dims[-1]
    if any(shape[dim] == 0 for dim in dims) or (kind == "from_half" and (length < 1 or length // 2 >= shape[halved])):
        raise RuntimeError(f"fft: Invalid number of data points for dims {tuple(dims)} of shape {tuple(shape)}")
    if kind in ("to_half", "from_half"):
        shape[halved] = length if kind == "from_half" else shape[halved] // 2 + 1
    order = _result_order(input.stride(), dims, kind == "from_half" or not input.is_complex())
    single = input.dtype in (torch.float32, torch.complex64)
    dtype = (_REAL if kind == "from_half" else _COMPLEX)[0 if single else 1]
    return input.new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)


def reference(input: torch.Tensor, kind: str, dims: Sequence[int], normalization: int, length: int) -> torch.Tensor:
    dims = [dim % input.dim() for dim in dims]
    if any(size == 0 for size in input.shape):  # MKL refuses an empty batch
        return check(input, kind, dims, normalization, length)
    if kind == "from_half":
        return aten._fft_c2r(input.narrow(dims[-1], 0, length // 2 + 1), dims, normalization, length)
    if input.is_complex():
        return aten._fft_c2c(input, dims, normalization, kind == "forward")
    return aten._fft_r2c(input, dims, normalization, kind == "to_half")


def _along(operand: Operand, dim: int) -> Operand:
    """Returns a view with `dim` last."""
    return operand.permute(*(other for other in range(len(operand.shape)) if other != dim), dim)


def plan(
    planner: Planner, result: Operand, input: Operand, kind: str, dims: Sequence[int], normalization: int, length: int
) -> None:
    """Transforms one dimension after another. The real transform comes first, or in an inverse, last."""
    if input.dtype not in (torch.float32, torch.complex64):
        raise NoShader(f"its shaders do not compute in {input.dtype}")
    dims, inverse = [dim % len(input.shape) for dim in dims], kind in ("inverse", "from_half")
    lengths = {dim: int((result if kind == "from_half" else input).shape[dim]) for dim in dims}
    spectrum = input if kind == "from_half" else result
    sequence, source = dims if kind == "from_half" else dims[::-1], input
    for dim in sequence:
        last = dim == sequence[-1]
        target = result if last else planner.scratch(spectrum.shape, torch.complex64, result.order)
        if source.dtype == torch.float32:
            reads, writes = Holds.REAL, Holds.HALF_SPECTRUM if kind == "to_half" else Holds.BOTH_HALVES
        elif target.dtype == torch.float32:
            reads, writes = Holds.HALF_SPECTRUM, Holds.REAL
        else:
            reads = writes = Holds.COMPLEX
        scale = math.prod(lengths.values()) ** _POWERS[normalization] if last else 1.0
        ends = End(_along(target, dim), writes, inverse, scale=scale), End(_along(source, dim), reads, inverse)
        plan_transforms(planner, *ends, lengths[dim])
        source = target


fft = Operator(
    "_fft(Tensor input, str kind, int[] dims, int normalization=0, SymInt length=0) -> Tensor", check, reference, plan
)
