"""Plans launches of the GEMM shaders in csrc_shaders/gemm/, for both matmuls and convolutions."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.ops.gemm import ranking, tiles
from torch_vkops.ops.gemm.ranking import Choice, Problem
from torch_vkops.ops.gemm.tiles import Tile
from torch_vkops.ops.pointwise import epilogue as epilogues
from torch_vkops.ops.pointwise.program import Bound, Program
from torch_vkops.plan.operand import VECTOR_BYTES, Operand, channels_last_order
from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two
from torch_vkops.runtime.adapters import Fragment, FragmentLayout, Limits

CHAIN = 512  # fp32 terms that can be added sequentially with an error below 1e-5, even if they are all equal
_REDUCE_THREADS = 128
_CHUNK = 8  # 16-bit elements that gemm/cooperative.glsl puts in shared memory at once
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


class Scales(NamedTuple):
    """What gemm/quantized.glsl needs to dequantize weights."""

    operand: Operand  # contiguous
    bits: int
    group_size: int  # or 0 for a whole row

    @property
    def arguments(self) -> dict[str, Any]:
        operand = self.operand
        return {"scales": operand, "SCALE_TYPE": operand.code, "BITS": self.bits, "GROUP_SIZE": self.group_size}


class Factor(NamedTuple):
    """One of the two inputs of a GEMM. Strides are in elements."""

    operand: Operand
    kind: Kind
    vector: int  # elements that one load can read
    pitch: int  # the stride of the matrix dimension that does not have stride 1; for a 3-D image, its depth
    batch_stride: int
    prologue: Bound | None = None  # for `a` of a tiled GEMM: see gemm/prologue.glsl
    scales: Scales | None = None  # for a quantized `b`, whose `vector` then counts weights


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


def tiling(limits: Limits, a: Factor, b: Factor, problem: Problem) -> tuple[Problem, Fragment | None]:
    """Returns the problem to rank tiles for, and the cooperative matrices that multiply these factors, if any."""
    dtype = a.operand.dtype
    if b.scales and (dtype == torch.float32 or b.vector < _CHUNK):
        return problem, None
    return problem._replace(k=_planes(limits, dtype) * problem.k), fragment(limits, dtype)


def tiled_shader(limits: Limits, dtype: torch.dtype, volume: bool = False) -> str:
    """Returns the name of the shader that multiplies tiles of `dtype` on a device. `volume` is for a 3-D image."""
    if volume:
        return (_COOPERATIVE[dtype] if fragment(limits, dtype) else "gemm_plain").replace("gemm", "gemm_volume")
    if fragment(limits, dtype):
        return _COOPERATIVE[dtype]
    if dtype != torch.float16 or limits.portable:
        return "gemm_plain"
    return "gemm_pairs_dot" if limits.float16_dot else "gemm_pairs" if limits.float16_tiles else "gemm_plain"


def _gap(result: Operand, kind: Kind) -> int:
    """Returns the number of elements that are skipped after each row of the result."""
    return result.row_gap(channels_last_order(len(result.shape)) if kind == Kind.NHWC else None) or 0


def plan_with_epilogue(
    planner: Planner,
    result: Operand,
    problem: Problem,
    epilogue: Program,
    geometry: Geometry,
    widest: int,
    shader: str,
    groups: int,
    **named: Any,
) -> None:
    """Adds a GEMM's launch, and arranges for the epilogue to be applied. Unless NCHW, the result may have a `row_gap`.

    If k is not split, that launch applies the epilogue. Otherwise it writes fp32 partial sums, and a second launch adds
    them and applies the epilogue. `widest` is the most elements that the first launch can store at once.
    """
    rank, splits, kind = len(result.shape), named["splits"], geometry.out_kind
    run = math.prod(geometry.out_size) if kind == Kind.NCHW else problem.n
    gap = _gap(result, kind)
    # The dimensions of a row of the result, and those along n. A matmul computes a single column as a row.
    transposed = kind == Kind.ALONG_K and result.shape[-1] == 1 and problem.n != 1
    row: Sequence[int] = [1] if kind == Kind.NHWC else [rank - 2 if transposed else rank - 1]
    columns = row
    if kind == Kind.NCHW:
        row, columns = range(2, rank), [0, *range(2, rank)]
    if splits == 1:
        vector = result.vector(run, gap, most=widest)
        epilogues.launch(planner, shader, groups, result, epilogue, columns, vector, OUT_GAP=gap, **named)
        return
    partials = planner.scratch((splits, result.numel), torch.float32)
    raw, vector = epilogues.program(torch.float32), partials.vector(run, most=widest)
    epilogues.launch(planner, shader, groups, partials, raw, [1], vector, PARTIAL=True, **named)
    count = result.numel // (vector := result.vector(run, gap, most=4))
    epilogues.launch(
        planner,
        "gemm_reduce",
        ceil_div(count, _REDUCE_THREADS),
        result,
        epilogue,
        row,
        vector,
        THREADS=_REDUCE_THREADS,
        SPLITS=0 if kind == Kind.ALONG_K else splits,  # a matmul's changes with m
        OUT_GAP=gap,
        partials=partials,
        splits=splits,
        count=count,
        row_length=divisor(math.prod(result.shape[dim] for dim in row)),
    )


def _suits_patch(a: Factor, geometry: Geometry, depth: int) -> bool:
    """Whether the taps in a row of a convolution's window can share a tile of A that is `depth` channels deep."""
    if a.kind != Kind.NHWC or len(geometry.size) != 2:
        return False
    window = dict(geometry.constants)
    across = [window[f"{name}_W"] for name in ("KERNEL", "PADDING", "STRIDE", "DILATION")]
    return across == [3, 1, 1, 1] and window["GROUP_CHANNELS"] % depth == 0


