"""`tril` and `triu`, as two cases of an operator that keeps a band of diagonals."""

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, divisor

aten = torch.ops.aten


def check(input: torch.Tensor, low: int | None, high: int | None) -> torch.Tensor:
    if input.dim() < 2:
        raise RuntimeError(f"tril and triu: input tensor must have at least 2 dimensions, but has {input.dim()}")
    return input.new_empty(input.shape)


def _diagonals(rows: int, columns: int, low: int | None, high: int | None) -> tuple[int, int]:
    """Clamps the band's bounds to the matrix, so that they fit in 32 bits."""
    low, high = -rows if low is None else low, columns if high is None else high
    return min(max(low, -rows), columns), min(max(high, -rows), columns)


def reference(input: torch.Tensor, low: int | None, high: int | None) -> torch.Tensor:
    low, high = _diagonals(input.size(-2), input.size(-1), low, high)
    return input.triu(low).tril(high)


def plan(planner: Planner, result: Operand, input: Operand, low: int | None, high: int | None) -> None:
    rows, columns = input.shape[-2:]
    low, high = _diagonals(rows, columns, low, high)
    source = strided.dense(planner, input)
    vector = source.vector(columns)
    planner.launch_each(
        "band",
        result.numel // vector,
        SIZE=result.itemsize,
        VECTOR=vector,
        source=source,
        target=result,
        vectors=divisor(columns // vector),
        rows=divisor(rows),
        low=low,
        high=high,
    )


# Keeps the elements with `low <= column - row <= high`, and zeroes the others. None means no bound.
band = Operator("_band(Tensor input, int? low=None, int? high=None) -> Tensor", check, reference, plan)


@implements(aten.tril.default)
def tril(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return band(input, None, diagonal)


@implements(aten.triu.default)
def triu(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return band(input, diagonal, None)


@implements(aten.tril_.default)
def tril_(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return input.copy_(tril(input, diagonal))


@implements(aten.triu_.default)
def triu_(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return input.copy_(triu(input, diagonal))


implements_out(aten.tril.out, aten.tril.default)
implements_out(aten.triu.out, aten.triu.default)
