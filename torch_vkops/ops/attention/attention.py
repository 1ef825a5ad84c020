"""The attention operator: softmax(scale * query @ key.mT + mask) @ value, without storing the scores.

The operator is private. Users reach it through `scaled_dot_product_attention`, whose arguments it takes, except for
dropout.

The compiler also calls it for attention that a model spells out, and then passes `fill`. A row whose keys are all
hidden is then NaN, as from a softmax, and the result is in the query's memory order. Elements of a floating mask that
equal `fill`, unless that is 0, replace their scores as `masked_fill` does.

For a cache that is only partly filled, the compiler passes `extent`. Its last element counts the keys up to the last
that the mask shows, and later keys are not read. Its other elements are zeros, for the shaders to load in place of
what lies outside a matrix: they have no room for another address.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.attention import tiles
from torch_vkops.ops.common.layout import broadcast
from torch_vkops.ops.common.walk import Dim, expanded, used_strides
from torch_vkops.plan.operand import Operand, dense_strides
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, float_bits, round_up
from torch_vkops.plan.symbols import tape_of

_NAME = "scaled_dot_product_attention"
_PUSHED_RANK, _MAX_RANK = 3, 6  # batch dimensions in the push constants of attention/job.glsl, and in all
_MAX_LENGTH = 1 << 30  # lets the shaders count past the end without overflow
_MAX_DEPTH = 1 << 16
_MAX_SPLITS = 1 << 13  # one invocation merges all the splits, and lavapipe ends long loops early
EXTENT_LENGTH = 5
_USUAL_LENGTHS = (8, 16, 32, 128, 512, 1024, 2048, 4096)  # their pipelines are created early if lengths change


def _broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """Returns the broadcast shape, or None if the shapes do not broadcast."""
    try:
        return broadcast(_NAME, shapes)
    except RuntimeError:
        return None


def _batch_shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> list[Any]:
    """Returns the batch shapes of the three inputs. With `enable_gqa`, all get the query's number of heads."""
    if not enable_gqa:
        return [tensor.shape[:-2] for tensor in (query, key, value)]
    heads = query.size(-3)
    for name, tensor in (("key", key), ("value", value)):
        if tensor.size(-3) != heads and (tensor.size(-3) == 0 or heads % tensor.size(-3)):
            raise RuntimeError(f"{_NAME}: the {tensor.size(-3)} heads of {name} must divide the {heads} of query")
    return [(*tensor.shape[:-3], heads) for tensor in (query, key, value)]


def _is_fused_on_cpu(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, enable_gqa: bool
) -> bool:
    """Whether PyTorch would choose its fused CPU kernel, whose result has the query's strides."""
    if any(tensor.dim() != 4 or tensor.stride(3) != 1 or tensor.numel() == 0 for tensor in (query, key, value)):
        return False
    if mask is not None and mask.dim() not in (2, 4):
        return False
    same_heads = enable_gqa or query.shape[1] == key.shape[1]
    return same_heads and query.shape[0] == key.shape[0] and key.shape == value.shape


def check(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    fill: float | None,
    extent: torch.Tensor | None,
) -> torch.Tensor:
    checks.same_dtype(_NAME, query=query, key=key, value=value)
    if not query.is_floating_point():
        raise RuntimeError(f"{_NAME}: query must be floating-point, but is {query.dtype}")
    batch = None
    if min(query.dim(), key.dim(), value.dim()) >= 2:
        batches = _batch_shapes(query, key, value, enable_gqa)
        batch = _broadcast(*batches)
    if batch is None or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            f"{_NAME}: query, key and value must have shapes (..., L, E), (..., S, E) and (..., S, Ev), "
            f"but have {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        )
    fused = _is_fused_on_cpu(query, key, value, mask, enable_gqa)
    if mask is not None:
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise RuntimeError(f"{_NAME}: attn_mask must be bool, float32 or {query.dtype}, but is {mask.dtype}")
        scores = _broadcast((*batches[0], query.shape[-2], 1), (*batches[1], 1, key.shape[-2]))
        if scores is None or _broadcast(scores, mask.shape) != scores:
            raise RuntimeError(f"{_NAME}: attn_mask of shape {tuple(mask.shape)} does not broadcast to {scores}")
        if is_causal and not fused:
            raise RuntimeError(f"{_NAME}: attn_mask should not be set when is_causal=True")
    if extent is not None and (extent.dtype, extent.shape) != (torch.int32, (EXTENT_LENGTH,)):
        raise RuntimeError(f"{_NAME}: extent must have {EXTENT_LENGTH} elements of int32")
    shape = (*batch, query.shape[-2], value.shape[-1])
    if fill is not None and query.dim() == len(shape):
        order = sorted(range(len(shape) - 1), key=lambda dim: -query.stride()[dim])
        return query.new_empty_strided(shape, dense_strides(shape, (*order, len(shape) - 1)))
    return torch.empty_like(query) if fused else query.new_empty(shape)


