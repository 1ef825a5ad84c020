"""`mm`, `addmm`, `bmm`, `baddbmm`, `mv` and `linear`. `torch.matmul` is made of these."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops import fallback
from torch_vkops.aten.registry import implements, implements_out, overrides
from torch_vkops.backend import dispatch
from torch_vkops.kernels.operand import FLOATS
from torch_vkops.ops.matmul import matmul

aten = torch.ops.aten


def _check_rank(name: str, rank: int, **matrices: torch.Tensor) -> None:
    for argument, matrix in matrices.items():
        if matrix.dim() != rank:
            raise RuntimeError(f"{name}: {argument} must have {rank} dimensions, but has shape {tuple(matrix.shape)}")


def _product(name: str, rank: int, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    _check_rank(name, rank, mat1=a, mat2=b)
    return matmul(a, b)


def _add_product(
    name: str, rank: int, input: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    if a.dtype not in FLOATS:  # its factors may be complex, or integers that no float holds
        return fallback.run(getattr(aten, name).default, input, a, b, beta=beta, alpha=alpha)
    _check_rank(name, rank, mat1=a, mat2=b)
    if alpha.imag or beta.imag:
        raise RuntimeError(f"{name}: alpha and beta must be real for {a.dtype}, but are {alpha} and {beta}")
    bias: torch.Tensor | None = input
    residual = None
    if input.shape != b.shape[-1:]:
        bias, residual = None, input.expand(*a.shape[:-1], b.shape[-1])
        if input.numel() == input.shape[-1:].numel() == b.shape[-1]:
            bias, residual = input.view(-1), None
    if beta == 0:  # the input is ignored, NaN included, but it must still fit
        matmul.check(a, b, bias, residual)
        bias = residual = None
    return matmul(a, b, bias, residual, float(alpha.real), float(beta.real))


def _mv(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    _check_rank("mv", 1, vec=vector)
    return _product("mv", 2, matrix, vector.unsqueeze(1)).squeeze(1)


_KERNELS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.mm: functools.partial(_product, "mm", 2),
    aten.bmm: functools.partial(_product, "bmm", 3),
    aten.addmm: functools.partial(_add_product, "addmm", 2),
    aten.baddbmm: functools.partial(_add_product, "baddbmm", 3),
    aten.mv: _mv,
}
for _packet, _kernel in _KERNELS.items():
    implements(_packet.default)(_kernel)
    implements_out(_packet.out, _packet.default)

_stock_linear = dispatch.composite_kernel(aten.linear.default)


# torch's own adds the bias in a second operator unless the input is contiguous.
@overrides(aten.linear.default, _stock_linear)
def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if input.dim() == 0 or weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return _stock_linear(input, weight, bias)
    if input.dim() == 2:
        return matmul.overload(input, weight.t(), bias)
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return aten._unsafe_view(matmul.overload(rows, weight.t(), bias), (*input.shape[:-1], weight.shape[0]))
