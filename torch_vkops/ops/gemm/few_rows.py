"""Plans a linear layer's GEMM, on one of the few-row shaders if it has few rows and otherwise on tiles."""

import itertools
from typing import Any, NamedTuple

import torch

from torch_vkops.ops.gemm import gemm, ranking, teams
from torch_vkops.ops.gemm.gemm import Factor, Geometry
from torch_vkops.ops.gemm.ranking import FEW_ROWS, Choice, Problem
from torch_vkops.ops.gemm.teams import Teams
from torch_vkops.ops.pointwise.program import Program
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import Planner, ceil_div, constants_of, divisor, power_of_two
from torch_vkops.runtime.adapters import Fragment, Limits

_TEAM_ROWS = 4  # up to here teams are faster than tiles, or further for quantized weights
_BUSY = 1024  # invocations that keep a compute unit's loads in flight
_CHUNK = 8  # 16-bit elements that gemm/few_rows_cooperative.glsl moves at once
_MOST_DEPTH = 16384  # terms of a sum that one of its subgroups adds
_COOPERATIVE = {torch.float16: "few_rows_coopmat_f16", torch.bfloat16: "few_rows_coopmat_bf16"}


class _Fragments(NamedTuple):
    """The specialization constants of gemm/few_rows_cooperative.glsl that can be tuned."""

    threads: int
    rows: int
    down: int
    loads: int
    loaded: int


class _Loads(NamedTuple):
    """What the factors' layouts allow."""

    widest: int  # elements along k that both can load at once, or 0 if the shaders cannot take them
    itemsize: int  # of A
    quantized: bool


def _teams(problem: Problem, limits: Limits, loads: _Loads) -> list[Teams]:
    if problem.m > FEW_ROWS or not loads.widest:
        return []
    return teams.ranked(limits, *problem[:3], loads.widest, loads.quantized)


def _fragments(problem: Problem, limits: Limits, fragment: Fragment | None, loads: _Loads) -> list[_Fragments]:
    """Returns the cooperative shader's candidates. The first has subgroups enough to fill the device."""
    layout, lanes = limits.fragment_layout, limits.subgroup_size
    if problem.m > FEW_ROWS or not fragment or not layout or loads.itemsize != 2 or loads.widest < _CHUNK:
        return []
    rows, loaded = min(power_of_two(max(problem.m, teams.MOST_ROWS)), fragment[1]), min(loads.widest, 2 * _CHUNK)
    # A second fragment of weights halves the loads of A, which pays if A has many rows and the columns fill the device.
    tall = rows > teams.MOST_ROWS and not loads.quantized and problem.n >= 15 * limits.compute_units
    configs = []
    for down, count in itertools.product((2, 1) if tall else (1, 2), (1, 2) if loads.quantized else (2, 4)):
        filling = limits.compute_units * _BUSY // (lanes * ceil_div(problem.n, down * fragment[0]))
        steps = ceil_div(problem.k, count * layout.row_lanes * loaded)
        wanted = min(max(filling, 4), steps, max(16, steps // 4))  # subgroups, each with some steps if they are many
        fitting = limits.shared_bytes // (4 * fragment[1] * (down * fragment[0] + 4))
        most = min(fitting, limits.max_cooperative_invocations // lanes)
        configs.append(_Fragments(power_of_two(min(wanted, most) + 1) // 2 * lanes, rows, down, count, loaded))
    return configs


def _candidates(
    problem: Problem, tiled: Problem, limits: Limits, fragment: Fragment | None, loads: _Loads
) -> list[Teams | _Fragments | Choice]:
    tiles = ranking.ranked(tiled, limits, fragment) if problem.m > 1 else []
    return [*tiles, *_fragments(problem, limits, fragment, loads), *_teams(problem, limits, loads)]


def _default(
    problem: Problem, tiled: Problem, limits: Limits, fragment: Fragment | None, loads: _Loads
) -> Teams | _Fragments | Choice:
    """Returns the choice without autotuning."""
    if problem.m > 1 and (configs := _fragments(problem, limits, fragment, loads)):
        return configs[0]
    most = _TEAM_ROWS if not loads.quantized else teams.MOST_ROWS if fragment else FEW_ROWS
    if problem.m <= most and loads.widest:
        return _teams(problem, limits, loads)[0]
    return ranking.for_matmul(tiled, limits, fragment)


def suits_one_row(limits: Limits, a: Factor, n: int) -> bool:
    """Whether teams are faster than gemm/gemv.comp for a single row. With few columns only that fills the device."""
    return a.operand.itemsize == 2 and n >= 7 * limits.compute_units


def sample_rows(limits: Limits, a: Factor, b: Factor, problem: Problem) -> list[int]:
    """Returns an m for each pipeline that a linear layer uses as m grows."""
    tiled, fragment = gemm.tiling(limits, a, b, problem)
    return sorted({1, 2, _TEAM_ROWS, teams.MOST_ROWS, FEW_ROWS, *ranking.sample_rows(tiled, limits, fragment)})


def plan(planner: Planner, result: Operand, a: Factor, b: Factor, problem: Problem, epilogue: Program) -> None:
    """Plans a GEMM with no batches, whose factors both have stride 1 along k."""
    limits, itemsize = planner.limits, a.operand.itemsize
    widest = b.vector if a.vector * itemsize == VECTOR_BYTES else min(a.vector, b.vector)
    loads = _Loads(0 if a.prologue else widest, itemsize, b.scales is not None)
    tiled, fragment = gemm.tiling(limits, a, b, problem)
    choice = planner.choose(_candidates, problem, tiled, limits, fragment, loads, default=_default)
    own: dict[str, Any] = {}
    if isinstance(choice, Teams):
        shader, columns, splits = "few_rows", choice.width, choice.splits(problem.k)
    elif isinstance(choice, _Fragments):
        assert fragment and limits.fragment_layout
        shader, columns = _COOPERATIVE[a.operand.dtype], choice.down * fragment[0]
        splits = ceil_div(problem.k, choice.threads // limits.subgroup_size * _MOST_DEPTH)
        own = {"SUBGROUP": limits.subgroup_size, "FRAGMENT_M": fragment[0], "FRAGMENT_N": fragment[1], "zeros": None}
        own |= limits.fragment_layout.constants
    else:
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
        shader,
        ceil_div(problem.n, columns) * row_blocks * splits,
        flops=2 * problem.m * problem.n * problem.k,
        **constants_of(choice),
        **own,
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
        splits=splits,
    )
