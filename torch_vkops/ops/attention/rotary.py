"""The operators for rotary embedding, x * cos + cat([-second half of x, first half], -1) * sin, in one launch.

They are private, for the compiler. Queries, keys and values are (batch, heads, tokens, depth), and `cos` and `sin`
broadcast to one head. In a result, the heads of a token are adjacent.

With `weights`, each head first passes through an RMS norm. They are fp32, with a row for the queries and one for the
keys. With `rounds` the norm rounds to the heads' dtype before it multiplies by them, as well as after.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.common import walk
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import FAULT, Planner, divisor, float_bits
from torch_vkops.plan.symbols import gcd

_NAME = "rotary"
_ORDER = 0, 2, 1, 3
_PLACES, _END = 1, 2  # the kinds of index in attention/rotary.comp


def check(
    query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, weights: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    checks.same_dtype(_NAME, query=query, key=key, cos=cos, sin=sin)
    if query.dim() != 4 or query.shape[3] % 2 or not query.is_floating_point():
        raise RuntimeError(f"{_NAME}: query must be floating, with 4 dimensions of which the last is even")
    batch, _, tokens, depth = query.shape
    if key is not None and (key.dim() != 4 or (key.shape[0], *key.shape[2:]) != (batch, tokens, depth)):
        raise RuntimeError(f"{_NAME}: key {tuple(key.shape)} may differ from query {tuple(query.shape)} only in heads")
    for angles in (cos, sin):
        pairs = zip(reversed(angles.shape), (depth, tokens, 1, batch), strict=False)
        if angles.dim() > 4 or any(own != size and own != 1 for own, size in pairs):
            raise RuntimeError(f"{_NAME}: {tuple(angles.shape)} does not broadcast to a head of {tuple(query.shape)}")
    if weights is not None and (weights.dtype, weights.shape) != (torch.float32, (2, depth)):
        raise RuntimeError(f"{_NAME}: weights must be float32, with shape {(2, depth)}")
    first, second = query.shape, (batch, 0, tokens, depth) if key is None else key.shape
    return _empty(query, first), _empty(query, second)


def _empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    batch, heads, tokens, depth = shape
    return like.new_empty_strided(shape, like.new_empty(batch, tokens, heads, depth).transpose(1, 2).stride())


def check_cached(*arguments: Any) -> Tensor:
    query, key, value, cos, sin, keys, values, index, *norm = arguments
    result, _ = check(query, key, cos, sin, *norm)
    checks.same_dtype(_NAME, key=key, value=value, keys=keys, values=values)
    fits = keys.dim() == 4 and (*keys.shape[:2], keys.shape[3]) == (*key.shape[:2], key.shape[3])
    if not fits or value.shape != key.shape or values.shape != keys.shape:
        raise RuntimeError(f"{_NAME}: value and both caches must have the batch, heads and depth of {tuple(key.shape)}")
    if index.dtype != torch.int64 or index.shape not in ((), key.shape[2:3]):
        raise RuntimeError(f"{_NAME}: index must be int64, with no dimensions or one element for each token")
    return result


def reference(
    query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, weights: Tensor | None, eps: float, rounds: bool
) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor, row: int) -> Tensor:
        if weights is not None:
            wide = widened(x) * (widened(x).square().mean(3, keepdim=True) + eps).rsqrt()
            x = ((wide.to(x.dtype) if rounds else wide) * weights[row]).to(x.dtype)
        half = x.shape[3] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    return rotated(query, 0), rotated(query[:, :0] if key is None else key, 1)


def reference_cached(*arguments: Any) -> Tensor:
    query, key, value, cos, sin, keys, values, index, *norm = arguments
    query, key = reference(query, key, cos, sin, *norm)
    places = index if index.dim() else index + torch.arange(-key.shape[2], 0, device="cpu")
    keys.index_copy_(2, places, key)
    values.index_copy_(2, places, value)
    return query


def _by_tokens(planner: Planner, x: Operand) -> tuple[Operand, int, int]:
    """Returns `x`, or a copy unless the heads of each token lie together, and its strides between tokens and heads."""
    if not x.numel:
        return x, 0, 0
    (tokens, *others), (_, step, _, last) = walk.merged([0, 2], x), walk.used_strides(x)
    if others or last != 1 or (tokens.size > 1 and step > tokens.strides[0]):
        return strided.dense(planner, x, _ORDER), x.shape[1] * x.shape[3], x.shape[3]
    return x, tokens.strides[0], step


def _launch(
    planner: Planner, sources: Sequence[Operand], angles: Sequence[Operand], targets: Sequence[Operand], **named: Any
) -> None:
    """Launches the shader. `sources` and `targets` are the queries, the keys and, for a cache, the values."""
    checks.needs_shader(sources[0].dtype)
    (batch, heads, tokens, depth), key_heads = sources[0].shape, sources[1].shape[1]
    sources, pitches, steps = zip(*(_by_tokens(planner, x) for x in sources), strict=True)
    cos, sin = (walk.expanded(x, (batch, 1, tokens, depth)) for x in angles)
    if walk.used_strides(cos) != walk.used_strides(sin) or cos.strides[3] != 1:
        cos, sin = (strided.dense(planner, x) for x in (cos, sin))
    angle_strides = walk.used_strides(cos)[::2]
    strides = *pitches, *steps, *angle_strides, *named.get("cache_strides", ())
    vector = gcd(*(x.vector(depth // 2, *strides) for x in (*sources, cos, sin, *targets)))
    named = {"index": None, "fault": targets[0], "cache_strides": (0, 0, 0), "bound": 0} | named
    named |= zip(("QUERY_STEP", "KEY_STEP", "VALUE_STEP"), steps, strict=False)
    named |= zip(("QUERY_PITCH", "KEY_PITCH", "VALUE_PITCH"), pitches, strict=False)
    named |= zip(("query", "key", "value"), (*sources, None), strict=False)
    named |= zip(("queries", "keys", "values"), (*targets, targets[0]), strict=False)
    planner.launch_each(
        "rotary",
        batch * tokens * (heads + key_heads) * (depth // 2 // vector),
        nbytes=2 * sum(x.numel for x in sources) * cos.itemsize,
        TYPE=cos.code,
        VECTOR=vector,
        DEPTH=depth,
        QUERY_HEADS=heads,
        KEY_HEADS=key_heads,
        cosines=cos,
        sines=sin,
        tokens=divisor(tokens),
        angle_strides=tuple(angle_strides),
        **named,
    )


def _norm(planner: Planner, weights: Operand | None, eps: float, rounds: bool) -> dict[str, Any]:
    """Returns the shader's arguments for a norm."""
    return {
        "NORM": bool(weights),
        "weights": weights and strided.dense(planner, weights),
        "EPS": float_bits(eps),
        "ROUNDS": rounds,
    }


