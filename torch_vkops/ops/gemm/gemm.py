"""Launches the product core of csrc_shaders/gemm, for convolutions and matrix products alike."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_vkops.ops.common import activation
from torch_vkops.ops.gemm import tiles
from torch_vkops.ops.gemm.tiles import Problem
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two
from torch_vkops.runtime.adapters import Fragment, Limits

_BY_COLUMN, _BY_ROW = 1, 2
_CHAIN = 512  # fp32 terms that can be added in a row within 1e-5, even if they are all equal
_COOPERATIVE = {torch.float16: "gemm_coopmat_f16", torch.bfloat16: "gemm_coopmat_bf16"}


class Kind(enum.IntEnum):
    """How an operand or the result lies in memory, as in gemm/core.glsl."""

    ALONG_K = 0
    ACROSS_K = 1
    NHWC = 2
    NCHW = 3


class Factor(NamedTuple):
    """One side of a product. Strides are in elements, and `vector` of them can be loaded at once."""

    operand: Operand
    kind: Kind
    vector: int
    pitch: int
    batch_stride: int


class Epilogue(NamedTuple):
    """activation(alpha * sums + beta * (bias + residual)). Both are dense, the residual in the result's order."""

    bias: Operand | None = None
    residual: Operand | None = None
    activation: str = "none"
    alpha: float = 1.0
    beta: float = 1.0


class Image(NamedTuple):
    """What makes a product a convolution. The default is for matrices."""

    out_kind: Kind = Kind.ALONG_K
    size: tuple[int, ...] = (1, 1)
    out_size: tuple[int, ...] = (1, 1)
    constants: tuple[tuple[str, int], ...] = ()


def fragment(limits: Limits, dtype: torch.dtype) -> Fragment | None:
    """The shape that the device's matrix units multiply in `dtype`, if they do and a tile for them fits."""
    shape = {torch.float16: limits.float16_fragment, torch.bfloat16: limits.bfloat16_fragment}.get(dtype)
    return shape if tiles.available(limits, shape) else None


def _finish(
    planner: Planner,
    result: Operand,
    problem: Problem,
    epilogue: Epilogue,
    image: Image,
    splits: int,
    widest: int,
    launch: Callable[..., None],
) -> None:
    """Calls `launch` with the epilogue's arguments; or with none, and leaves the epilogue to a sum of the parts."""
    planar = image.out_kind == Kind.NCHW
    run = image.out_size[0] * image.out_size[1] if planar else problem.n
    vectors = [result, epilogue.residual or result, result if planar else epilogue.bias or result]

    def arguments(epilogue: Epilogue, target: Operand, most: int) -> dict[str, Any]:
        return {
            "TYPE": result.code,
            "BIAS": 0 if epilogue.bias is None else _BY_ROW if planar else _BY_COLUMN,
            "RESIDUAL": epilogue.residual is not None,
            **activation.constants(epilogue.activation),
            "OUT_VECTOR": min(operand.vector(run, most=most) for operand in (target, *vectors)),
            "bias": epilogue.bias,
            "residual": epilogue.residual,
            "target": target,
            "alpha": epilogue.alpha,
            "beta": epilogue.beta,
        }

    if splits == 1:
        launch(splits=1, **arguments(epilogue, result, widest))
        return
    partials = planner.scratch((splits, result.numel), torch.float32)
    launch(PARTIAL=True, splits=splits, **arguments(Epilogue(), partials, widest))
    last = arguments(epilogue, result, 4)
    planner.launch_each(
        "gemm_reduce",
        result.numel // last["OUT_VECTOR"],
        128,
        SPLITS=splits,
        partials=partials,
        bias_run=divisor(run),
        biases=divisor(epilogue.bias.numel if epilogue.bias else 1),
        **last,
    )


