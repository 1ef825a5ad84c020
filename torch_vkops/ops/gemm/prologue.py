"""Prologues: pointwise programs that a GEMM applies to its input as it reads it.

An operator takes one as three arguments, `PARAMETERS`. They are like an epilogue's, with the input for the operator's
own result. The program's result has the input's dtype.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.ops.gemm import gemm
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.program import Bound
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

PARAMETERS = "Tensor[] input_operands, int[] input_code, Scalar[] input_scalars"
QUAD = 4  # elements along k that gemm/prologue.glsl takes at once


def check(operator: str, input: torch.Tensor, *prologue: Any) -> None:
    if epilogue.check(operator, input, *prologue).dtype != input.dtype:
        raise RuntimeError(f"{operator}: the prologue must keep the input's dtype, {input.dtype}")


def reference(input: torch.Tensor, *prologue: Any) -> torch.Tensor:
    return epilogue.reference(input, input.dtype, *prologue).to(input.dtype)


def plan(
    planner: Planner, input: Operand, order: Sequence[int], *prologue: Any, tiled: bool = True
) -> tuple[Operand, Bound | None]:
    """Returns the GEMM's input, and the prologue for its loader. `order` ends with dimension 1, which is k.

    If the GEMM is not `tiled`, or its loader cannot apply the prologue to this layout, a launch before it does.
    """
    program, gap = epilogue.program(input.dtype, *prologue), input.row_gap(order)
    if tiled and gap is not None and input.vector(input.shape[1], gap) >= QUAD:
        bound = epilogue.as_prologue(program, input, [1])
        if bound.fits(gemm.tiled_shader(planner.limits, input.dtype), planner.limits):
            return input, bound
    stored = planner.scratch(input.shape, input.dtype, order)
    epilogue.plan_apart(planner, program, input, stored)
    return stored, None
