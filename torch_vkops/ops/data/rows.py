"""`take_rows`, the gather that the compiler makes of a chain of reshapes, permutes, rolls and slices."""

import torch

from torch_vkops.execution import eager
from torch_vkops.execution.planning import run_plan
from torch_vkops.ops.common import walk
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner


def plan(planner: Planner, result: Operand, source: Operand, table: Operand) -> None:
    """Plans `result[i] = source[table[i]]` for matrices. The indices are trusted, so the launch has no error report."""
    step, rest = source.strides[0], source.view(result.shape, (0, source.strides[1]))
    dims = walk.merged((0, 1), result, rest, table.view(result.shape, (*table.strides, 0)))
    width = min(walk.vector(dims, 0, result), walk.vector(dims, 1, source, step))
    planner.launch_each(
        "gather",
        SIZE=result.itemsize,
        VECTOR=width,
        ROWS=True,
        INDEX=table.itemsize,
        source=source,
        index=table,
        target=result,
        fault=None,
        bound=source.shape[0],
        step=step,
        **walk.arguments(dims, result.itemsize, width),
    )


@eager.cached
def take_rows(source: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Returns the rows of the matrix `source` that `table` lists. None may be out of range, or of a single element."""
    result = source.new_empty(len(table), source.shape[1])
    run_plan(plan, result, source.resolve_conj().resolve_neg(), table)
    return result