def _direct_layout(limits: Limits, tile: Tile, b: Factor, result: Operand, n: int, kind: Kind) -> FragmentLayout | None:
    """Returns the layout of the fragments if gemm/direct.glsl can store them, which is faster than by bands."""
    layout = limits.fragment_layout
    if not layout or tile.slices > 1 or tile.own_n % (4 * layout.row_lanes):
        return None
    if b.kind != Kind.ALONG_K or kind == Kind.NCHW:
        return None
    return layout if result.vector(n, _gap(result, kind)) * result.itemsize == VECTOR_BYTES and n % 8 == 0 else None


def plan_tiled(
    planner: Planner,
    result: Operand,
    a: Factor,
    b: Factor,
    problem: Problem,
    epilogue: Program,
    geometry: Geometry,
    choice: Choice | None = None,
) -> None:
    """Plans a tiled GEMM, on cooperative matrices if the device has them for the dtype. `choice` fixes the tile.

    A matmul's lengths tend to change, so it gets pipelines that serve many. A thin one has only the widest and the
    narrowest accesses, and is not specialized on k or on the number of jobs.
    """
    limits, dtype, is_matmul = planner.limits, a.operand.dtype, geometry.out_kind == Kind.ALONG_K
    tiled, shape = tiling(limits, a, b, problem)
    parts = _planes(limits, dtype) if shape else 1
    thin = is_matmul and tiled.thin
    width = geometry.size[-1] if shape and _suits_patch(a, geometry, tiles.PATCH_DEPTH * shape[2] // parts) else 0
    if choice:
        tile, splits = choice
    elif is_matmul:
        tile, splits = planner.choose(ranking.ranked, tiled, limits, shape, default=ranking.for_matmul)
    else:
        tile, splits = planner.choose(ranking.ranked, tiled, limits, shape, width)
    groups = problem.tiles(tile, width) * splits
    out_size = *geometry.out_size[:-1], geometry.out_size[-1] + tile.patch
    # A long sum is added in chains of CHAIN terms. The result holds the total between chains, so it must be fp32.
    chained = dtype == result.dtype == torch.float32 and (thin or problem.k > CHAIN * (1 if is_matmul else splits))
    own: dict[str, Any]
    widest, own = 4, {"CHAINED": int(chained), "CHAIN": CHAIN}
    if shape:
        widest = _CHUNK // parts
        jobs = ranking.jobs_per_workgroup(tiled, tile, splits, limits, shape)
        groups = ceil_div(groups, jobs)
        own = {f"FRAGMENT_{axis}": size for axis, size in zip("MNK", shape, strict=True)}
        own |= {"SLICES": tile.slices, "SUBGROUP": limits.subgroup_size, "EARLY": tile.early, "PATCH": tile.patch}
        if not thin and (layout := _direct_layout(limits, tile, b, result, problem.n, geometry.out_kind)):
            own |= {"DIRECT": True, **layout.constants}
        else:
            sources = epilogue.sources.values()
            own["BRANCHLESS"] = splits == 1 and any(x.numel == result.numel > problem.n for x in sources)
        own["REPEAT"] = tile.repeat if thin else jobs > 1
    a_vector, b_vector = (1 if thin and factor.vector < widest else min(factor.vector, widest) for factor in (a, b))
    stored = 1 if thin and problem.n % widest else 4
    sharers = ceil_div(problem.m, tile.m) if geometry.out_kind == Kind.NCHW else ceil_div(problem.n, tile.n)
    if volume := len(geometry.size) == 3:
        own["out_height"] = divisor(geometry.out_size[1])
    shader, threads = tiled_shader(limits, dtype, volume), tiles.threads(tile, limits, shape)
    if b.scales:
        shader = (shader if shape else "gemm_plain").replace("gemm", "gemm_quantized")
        share = power_of_two(tile.n * tile.k // threads)  # wider loads would leave invocations idle
        own |= {"LOADED": max(b_vector, math.gcd(b.vector, 2 * _CHUNK, tile.k, share)), **b.scales.arguments}
    plan_with_epilogue(
        planner,
        result,
        problem,
        epilogue,
        geometry,
        stored,
        shader,
        groups,
        flops=2 * math.prod(problem),
        THREADS=threads,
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
        PROLOGUE=a.prologue is not None,
        prologue=a.prologue,
        K_TAIL=thin or tiled.k % tile.k != 0,
        a=a.operand,
        b=b.operand,
        zeros=None,
        BATCHED=thin or problem.batches > 1,
        sharers_multiplier=divisor(sharers)[1],
        workgroups=groups,
        a_pitch=a.pitch,
        b_pitch=b.pitch,
        a_batch_stride=a.batch_stride,
        b_batch_stride=b.batch_stride,
        height=geometry.size[-2],
        width=geometry.size[-1],
        out_width=divisor(out_size[-1]),
        out_area=divisor(math.prod(out_size)),
        **problem._asdict(),
        **dict(geometry.constants),
        **own,
        TYPE=a.operand.code,
        splits=splits,
    )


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


def plan_gemv(planner: Planner, result: Operand, a: Factor, b: Factor, problem: Problem, epilogue: Program) -> None:
    """Plans a GEMM in which `a` is a single row with stride 1 along k."""
    along = b.kind == Kind.ALONG_K
    vector = min(a.vector, b.vector) if along else b.vector
    columns, depth = (problem.n, problem.k // vector) if along else (problem.n // vector, problem.k)
    config = planner.choose(_gemv_configs, planner.limits, planner.threads, columns * problem.batches, depth, along)
    plan_with_epilogue(
        planner,
        result,
        problem,
        epilogue,
        Geometry(),
        1,
        "gemv",
        ceil_div(columns * problem.batches, config.threads // config.lanes) * config.splits,
        accessed=math.prod(problem) * b.operand.itemsize,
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
        TYPE=a.operand.code,
        splits=config.splits,
    )
