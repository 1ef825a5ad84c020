"""The softmax and log-softmax operator.

It takes one launch if a row fits in registers. Otherwise a reduction comes first, and the input is read twice.
"""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.ops.reduce.passes import Reduction, State
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

_KINDS = ("softmax", "log_softmax", "safe_softmax")  # safe_softmax gives zeros for a row that is all -inf


def check(input: torch.Tensor, dim: int, kind: str, dtype: torch.dtype | None) -> torch.Tensor:
    if kind not in _KINDS:
        raise ValueError(f"softmax: kind must be one of {', '.join(_KINDS)}, but got {kind!r}")
    checks.dimension(kind, dim, input.dim())
    dtype = dtype or input.dtype
    if not dtype.is_floating_point and input.numel():
        raise NotImplementedError(f"{kind}: input must be of a real floating type, but is {dtype}")
    return input.new_empty(input.shape, dtype=dtype)


def reference(input: torch.Tensor, dim: int, kind: str, dtype: torch.dtype | None) -> torch.Tensor:
    x = widened(input.to(dtype or input.dtype))
    result = x.log_softmax(dim) if kind == "log_softmax" else x.softmax(dim)
    return result.masked_fill(x.isneginf().all(dim, keepdim=True), 0) if kind == "safe_softmax" else result


def plan(planner: Planner, result: Operand, input: Operand, dim: int, kind: str, dtype: torch.dtype | None) -> None:
    checks.needs_shader(result.dtype)
    _, length, inner = shape = tiling.shape_around(input.shape, dim)
    source = passes.terms(planner, input, result.dtype).view(shape)
    vector = source.vector(inner if inner > 1 else length, most=result.vector())
    tiled = tiling.for_softmax(planner, shape, vector, widest=source.vector(most=result.vector()))
    statistics = None
    if not tiled.whole:
        statistics = passes.plan_reduction(planner, Reduction(State.EXPONENTIALS), source, [1], range(3))
    tiled.add_launch(
        planner,
        "softmax",
        FROM=source.code,
        TO=result.code,
        LOGARITHM=kind == "log_softmax",
        SAFE=kind == "safe_softmax",
        SHORT=tiled.short,
        source=source,
        statistics=statistics,
        target=result,
    )


softmax = Operator(
    '_softmax(Tensor input, int dim, str kind="softmax", ScalarType? dtype=None) -> Tensor', check, reference, plan
)