def _scale(scale: float | None, depth: int) -> float:
    """Returns the factor for the scores, which defaults to 1 / sqrt(depth)."""
    return 1.0 if depth == 0 else depth**-0.5 if scale is None else scale


def reference(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    fill: float | None,
    extent: torch.Tensor | None,
) -> torch.Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // max(x.size(-3), 1), -3) for x in (key, value))
    scores = widened(query) @ widened(key).mT * _scale(scale, query.shape[-1])
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        if fill is not None and mask.is_floating_point():
            scores = torch.where((mask == fill) & (mask != 0), mask, scores.to(mask.dtype)).to(scores.dtype)
    if is_causal:
        scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    hidden = scores.isneginf().all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(hidden, 0.0 if fill is None else math.nan) @ widened(value)


def _batch_dims(operands: Sequence[Operand]) -> list[Dim]:
    """Returns the batch dimensions, fastest first, merged where every operand allows. The last operand is the result.

    If an operand has fewer heads than the result, the head dimension is split in two, and that operand has stride 0 in
    the faster part.
    """
    dims: list[Dim] = []
    for dim in range(-3, -len(operands[-1].shape) - 1, -1):
        own = [(x.shape[dim], x.strides[dim]) if len(x.shape) >= -dim else (1, 0) for x in operands]
        distinct = [size for size, _ in itertools.groupby(sorted([1, *(size for size, _ in own)], reverse=True))]
        for fine, coarse in itertools.pairwise(distinct):
            if fine % coarse:
                raise NoShader("the key's number of heads must be a multiple of the value's, or the reverse")
            strides = tuple(size // fine * stride for size, stride in own)
            if dims and strides == tuple(dims[-1].size * stride for stride in dims[-1].strides):
                dims[-1] = dims[-1]._replace(size=dims[-1].size * fine // coarse)
            else:
                dims.append(Dim(fine // coarse, strides))
    if len(dims) > _MAX_RANK:
        raise NoShader(f"its shaders take at most {_MAX_RANK} batch dimensions after merging")
    return dims or [Dim(1, (0,) * len(operands))]


def _vector(operand: Operand) -> int:
    """Returns how many elements of a row fit in one aligned access."""
    *outer, step = used_strides(operand)
    return operand.vector(operand.shape[-1], *outer) if step == 1 else 1


def _layouts(operands: dict[str, Operand]) -> dict[str, Any]:
    """Returns the arguments of attention/job.glsl that give the batch sizes and each named operand's strides."""
    dims = _batch_dims(list(operands.values()))
    named: dict[str, Any] = {"RANK": len(dims)} | {f"SIZE_{i}": dim.size for i, dim in enumerate(dims[:-1])}
    for index, (name, operand) in enumerate(operands.items()):
        strides, upper = [dim.strides[index] for dim in dims], name.upper()
        named[f"{name}_strides"] = tuple(strides[:_PUSHED_RANK])
        named |= {f"{upper}_STRIDE_{i}": strides[i] for i in range(_PUSHED_RANK, len(dims))}
        pitch, step = used_strides(operand)[-2:]
        named["mask_pitch" if name == "mask" else f"{upper}_PITCH"], named[f"{upper}_STEP"] = pitch, step
    return named


def _visible_pairs(queries: int, keys: int, is_causal: bool) -> int:
    """Counts the (query, key) pairs that are not hidden by `is_causal`."""
    diagonal = min(queries, keys) if is_causal else 0
    return diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys


def _shares_keys(result: Operand, query: Operand, key: Operand, value: Operand) -> bool:
    """Whether there is one query, and several of its heads have the same keys and values."""
    if min(len(x.shape) for x in (query, key, value)) < 3:
        return False
    return key.shape[-3] == value.shape[-3] < query.shape[-3] and result.shape[-2] == 1


def _heads_as_rows(operand: Operand, groups: int) -> Operand:
    """Views (..., heads, 1, n) as (..., groups, heads / groups, n), so that a workgroup reads a group's keys once."""
    (*batch, heads, _, width), (*outer, pitch, _, step) = operand.shape, operand.strides
    return operand.view((*batch, groups, heads // groups, width), (*outer, heads // groups * pitch, pitch, step))


def _plan_launches(
    planner: Planner,
    result: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    is_causal: bool,
    scale: float | None,
    fill: float | None,
    extent: Operand | None,
) -> None:
    if not is_causal and _shares_keys(result, query, key, value):
        heads = key.shape[-3]
        mask = mask and _heads_as_rows(expanded(mask, (*result.shape[:-1], key.shape[-2])), heads)
        result, query = _heads_as_rows(result, heads), _heads_as_rows(query, heads)
    (*batch, queries, width), (keys, depth) = result.shape, key.shape[-2:]
    if max(queries, keys, width) > _MAX_LENGTH or depth > _MAX_DEPTH:
        raise NoShader(f"its shaders take lengths up to {_MAX_LENGTH:,} and head sizes up to {_MAX_DEPTH:,}")
    # An empty tensor's strides may be too large for the shader, so they are replaced by zeros.
    query, key, value = (x if x.numel else x.view(x.shape, [0] * len(x.shape)) for x in (query, key, value))
    mask = mask if keys else None
    vector = min(map(_vector, (query, key, value, result)))
    problem = tiles.AttentionSizes(
        math.prod(batch), queries, keys, depth, width, query.dtype, mask.itemsize if mask else 0, narrow=vector < 4
    )
    tiling = planner.choose(tiles.ranked, problem, planner.limits)
    if tiling.splits > _MAX_SPLITS:
        raise NoShader(f"{keys:,} keys are too many for its shaders on this device")
    matrix = mask.view((1, 1, *mask.shape), (0, 0, *mask.strides)) if mask else result.view((1, 1))
    shared = _layouts({"query": query, "key": key, "value": value, "mask": matrix, "target": result})
    shared |= {"TYPE": query.code, "MASK_TYPE": mask.code if mask else 0, "WIDTH": width, "SPLITS": tiling.splits}
    shared |= {"batches": problem.batches, "queries": queries, "keys": keys, "scale": _scale(scale, depth)}
    if fill is not None and keys:
        shared |= {"SPELLED_OUT": True, "FILL": float_bits(fill)}
    own, target = dict(tiling.constants), result
    extent = extent if extent and extent.is_dense() and extent.vector() == 4 else None
    if extent:
        own["TRIMMED"] = True
    if tiling.shader == "attention_plain":
        vector = min(vector, 4)
    else:
        *outer, step = used_strides(matrix)  # an aligned load may pass the end of a row, since those keys are hidden
        own["MASK_VECTOR"] = matrix.vector(*outer) if step == 1 else 1
    if tiling.splits > 1:
        target = planner.scratch((tiling.splits, problem.batches, queries, round_up(width, 4) + 4), torch.float32)
    planner.launch(
        tiling.shader,
        tiling.groups(problem),
        flops=2 * problem.batches * _visible_pairs(queries, keys, is_causal) * (depth + width),
        THREADS=tiling.threads,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        KEYS=tiling.keys,
        DEPTH=depth,
        CAUSAL=is_causal,
        VECTOR=vector,
        query=query,
        key=key,
        value=value,
        mask=mask,
        zeros=extent,
        target=target,
        **shared,
        **own,
    )
    if tiling.splits > 1:
        planner.launch(
            "attention_merge",
            ceil_div(problem.batches * queries * ceil_div(width, 4), 64),
            THREADS=64,
            VECTOR=min(vector, 4),
            value=target,
            target=result,
            **dict.fromkeys(("query", "key", "mask", "zeros")),
            **shared,
        )


def _with_rows(operand: Operand, rows: int) -> Operand:
    return operand.view((*operand.shape[:-2], rows, operand.shape[-1]), operand.strides)


def plan(
    planner: Planner,
    result: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    fill: float | None,
    extent: Operand | None,
) -> None:
    checks.needs_shader(query.dtype)
    _plan_launches(planner, result, query, key, value, mask, is_causal, scale, fill, extent)
    queries, keys, inputs = query.shape[-2], key.shape[-2], (query, key, value)
    # A template needs no series, and comparisons would narrow it. With fewer than two keys, strides mean nothing.
    if tape_of((queries, keys)) or keys < 2:
        return

    def plan_keys(planner: Planner, length: int) -> None:
        """Plans the call for `length` keys. In self-attention the queries change with them."""
        rows, resized = length if queries == keys else queries, mask
        if mask:
            sizes = [new if old > 1 else 1 for old, new in zip(mask.shape[::-1], (length, rows), strict=False)]
            resized = mask.view((*mask.shape[:-2], *sizes[::-1]))
        out, q, k, v = map(_with_rows, (result, *inputs), (rows, rows, length, length))
        _plan_launches(planner, out, q, k, v, resized, is_causal, scale, fill, extent)

    layouts = tuple((x.shape[:-2], x.shape[-1], *used_strides(x)[-2:]) for x in inputs)
    series = layouts, query.dtype, mask and mask.dtype, is_causal, fill, None if queries == keys else queries
    # A mask's rows are read in vectors that divide their length.
    lengths = [usual + more for usual in _USUAL_LENGTHS for more in ((0, 1, 2, 4) if mask else (0,))]
    planner.in_series(series, keys, lambda: lengths, plan_keys)


attention = Operator(
    "_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False, "
    "float? scale=None, bool enable_gqa=False, float? fill=None, Tensor? extent=None) -> Tensor",
    check,
    reference,
    plan,
)
