"""Plans launches of the GEMM shaders in csrc_shaders/gemm/, for both matmuls and convolutions."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_vkops.ops.common import activation
from torch_vkops.ops.gemm import ranking, tiles
from torch_vkops.ops.gemm.ranking import Problem
from torch_vkops.plan.operand import Operand, channels_last_order
from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two
from torch_vkops.runtime.adapters import Fragment, Limits

_BY_COLUMN, _BY_ROW = 1, 2  # values of BIAS in gemm/epilogue.glsl
_CHAIN = 512  # fp32 terms that can be added sequentially with an error below 1e-5, even if they are all equal
_COOPERATIVE = {
    torch.float16: "gemm_coopmat_f16",
    torch.bfloat16: "gemm_coopmat_bf16",
    torch.float32: "gemm_coopmat_split",
}


class Kind(enum.IntEnum):
    """The memory layout of a factor or of the result, numbered as in gemm/core.glsl."""

    ALONG_K = 0  # a matrix with stride 1 along k
    ACROSS_K = 1  # a matrix with stride 1 along m or n
    NHWC = 2  # this and NCHW are the image of a convolution
    NCHW = 3


class Factor(NamedTuple):
    """One of the two inputs of a GEMM. Strides are in elements."""

    operand: Operand
    kind: Kind
    vector: int  # elements that one load can read
    pitch: int  # the stride of the matrix dimension that does not have stride 1; for a 3-D image, its depth
    batch_stride: int


class Epilogue(NamedTuple):
    """What a GEMM does to its sums: activation(alpha * sums + beta * (bias + residual)).

    The bias must be dense, and the residual in the result's memory order. The residual and the result may have a
    `row_gap`, unless they are NCHW.
    """

    bias: Operand | None = None
    residual: Operand | None = None
    activation: str = "none"
    alpha: float = 1.0
    beta: float = 1.0


class Geometry(NamedTuple):
    """The result layout, image sizes and window constants of a convolution. The defaults describe a plain matmul."""

    out_kind: Kind = Kind.ALONG_K
    size: tuple[int, ...] = (1, 1)
    out_size: tuple[int, ...] = (1, 1)
    constants: tuple[tuple[str, int], ...] = ()


def fragment(limits: Limits, dtype: torch.dtype) -> Fragment | None:
    """Returns the (m, n, k) of the device's cooperative matrices for `dtype`, or None if no tile can use them."""
    element = torch.bfloat16 if dtype == torch.float32 and limits.splits_float32 else dtype
    shape = {torch.float16: limits.float16_fragment, torch.bfloat16: limits.bfloat16_fragment}.get(element)
    return shape if tiles.available(limits, shape) else None


def _planes(limits: Limits, dtype: torch.dtype) -> int:
    """Returns 2 if each value is split into two bf16, and otherwise 1. Tiles are ranked for that multiple of k."""
    return 2 if dtype == torch.float32 and fragment(limits, dtype) else 1


def sample_rows(problem: Problem, limits: Limits, dtype: torch.dtype) -> list[int]:
    """Returns an m for each pipeline that a matmul uses as m grows."""
    tiled = problem._replace(k=_planes(limits, dtype) * problem.k)
    return [1, *ranking.sample_rows(tiled, limits, fragment(limits, dtype))]


def tiled_shader(limits: Limits, dtype: torch.dtype, volume: bool = False) -> str:
    """Returns the name of the shader that multiplies tiles of `dtype` on a device. `volume` is for a 3-D image."""
    if volume:
        return (_COOPERATIVE[dtype] if fragment(limits, dtype) else "gemm_plain").replace("gemm", "gemm_volume")
    if fragment(limits, dtype):
        return _COOPERATIVE[dtype]
    if dtype != torch.float16 or limits.portable:
        return "gemm_plain"
    return "gemm_pairs_dot" if limits.float16_dot else "gemm_pairs" if limits.float16_tiles else "gemm_plain"


