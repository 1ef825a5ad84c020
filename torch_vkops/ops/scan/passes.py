"""Plans the passes of a prefix sum or product over the middle axis of a dense (outer, length, inner).

No workgroup waits for another. An axis that is too long for one workgroup is cut into segments: one pass totals each
segment, those totals are scanned recursively, and each segment then starts from the total of the earlier ones.
"""

import torch

from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.plan.operand import FLOATS, Operand
from torch_vkops.plan.planner import Planner, ceil_div, power_of_two

_SCALED, _SCALED_CODE = torch.float64, 8  # a mantissa and an exponent, as in scan/product.glsl. Only the size matters


def _tiling(planner: Planner, target: Operand, source: Operand, shape: tiling.Shape, wide: bool) -> tiling.AxisTiling:
    """`wide` says that a running total takes two words."""
    outer, length, inner = shape
    most = target.vector(most=4 if wide else 8)  # what shared memory has room for
    vector = source.vector(inner, most=most) if inner > 1 else source.vector(most=min(most, power_of_two(length)))
    columns = ceil_div(inner, vector)
    walk = tiling.choose_walk(planner, outer * columns, tiling.loads_along(shape, vector), columns * (inner > 1), True)
    return tiling.AxisTiling(shape, vector, walk)


def plan_sums(planner: Planner, target: Operand, source: Operand, shape: tiling.Shape) -> None:
    outer, _, inner = shape
    tiled, seeds = _tiling(planner, target, source, shape, wide=source.dtype not in FLOATS), None
    if tiled.segments > 1:
        shorter = outer, tiled.segments, inner
        totals, seeds = (planner.scratch(shorter, passes.accumulator(source.dtype)) for _ in range(2))
        passes.plan_pass(planner, tiled, passes.SUM, source, source, [totals])
        plan_sums(planner, seeds, totals, shorter)
    named = {"source": source, "seeds": seeds, "target": target, "steps": tiled.walk.steps, "SEEDED": seeds is not None}
    tiled.add_launch(planner, "scan_columns" if inner > 1 else "scan_rows", FROM=source.code, TO=target.code, **named)


def plan_products(planner: Planner, target: Operand, source: Operand, shape: tiling.Shape) -> None:
    outer, _, inner = shape
    tiled, seeds = _tiling(planner, target, source, shape, wide=True), None

    def add_launch(result: Operand, seeds: Operand | None) -> None:
        codes = (_SCALED_CODE if operand.dtype == _SCALED else operand.code for operand in (source, target))
        named = dict(zip(("FROM", "TO"), codes, strict=True), SEEDED=seeds is not None, TOTALS=result is not target)
        shader = "scan_product_columns" if inner > 1 else "scan_product_rows"
        tiled.add_launch(planner, shader, source=source, seeds=seeds, target=result, steps=tiled.walk.steps, **named)

    if tiled.segments > 1:
        shorter = outer, tiled.segments, inner
        totals, seeds = (
            planner.scratch(shorter, _SCALED if source.dtype.is_floating_point else torch.int64) for _ in range(2)
        )
        add_launch(totals, None)
        plan_products(planner, seeds, totals, shorter)
    add_launch(target, seeds)
