"""The operator for an RMS norm that a model spells out. It normalises the rows of a matrix, and has no weight.

Its own result is fp32 for any input, as in such a model. The casts and the weight that follow are its epilogue, and so
are rounded where the model rounds them.
"""

from typing import Any

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.norm import normalize
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.plan.operand import FLOATS, Operand
from torch_vkops.plan.planner import Planner


def check(input: torch.Tensor, eps: float, *fused: Any) -> torch.Tensor:
    if input.dim() != 2 or input.dtype not in FLOATS:
        raise RuntimeError(f"rms_norm: input must be a matrix of {FLOATS}, but is {input.dtype} {tuple(input.shape)}")
    return epilogue.check("rms_norm", input.new_empty(input.shape, dtype=torch.float32), *fused)


def reference(input: torch.Tensor, eps: float, *fused: Any) -> torch.Tensor:
    return normalize.reference(input.float(), 1, None, None, eps, False, False, *fused)


def plan(planner: Planner, result: Operand, input: Operand, eps: float, *fused: Any) -> None:
    normalize.plan(planner, result, input, 1, None, None, eps, False, False, *fused, dtype=torch.float32)


rms_norm = Operator(f"_rms_norm(Tensor input, float eps, {epilogue.PARAMETERS}) -> Tensor", check, reference, plan)
