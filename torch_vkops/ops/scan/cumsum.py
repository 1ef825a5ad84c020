"""The `cumsum` operator, and the kernels for PyTorch's."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import in_dtype_of_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.plan.operand import FLOATS, Operand
from torch_vkops.plan.planner import Planner, ceil_div, power_of_two

aten = torch.ops.aten


def check(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    checks.dimension("cumsum", dim, input.dim())
    checks.arithmetic("cumsum", "dtype", checks.sum_dtype(input, dtype))
    return input.new_empty(input.shape, dtype=checks.sum_dtype(input, dtype))


def reference(input: torch.Tensor, dim: int, dtype: torch.dtype | None) -> torch.Tensor:
    return widened(input.to(checks.sum_dtype(input, dtype))).cumsum(dim)


def _plan_scan(planner: Planner, target: Operand, source: Operand, shape: tiling.Shape) -> None:
    """Plans prefix sums over the middle axis of a dense (outer, length, inner).

    No workgroup waits for another. An axis that is too long for one workgroup is cut into segments: one pass sums each
    segment, those totals are scanned recursively, and each segment then starts from the total of the earlier ones.
    """
    outer, length, inner = shape
    most = target.vector(most=8 if source.dtype in FLOATS else 4)  # what shared memory has room for
    vector = source.vector(inner, most=most) if inner > 1 else source.vector(most=min(most, power_of_two(length)))
    columns = ceil_div(inner, vector)
    walk = tiling.choose_walk(planner, outer * columns, tiling.loads_along(shape, vector), columns * (inner > 1), True)
    tiled, seeds = tiling.AxisTiling(shape, vector, walk), None
    if tiled.segments > 1:
        shorter = outer, tiled.segments, inner
        totals, seeds = (planner.scratch(shorter, passes.accumulator(source.dtype)) for _ in range(2))
        passes.plan_pass(planner, tiled, passes.SUM, source, source, [totals])
        _plan_scan(planner, seeds, totals, shorter)
    named = {"source": source, "seeds": seeds, "target": target, "steps": walk.steps, "SEEDED": seeds is not None}
    tiled.add_launch(planner, "scan_columns" if inner > 1 else "scan_rows", FROM=source.code, TO=target.code, **named)


def plan(planner: Planner, result: Operand, input: Operand, dim: int, dtype: torch.dtype | None) -> None:
    _plan_scan(planner, result, passes.terms(planner, input, result.dtype), tiling.shape_around(input.shape, dim))


cumsum = Operator("cumsum(Tensor input, int dim, *, ScalarType? dtype=None) -> Tensor", check, reference, plan)
implements(aten.cumsum.default)(cumsum)
implements(aten.cumsum.out, cached=False)(in_dtype_of_out(cumsum))


@implements(aten.cumsum_.default)
def cumsum_(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return in_dtype_of_out(cumsum)(input, dim, dtype=dtype, out=input)
