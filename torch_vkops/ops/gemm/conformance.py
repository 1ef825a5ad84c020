"""Conformance cases for matmul."""

import torch
import torch.nn.functional as F

from torch_vkops.execution import precision
from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.expression import Term, apply
from torch_vkops.plan.operand import FLOATS


def _activated(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return F.silu(a @ b) * scale + residual


def _fused(a: torch.Tensor, b: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
    """Computes `_activated` in one launch, as the compiler would."""
    scale, residual = (Term(operand.dtype, leaf=operand) for operand in operands)
    result = apply("mul_add", a.dtype, apply("gate", a.dtype, epilogue.OWN, epilogue.OWN), scale, residual)
    return matmul(a, b, None, *epilogue.arguments(result))


def cases() -> list[Case]:
    fused = (67, 24), (24, 40), (40,), (67, 40)
    return [
        CaseMaker(torch.float16)("a matmul with an epilogue", _fused, *fused, pytorch=_activated, feature="coopmat"),
        *(case("one row by a matrix", F.linear, (1, 300), (37, 300), (37,)) for case in map(CaseMaker, FLOATS)),
        CaseMaker(torch.float32)("a matmul that is split along k", torch.mm, (3, 16500), (16500, 5)),
        CaseMaker(torch.float16)("linear", F.linear, (67, 72), (40, 72), (40,), feature="coopmat"),
        CaseMaker(torch.float32)(
            "linear, high precision", precision.high()(F.linear), (67, 72), (40, 72), feature="coopmat"
        ),
    ]