def _plan_with_epilogue(
    planner: Planner,
    result: Operand,
    problem: Problem,
    epilogue: Epilogue,
    geometry: Geometry,
    splits: int,
    widest: int,
    add_launch: Callable[..., None],
) -> None:
    """Calls `add_launch` to add the GEMM's launch, and arranges for the epilogue to be applied.

    If k is not split, that launch applies the epilogue. Otherwise it writes fp32 partial sums, and a second launch adds
    them and applies the epilogue. `widest` is the most elements that the first launch can store at once.
    """
    planar = geometry.out_kind == Kind.NCHW
    run = math.prod(geometry.out_size) if planar else problem.n
    vectors = [result, epilogue.residual or result, result if planar else epilogue.bias or result]
    order = channels_last_order(len(result.shape)) if geometry.out_kind == Kind.NHWC else None
    out_gap, residual_gap = (operand.row_gap(order) or 0 for operand in vectors[:2])

    def arguments(epilogue: Epilogue, target: Operand, most: int) -> dict[str, Any]:
        return {
            "TYPE": result.code,
            "BIAS": 0 if epilogue.bias is None else _BY_ROW if planar else _BY_COLUMN,
            "RESIDUAL": epilogue.residual is not None,
            **activation.constants(epilogue.activation),
            "OUT_VECTOR": min(operand.vector(run, out_gap, residual_gap, most=most) for operand in (target, *vectors)),
            "OUT_GAP": out_gap if target is result else 0,
            "RESIDUAL_GAP": residual_gap if epilogue.residual else 0,
            "bias": epilogue.bias,
            "residual": epilogue.residual,
            "target": target,
            "alpha": epilogue.alpha,
            "beta": epilogue.beta,
        }

    if splits == 1:
        add_launch(splits=1, **arguments(epilogue, result, widest))
        return
    partials = planner.scratch((splits, result.numel), torch.float32)
    add_launch(PARTIAL=True, splits=splits, **arguments(Epilogue(), partials, widest))
    last = arguments(epilogue, result, 4)
    planner.launch_each(
        "gemm_reduce",
        result.numel // last["OUT_VECTOR"],
        128,
        SPLITS=0 if geometry.out_kind == Kind.ALONG_K else splits,  # a matmul's changes with m
        partials=partials,
        splits=splits,
        row_length=divisor(result.shape[1] if order else run),
        biases=divisor(epilogue.bias.numel if epilogue.bias else 1),
        **last,
    )


def plan_tiled(
    planner: Planner, result: Operand, a: Factor, b: Factor, problem: Problem, epilogue: Epilogue, geometry: Geometry
) -> None:
    """Plans a tiled GEMM, on cooperative matrices if the device has them for the dtype.

    A matmul's lengths tend to change, so it gets pipelines that serve many. A thin one has only the widest and the
    narrowest accesses, and is not specialized on k or on the number of jobs.
    """
    limits, is_matmul = planner.limits, geometry.out_kind == Kind.ALONG_K
    shape, parts = fragment(limits, result.dtype), _planes(limits, result.dtype)
    tiled = problem._replace(k=parts * problem.k)
    thin = is_matmul and tiled.thin
    tile, splits = planner.choose(
        ranking.ranked, tiled, limits, shape, default=ranking.for_matmul if is_matmul else None
    )
    groups = problem.tiles(tile) * splits
    # A long sum is added in chains of _CHAIN terms. The result holds the total between chains, so it must be fp32.
    chained = result.dtype == torch.float32 and (thin or problem.k > _CHAIN * (1 if is_matmul else splits))
    own: dict[str, Any]
    widest, own = 4, {"CHAINED": int(chained), "CHAIN": _CHAIN}
    if shape:
        widest = 8 // parts
        jobs = ranking.jobs_per_workgroup(tiled, tile, splits, limits, shape)
        groups = ceil_div(groups, jobs)
        own = {f"FRAGMENT_{axis}": size for axis, size in zip("MNK", shape, strict=True)}
        own |= {"SLICES": tile.slices, "SUBGROUP": limits.subgroup_size, "EARLY": tile.early}
        own["REPEAT"] = tile.repeat if thin else jobs > 1
    a_vector, b_vector = (1 if thin and factor.vector < widest else min(factor.vector, widest) for factor in (a, b))
    stored = 1 if thin and problem.n % widest else 4
    if volume := len(geometry.size) == 3:
        own["out_height"] = divisor(geometry.out_size[1])

    def add_launch(**arguments: Any) -> None:
        planner.launch(
            tiled_shader(limits, result.dtype, volume),
            groups,
            flops=2 * math.prod(problem),
            THREADS=tiles.threads(tile, limits, shape),
            TILE_M=tile.m,
            TILE_N=tile.n,
            TILE_K=tile.k // parts,
            OWN_M=tile.own_m,
            OWN_N=tile.own_n,
            A_KIND=a.kind,
            B_KIND=b.kind,
            A_VECTOR=a_vector,
            B_VECTOR=b_vector,
            OUT_KIND=geometry.out_kind,
            K_TAIL=thin or tiled.k % tile.k != 0,
            a=a.operand,
            b=b.operand,
            zeros=None,
            workgroups=groups,
            a_pitch=a.pitch,
            b_pitch=b.pitch,
            a_batch_stride=a.batch_stride,
            b_batch_stride=b.batch_stride,
            height=geometry.size[-2],
            width=geometry.size[-1],
            out_width=divisor(geometry.out_size[-1]),
            out_area=divisor(math.prod(geometry.out_size)),
            **problem._asdict(),
            **dict(geometry.constants),
            **own,
            **arguments,
        )

    _plan_with_epilogue(planner, result, problem, epilogue, geometry, splits, stored, add_launch)


