"""The 1x1 convolution with a prologue: a pointwise program that its GEMM applies to the image as it reads it.

The operator is private: the compiler calls it. Its result is always channels-last. A prologue's three arguments are
like an epilogue's, with the image for the operator's own result, and its result has the image's dtype.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.common.window import CHANNELS_LAST
from torch_vkops.ops.conv import conv2d, implicit_gemm
from torch_vkops.ops.copy import strided
from torch_vkops.ops.gemm import gemm
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import Operand, dense_strides
from torch_vkops.plan.planner import Planner

_NAME = "_conv1x1"
_WINDOW = (1, 1), (0, 0), (1, 1)  # the stride, padding and dilation


def check(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *programs: Any) -> torch.Tensor:
    result = conv2d.check(input, weight, bias, *_WINDOW, 1, *programs[3:])
    if weight.shape[2:] != (1, 1):
        raise RuntimeError(f"{_NAME}: weight must be (O, I, 1, 1), but is {tuple(weight.shape)}")
    if epilogue.check(_NAME, input, *programs[:3]).dtype != input.dtype:
        raise RuntimeError(f"{_NAME}: the prologue must keep the input's dtype, {input.dtype}")
    return result.new_empty_strided(result.shape, dense_strides(result.shape, CHANNELS_LAST))


def reference(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *programs: Any) -> torch.Tensor:
    image = epilogue.reference(input, input.dtype, *programs[:3]).to(input.dtype)
    return conv2d.reference(image, weight, bias, *_WINDOW, 1, *programs[3:])


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    operands: Sequence[Operand],
    code: Sequence[int],
    scalars: Sequence[Any],
    *fused: Any,
) -> None:
    """Plans the convolution. If the loader cannot apply the prologue to this layout, a launch before it does."""
    checks.needs_shader(input.dtype)
    if result.row_gap(CHANNELS_LAST) is None:
        strided.staged(planner, result, CHANNELS_LAST, plan, input, weight, bias, operands, code, scalars, *fused)
        return
    program, gap = epilogue.program(input.dtype, operands, code, scalars), input.row_gap(CHANNELS_LAST)
    prologue = None
    if gap is not None and input.vector(input.shape[1], gap) >= 4:
        prologue = epilogue.as_prologue(program, input, [1])
    if not (prologue and prologue.fits(gemm.tiled_shader(planner.limits, input.dtype), planner.limits)):
        image = planner.scratch(input.shape, input.dtype, CHANNELS_LAST)
        epilogue.plan_apart(planner, program, input, image)
        input, prologue = image, None
    window = windows.window(_NAME, (1, 1), *_WINDOW)
    implicit_gemm.plan(planner, result, input, weight, bias, window, 1, *fused, prologue=prologue)


conv1x1 = Operator(
    f"{_NAME}(Tensor input, Tensor weight, Tensor? bias, Tensor[] input_operands, int[] input_code, "
    f"Scalar[] input_scalars, {epilogue.PARAMETERS}) -> Tensor",
    check,
    reference,
    plan,
)