def plan(planner: Planner, results: tuple[Operand, Operand], *arguments: Any) -> None:
    query, key, cos, sin, *norm = arguments
    _launch(planner, (query, key or query.view(results[1].shape)), (cos, sin), results, **_norm(planner, *norm))


def plan_cached(planner: Planner, result: Operand, *arguments: Any) -> None:
    query, key, value, cos, sin, keys, values, index, *norm = arguments
    by_batch, by_head, by_place, step = strides = walk.used_strides(keys)
    if step != 1 or strides != walk.used_strides(values):
        raise RuntimeError(f"{_NAME}: the caches must have the same strides, and adjacent elements in each head")
    _launch(
        planner,
        (query, key, value),
        (cos, sin),
        (result, keys, values),
        INDEX=_PLACES if index.shape else _END,
        index=strided.dense(planner, index),
        fault=FAULT,
        cache_strides=(by_batch, by_place, by_head),
        bound=keys.shape[2],
        **_norm(planner, *norm),
    )


_NORM = "Tensor? weights=None, float eps=0.0, bool rounds=False"
rotary = Operator(
    f"_rotary(Tensor query, Tensor? key, Tensor cos, Tensor sin, {_NORM}) -> (Tensor, Tensor)", check, reference, plan
)
# Returns the rotated queries, and copies the rotated keys and the values to the places `index` of two caches. An index
# with no dimensions is the place after the last of consecutive ones.
rotary_cached = Operator(
    "_rotary_cached(Tensor query, Tensor key, Tensor value, Tensor cos, Tensor sin, Tensor(a!) keys, "
    f"Tensor(b!) values, Tensor index, {_NORM}) -> Tensor",
    check_cached,
    reference_cached,
    plan_cached,
)
