"""Plans the passes of a prefix sum or product."""

from torch_vkops.ops.reduce import passes, tiling
from torch_vkops.plan.operand import FLOATS, Operand
from torch_vkops.plan.planner import Planner, ceil_div, power_of_two


def plan_scan(planner: Planner, target: Operand, source: Operand, shape: tiling.Shape, product: bool = False) -> None:
    """Plans prefix sums, or products, over the middle axis of a dense (outer, length, inner).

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
        reduction = passes.Reduction(passes.State.PRODUCT) if product else passes.SUM
        passes.plan_pass(planner, tiled, reduction, source, source, [totals])
        plan_scan(planner, seeds, totals, shorter, product)
    named = {"source": source, "seeds": seeds, "target": target, "steps": walk.steps, "SEEDED": seeds is not None}
    shader = "scan_columns" if inner > 1 else "scan_rows"
    tiled.add_launch(planner, shader, FROM=source.code, TO=target.code, PRODUCT=product, **named)