class _GemvConfig(NamedTuple):
    """How gemm/gemv.comp divides its work."""

    threads: int  # the workgroup size
    lanes: int  # invocations that share one sum
    loads: int  # loads that each invocation has in flight
    splits: int  # workgroups that k is split among


def _gemv_configs(limits: Limits, threads: int, sums: int, depth: int, along: bool) -> list[_GemvConfig]:
    """Returns the autotuning candidates for `sums` vectors of results that each take `depth` loads.

    The first, which is the default, has just enough invocations to keep the device busy.
    """
    busy = limits.compute_units * 1024
    most = min(power_of_two(ceil_div(depth, 4)), threads if along else threads // min(8, power_of_two(sums)))
    first = min(most, max(32 if along else 1, power_of_two(ceil_div(busy, sums))))
    configs = []
    for lanes in dict.fromkeys((first, min(most, 2 * first), max(1, first // 2), most)):
        for loads in (4, 8):
            steps = ceil_div(depth, lanes * loads)
            least = ceil_div(steps, 256)
            splits = max(least, min(steps // 4, busy // (sums * lanes), 32))
            configs += [_GemvConfig(threads, lanes, loads, count) for count in dict.fromkeys((splits, least))]
    if not along and depth >= 1024 and limits.max_invocations >= 1024 and limits.shared_bytes >= 32768:
        configs.append(_GemvConfig(1024, 128, 8, ceil_div(depth, 1024 * 256)))  # saves the launch that adds splits
    return configs


def plan_gemv(planner: Planner, result: Operand, a: Factor, b: Factor, problem: Problem, epilogue: Epilogue) -> None:
    """Plans a GEMM in which `a` is a single row with stride 1 along k."""
    along = b.kind == Kind.ALONG_K
    vector = min(a.vector, b.vector) if along else b.vector
    columns, depth = (problem.n, problem.k // vector) if along else (problem.n // vector, problem.k)
    config = planner.choose(_gemv_configs, planner.limits, planner.threads, columns * problem.batches, depth, along)

    def add_launch(**arguments: Any) -> None:
        planner.launch(
            "gemv",
            ceil_div(columns * problem.batches, config.threads // config.lanes) * config.splits,
            accessed=math.prod(problem) * result.itemsize,
            THREADS=config.threads,
            ALONG=along,
            VECTOR=vector,
            LANES=config.lanes,
            LOADS=config.loads,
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

    _plan_with_epilogue(planner, result, problem, epilogue, Geometry(), config.splits, 1, add_launch)