def tiled(
    planner: Planner, result: Operand, a: Factor, b: Factor, problem: Problem, epilogue: Epilogue, image: Image
) -> None:
    limits = planner.limits
    shape = fragment(limits, result.dtype)
    tile, splits = planner.choose(tiles.ranked(problem, limits, shape))
    groups = problem.tiles(tile) * splits
    # The result's memory keeps the sum between chains, so it has to be fp32.
    chained = result.dtype == torch.float32 and problem.k > _CHAIN * splits
    shader, widest, own = "gemm_plain", 4, {"CHAINED": int(chained), "CHAIN": _CHAIN}
    if shape:
        shader, widest = _COOPERATIVE[result.dtype], 8
        jobs = tiles.jobs_a_group(problem, tile, splits, limits, shape)
        groups = ceil_div(groups, jobs)
        own = {f"FRAGMENT_{axis}": size for axis, size in zip("MNK", shape, strict=True)}
        own |= {"SLICES": tile.slices, "SUBGROUP": limits.subgroup_size, "EARLY": tile.early, "REPEAT": jobs > 1}

    def launch(**arguments: Any) -> None:
        planner.launch(
            shader,
            groups,
            flops=2 * math.prod(problem),
            THREADS=tiles.threads(tile, limits, shape),
            TILE_M=tile.m,
            TILE_N=tile.n,
            TILE_K=tile.k,
            OWN_M=tile.own_m,
            OWN_N=tile.own_n,
            A_KIND=a.kind,
            B_KIND=b.kind,
            A_VECTOR=min(a.vector, widest),
            B_VECTOR=min(b.vector, widest),
            OUT_KIND=image.out_kind,
            K_TAIL=problem.k % tile.k != 0,
            a=a.operand,
            b=b.operand,
            zeros=None,
            workgroups=groups,
            a_pitch=a.pitch,
            b_pitch=b.pitch,
            a_batch_stride=a.batch_stride,
            b_batch_stride=b.batch_stride,
            height=image.size[0],
            width=image.size[1],
            out_width=divisor(image.out_size[1]),
            out_area=divisor(image.out_size[0] * image.out_size[1]),
            **problem._asdict(),
            **dict(image.constants),
            **own,
            **arguments,
        )

    _finish(planner, result, problem, epilogue, image, splits, 4, launch)


class Team(NamedTuple):
    """How gemm/gemv.comp shares out a single-row product."""

    threads: int
    lanes: int
    loads: int
    splits: int


def _teams(planner: Planner, sums: int, depth: int, along: bool) -> list[Team]:
    """For `sums` vectors of results that each take `depth` loads. The first keeps the device just busy."""
    threads, busy = planner.threads, planner.limits.compute_units * 1024
    most = min(power_of_two(ceil_div(depth, 4)), threads if along else threads // min(8, power_of_two(sums)))
    first = min(most, max(32 if along else 1, power_of_two(ceil_div(busy, sums))))
    teams = []
    for lanes in dict.fromkeys((first, min(most, 2 * first), max(1, first // 2), most)):
        for loads in (4, 8):
            steps = ceil_div(depth, lanes * loads)
            least = ceil_div(steps, 256)
            splits = max(least, min(steps // 4, busy // (sums * lanes), 32))
            teams += [Team(threads, lanes, loads, count) for count in dict.fromkeys((splits, least))]
    if not along and depth >= 1024 and planner.limits.max_invocations >= 1024 and planner.limits.shared_bytes >= 32768:
        teams.append(Team(1024, 128, 8, ceil_div(depth, 1024 * 256)))  # saves the launch that adds split parts
    return teams


def single_row(planner: Planner, result: Operand, a: Factor, b: Factor, problem: Problem, epilogue: Epilogue) -> None:
    """`a` is one row, adjacent along k."""
    along = b.kind == Kind.ALONG_K
    vector = min(a.vector, b.vector) if along else b.vector
    columns, depth = (problem.n, problem.k // vector) if along else (problem.n // vector, problem.k)
    team = planner.choose(_teams(planner, columns * problem.batches, depth, along))

    def launch(**arguments: Any) -> None:
        planner.launch(
            "gemv",
            ceil_div(columns * problem.batches, team.threads // team.lanes) * team.splits,
            accessed=math.prod(problem) * result.itemsize,
            THREADS=team.threads,
            ALONG=along,
            VECTOR=vector,
            LANES=team.lanes,
            LOADS=team.loads,
            a=a.operand,
            b=b.operand,
            zeros=None,
            columns=divisor(columns),
            k=problem.k,
            batches=problem.batches,
            b_pitch=b.pitch,
            a_batch_stride=a.batch_stride,
            b_batch_stride=b.batch_stride,
            **arguments,
        )

    _finish(planner, result, problem, epilogue, Image(), team.splits, 1, launch)
