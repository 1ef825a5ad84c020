"""Kernels for `mm`, `bmm`, `addmm`, `mv`, `dot`, `linear` and their relatives. `torch.matmul` decomposes into them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements, implements_composite, overrides
from torch_vkops.ops.common.window import check_rank
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.gemm.quantized_linear import quantized_linear
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.expression import Term, apply
from torch_vkops.torch_device import internals

aten = torch.ops.aten


def _multiply(name: str, rank: int, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    check_rank(name, rank, mat1=a, mat2=b)
    return matmul(a, b)


def _add_matmul(
    name: str, rank: int, input: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    """Computes beta * input + alpha * a @ b. `input` is the bias if it is one row and nothing is scaled."""
    checks.needs_shader(a.dtype)  # with other dtypes, alpha and beta may be complex, or too large for a float
    check_rank(name, rank, mat1=a, mat2=b)
    if alpha.imag or beta.imag:
        raise RuntimeError(f"{name}: alpha and beta must be real for {a.dtype}, but are {alpha} and {beta}")
    matmul.check(a, b)
    checks.same_device(name, input=input, mat1=a)
    checks.same_dtype("matmul", mat1=a, input=input)  # a term scaled by 0 is ignored, NaN included, but is checked
    term = input.expand(*a.shape[:-1], b.shape[-1])
    if alpha == 0:
        a, b = a[..., :0], b[..., :0, :]
    if alpha == beta == 1 and input.shape == b.shape[-1:]:
        return matmul(a, b, input)
    result = epilogue.OWN if alpha == 1 else apply("mul", torch.float32, epilogue.OWN, float(alpha.real))
    if beta == 1:
        result = apply("add", torch.float32, result, Term(term.dtype, leaf=term))
    elif beta != 0:
        result = apply("mul_add", torch.float32, Term(term.dtype, leaf=term), float(beta.real), result)
    return matmul(a, b, None, *epilogue.arguments(apply("copy", a.dtype, result)))


def _mv(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    check_rank("mv", 1, vec=vector)
    return _multiply("mv", 2, matrix, vector.unsqueeze(1)).squeeze(1)


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    checks.needs_shader(a.dtype)
    check_rank("dot", 1, input=a, tensor=b)
    return matmul(a.unsqueeze(0), b.unsqueeze(1)).view(())


def _addmv(input: torch.Tensor, matrix: torch.Tensor, vector: torch.Tensor, **factors: Any) -> torch.Tensor:
    check_rank("addmv", 2, mat=matrix)
    check_rank("addmv", 1, vec=vector)
    return _add_matmul("addmv", 2, input.expand(len(matrix)), vector.unsqueeze(0), matrix.t(), **factors).squeeze(0)


def _addbmm(input: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
    """Computes the sum over the batch as one matmul, by folding the batch into k."""
    checks.needs_shader(a.dtype)
    check_rank("addbmm", 3, batch1=a, batch2=b)
    matmul.check(a, b)
    return _add_matmul("addbmm", 2, input, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _in_place(name: str, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Runs the in-place form of an operator in `_KERNELS`, as its functional form and a copy."""
    result = _KERNELS[name](input, *args, **kwargs)
    if result.shape != input.shape:
        raise RuntimeError(f"{name}_: input must have shape {tuple(result.shape)}, but has {tuple(input.shape)}")
    return input.copy_(result)


_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "mm": functools.partial(_multiply, "mm", 2),
    "bmm": functools.partial(_multiply, "bmm", 3),
    "mv": _mv,
    "dot": _dot,
    "vdot": _dot,
    "addmm": functools.partial(_add_matmul, "addmm", 2),
    "baddbmm": functools.partial(_add_matmul, "baddbmm", 3),
    "addmv": _addmv,
    "addbmm": _addbmm,
}
for _name, _kernel in _KERNELS.items():
    _packet = getattr(aten, _name)
    implements(_packet.default)(_kernel)
    implements_out(_packet.out, _packet.default)
    if "add" in _name:
        implements(getattr(aten, f"{_name}_").default)(functools.partial(_in_place, _name))


@implements_composite(aten._weight_int8pack_mm.default)
def _int8_matmul(input: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Multiplies by int8 weights that have a scale for each row."""
    check_rank("_weight_int8pack_mm", 2, input=input, weight=weight)
    check_rank("_weight_int8pack_mm", 1, scales=scales)
    if weight.dtype != torch.int8:
        raise RuntimeError(f"_weight_int8pack_mm: weight must be int8, but is {weight.dtype}")
    return quantized_linear(input, weight, scales.unsqueeze(1))


_stock_linear = internals.composite_kernel(aten.linear.default)


@overrides(aten.linear.default, _stock_linear)
def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Runs `linear` as one matmul with a fused bias.

    PyTorch's decomposition adds the bias in a second operator unless the input is contiguous.
    """
    if input.dim() == 0 or weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return _stock_linear(input, weight, bias)
    if input.dim() == 2:
        return matmul.overload(input, weight.t(), bias)
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return aten._unsafe_view(matmul.overload(rows, weight.t(), bias), (*input.shape[:-1], weight.shape[0]))
