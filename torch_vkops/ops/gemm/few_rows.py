"""Plans a linear layer's GEMM, on gemm/few_rows.comp if it has few rows and otherwise on tiles."""

from typing import NamedTuple

from torch_vkops.ops.gemm import gemm, ranking
from torch_vkops.ops.gemm.gemm import Factor, Geometry
from torch_vkops.ops.gemm.ranking import Choice, Problem
from torch_vkops.ops.pointwise.program import Program
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two
from torch_vkops.runtime.adapters import Fragment, Limits

_MOST_ROWS = 16
_BLOCK_ROWS = 8  # that one team multiplies. With more, cooperative matrices should be faster
_MOST_SUMS = 32  # of one invocation, and the fewest lanes in a team
_BUSY = 512  # invocations that keep a compute unit's loads in flight
ROW_BUCKETS = 1, 2, 4, _BLOCK_ROWS  # an m for each pipeline


class _FewRowsConfig(NamedTuple):
    """How gemm/few_rows.comp divides its work. All but `splits` are its specialization constants."""

    threads: int
    lanes: int
    rows: int
    columns: int
    loaded: int
    splits: int


class _Loads(NamedTuple):
    """What the factors' layouts allow."""

    widest: int  # elements along k that both can load at once, or 0 if the shader cannot take them
    itemsize: int  # of A
    quantized: bool


def _configs(problem: Problem, limits: Limits, loads: _Loads) -> list[_FewRowsConfig]:
    """Returns the shader's candidates. The first has four columns to a team, and lanes enough to fill the device."""
    if problem.m > _MOST_ROWS or not loads.widest:
        return []
    rows = min(power_of_two(problem.m), _BLOCK_ROWS)
    # Each lane reads its own run of A, and long runs conflict in the cache's banks. That adds up over several rows.
    run = (4 if rows == 1 else 2) * VECTOR_BYTES // loads.itemsize
    widest = min(loads.widest, run, max(8, power_of_two(problem.k // _MOST_SUMS + 1) // 2))
    configs = []
    for loaded in dict.fromkeys((widest, max(widest // 2, min(widest, 8)))):
        for columns in (count for count in (4, 2, 8) if rows * count <= _MOST_SUMS):
            threads = 128 if 128 * (rows * columns + 1) * 4 <= limits.shared_bytes else 64
            filling = ceil_div(limits.compute_units * _BUSY, ceil_div(problem.n, columns))
            wanted = max(min(filling, problem.k // loaded), ceil_div(problem.k, gemm.CHAIN), _MOST_SUMS)
            first = min(power_of_two(wanted), threads)
            for lanes in dict.fromkeys((first, first // 2 if first == threads else 2 * first)):
                configs.append(
                    _FewRowsConfig(threads, lanes, rows, columns, loaded, ceil_div(problem.k, lanes * gemm.CHAIN))
                )
    return configs


def _candidates(
    problem: Problem, tiled: Problem, limits: Limits, fragment: Fragment | None, loads: _Loads
) -> list[_FewRowsConfig | Choice]:
    return [*ranking.ranked(tiled, limits, fragment), *_configs(problem, limits, loads)]


def _default(
    problem: Problem, tiled: Problem, limits: Limits, fragment: Fragment | None, loads: _Loads
) -> _FewRowsConfig | Choice:
    """Returns the choice without autotuning. Weights that are not quantized then always take tiles."""
    if loads.quantized and problem.m <= (_BLOCK_ROWS if fragment else _MOST_ROWS):
        return _configs(problem, limits, loads)[0]
    return ranking.for_matmul(tiled, limits, fragment)


def plan(planner: Planner, result: Operand, a: Factor, b: Factor, problem: Problem, epilogue: Program) -> None:
    """Plans a GEMM with no batches, whose factors both have stride 1 along k."""
    limits, itemsize = planner.limits, a.operand.itemsize
    widest = b.vector if a.vector * itemsize == VECTOR_BYTES else min(a.vector, b.vector)
    loads = _Loads(0 if a.prologue else widest, itemsize, b.scales is not None)
    tiled, fragment = gemm.tiling(limits, a, b, problem)
    choice = planner.choose(_candidates, problem, tiled, limits, fragment, loads, default=_default)
    if not isinstance(choice, _FewRowsConfig):
        gemm.plan_tiled(planner, result, a, b, problem, epilogue, Geometry(), choice)
        return
    row_blocks = ceil_div(problem.m, choice.rows)
    gemm.plan_with_epilogue(
        planner,
        result,
        problem,
        epilogue,
        Geometry(),
        1,
        "few_rows",
        ceil_div(problem.n, choice.threads // choice.lanes * choice.columns) * row_blocks * choice.splits,
        flops=2 * problem.m * problem.n * problem.k,
        THREADS=choice.threads,
        LANES=choice.lanes,
        ROWS=choice.rows,
        COLUMNS=choice.columns,
        LOADED=choice.loaded,
        QUANTIZED=loads.quantized,
        TYPE=a.operand.code,
        a=a.operand,
        b=b.operand,
        **(b.scales.arguments if b.scales else {"scales": None}),
        row_blocks=divisor(row_blocks),
        m=problem.m,
        n=problem.n,
        k=problem.k,
        a_pitch=a.pitch,
        b_pitch=b.pitch,
        splits=choice.splits,
    )
