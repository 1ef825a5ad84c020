"""Replaces attention that a model spells out (matmul, scale, masks, softmax, matmul) with our one operator.

`matmul` has already been decomposed into reshapes and a batched GEMM. This pass looks through those reshapes, which
would copy, and gives every operand the most detailed batch shape that it meets. Splitting a dimension never copies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import (
    RESHAPES,
    Graph,
    Size,
    Value,
    arguments,
    is_disturbed,
    is_tensor,
    keeps_order,
    only_user,
    permutation,
    title,
    touches,
    value,
)
from torch_vkops.ops.attention.attention import attention
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.norm.softmax import softmax
from torch_vkops.ops.pointwise.expression import on_host
from torch_vkops.plan.operand import FLOATS
from torch_vkops.torch_device.registration import DEVICE

aten = torch.ops.aten
Shape = tuple[Size, ...]
_SOFTMAXES = softmax.overload, aten._softmax.default
_MAX_HEAD = 512  # with larger heads the shaders compute each score several times
_MAX_BATCH_RANK = 6
_SWAMPING = 32  # a fill whose last bit is worth this much hides any usual score that is added to it


class _Declined(Exception):
    """Raised, with the reason, for a softmax that must stay."""


class _MaskStep(NamedTuple):
    """One step that a mask must repeat: "add" a tensor, "scale" by a number, or fill where a tensor says so."""

    scores: Node  # after the step
    kind: str  # a fill is "hide" if it is where the tensor is true, and "keep" if it is elsewhere
    tensor: Any = None
    number: float = 0.0


@dataclass
class _Match:
    """The nodes from the first GEMM to the second, and what they do to the scores."""

    nodes: list[Node]
    scale: float = 1.0
    fill: float = 0.0  # what hidden scores end up as, if they are replaced and not added to
    steps: list[_MaskStep] = field(default_factory=list)


def _rounded(number: float, dtype: torch.dtype) -> float:
    with on_host():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _number(item: Any) -> float | None:
    """Returns the value of a number, or of a 0-dim tensor that is filled with one, and otherwise None."""
    if is_tensor(item) and item.target in (aten.full.default, aten.scalar_tensor.default) and not value(item).shape:
        number = _number(item.args[-1])
        return number and _rounded(number, value(item).dtype)
    return float(item) if isinstance(item, int | float) else None


def _factor(node: Node, source: Any) -> float | None:
    """Returns the constant by which `node` multiplies `source`, or None if it does anything else."""
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not is_tensor(source):
        return None
    commuted = node.target is aten.mul.Tensor and node.args[1] is source
    number = _number(node.args[0 if commuted else 1])
    if not number or not 1e-9 < number < 1e9 or value(node).dtype != value(source).dtype:
        return None
    return number if node.target is aten.mul.Tensor else 1 / number


def _masking(node: Node, scores: Node) -> _MaskStep | None:
    """Returns the step with which `node` masks `scores`, or None if it does not."""
    args: Any = node.args
    if value(node).shape != value(scores).shape or args.count(scores) != 1 or node.kwargs:
        return None
    if node.target is aten.add.Tensor:
        kind, tensor, fill = "add", args[1] if args[0] is scores else args[0], None
    elif node.target is aten.where.self:
        kind, tensor, fill = ("keep", args[0], args[2]) if args[1] is scores else ("hide", *args[:2])
    elif node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        kind, tensor, fill = "hide", args[1], args[2]
    else:
        return None
    number = _rounded(_number(fill) or 0.0, value(node).dtype)
    fits = is_tensor(tensor) and value(tensor).on_device and (kind == "add" or number < 0)
    return _MaskStep(node, kind, tensor, number) if fits else None


def _first_match(gemm: Node) -> _Match | None:
    """Starts a match at a GEMM, if that has nothing but a scale and perhaps a term."""
    if gemm.target is matmul.overload:
        return _Match([gemm]) if len(gemm.args) == 2 and not gemm.kwargs else None
    term, _, _, beta, alpha = arguments(gemm).values()
    if beta not in (0, 1) or not isinstance(alpha, int | float) or alpha <= 0:
        return None
    return _Match([gemm], float(alpha), steps=[_MaskStep(gemm, "add", term)] if beta else [])


def _follow(match: _Match) -> bool:
    """Extends `match` along the only readers of the scores. Returns whether they lead through a softmax to a GEMM."""
    whole, normalised = value(match.nodes[0]), False
    while (node := only_user(scores := match.nodes[-1])) and is_tensor(node):
        match.nodes.append(node)
        own, shape = value(node), value(scores).shape
        if not own.on_device or own.dtype not in (whole.dtype, torch.float32):
            return False
        if keeps_order(node) or node.target is aten._to_copy.default:
            continue
        if normalised:
            plain = node.target is matmul.overload and len(node.args) == 2 and not node.kwargs
            return plain and node.args[1] is not scores and (shape, own.dtype) == (whole.shape, whole.dtype)
        if node.target in _SOFTMAXES:
            given = arguments(node)
            normalised = shape[-1:] == whole.shape[-1:] and given["dim"] in (-1, len(shape) - 1)
            if not normalised or given.get("kind", "softmax") != "softmax":
                return False
        elif factor := _factor(node, scores):
            match.scale *= factor
            match.fill = _rounded(match.fill * factor, own.dtype)
            match.steps += [_MaskStep(node, "scale", number=factor)] if match.steps else []
        elif shape[-2:] == whole.shape[-2:] and (step := _masking(node, scores)):
            match.fill = step.number or match.fill
            match.steps.append(step)
        else:
            return False
    return False


def _check_fills(match: _Match) -> None:
    """Declines a fill that one mask cannot express: among other steps, it may be added and not replace the score."""
    for scores, kind, _, fill in match.steps if len(match.steps) > 1 else ():
        if kind in ("hide", "keep") and -max(fill, match.fill) * torch.finfo(value(scores).dtype).eps < _SWAMPING:
            raise _Declined("it combines other masks with a fill that is too small to hide a score")


def _origin(node: Any, scalable: bool) -> tuple[list[Node], bool, float]:
    """Follows a GEMM's operand back through reshapes, transposes and, if `scalable`, constant factors.

    Returns the nodes on the way, whether the last has the operand's matrices transposed, and the factor that it lacks.
    """
    nodes, transposed, scale, sides, alone = [node], False, 1.0, value(node).shape[-2:], True
    while True:
        alone &= only_user(node) is not None
        rank = len(value(node).shape)
        if value(node).shape[-2:] == sides and permutation(node) == [*range(rank - 2), rank - 1, rank - 2]:
            transposed, sides = not transposed, sides[::-1]
        elif scalable and alone and node.args and (factor := _factor(node, node.args[0])):
            scale *= factor
        elif not keeps_order(node):
            return nodes, transposed, scale
        nodes.append(node := node.args[0])


def _split(sizes: Shape, coarse: Shape, fine: Shape) -> Shape | None:
    """Converts `sizes`, which broadcast to `coarse`, to broadcast to `fine`. Returns None unless `fine` splits it."""
    found: list[Size] = []
    for own, size in zip((1,) * (len(coarse) - len(sizes)) + sizes, coarse, strict=True):
        start = len(found)
        while math.prod(fine[start : len(found)]) != size:
            if len(found) == len(fine):
                return None
            found.append(1 if own == 1 else fine[len(found)])
    return tuple(found)


def _batch_shape(match: _Match, candidates: Sequence[Shape]) -> Shape:
    """Returns the longest of `candidates` to which all the masks can broadcast."""
    masks = [(value(step.tensor).shape, value(step.scores).shape) for step in match.steps if step.tensor]
    for batch in sorted((tuple(size for size in shape if size != 1) for shape in candidates), key=len, reverse=True):
        if len(batch) <= _MAX_BATCH_RANK and all(_split(m[:-2], s[:-2], batch) is not None for m, s in masks):
            return batch
    raise _Declined("its masks divide the batch in different ways")


def _mask(graph: Graph, before: Node, match: _Match, batch: Shape) -> Node | None:
    """Adds the nodes that do the steps to zeros in place of the scores. The result has only the masks' dimensions."""
    mask = None
    for scores, kind, term, number in match.steps:
        like, dtype = value(scores), value(scores).dtype
        shape: Shape = value(mask).shape if mask else (1,) * (len(batch) + 2)
        if term:
            own = (1, 1, *value(term).shape)
            term = graph.reshaped(before, term, (*(_split(own[2:-2], like.shape[:-2], batch) or ()), *own[-2:]))
            shape = tuple(b if a == 1 else a for a, b in zip(shape, value(term).shape, strict=True))
        mask = mask and _cast(graph, before, mask, dtype)
        if kind == "scale":
            mask = graph.add(before, aten.mul.Tensor, mask, number, like=like.resized(shape))
        elif kind == "add":
            term = _cast(graph, before, term, dtype)
            mask = graph.add(before, aten.add.Tensor, mask, term, like=like.resized(shape)) if mask else term
        else:
            choices = _scalar(graph, before, like, number), mask or _scalar(graph, before, like, 0.0)
            ordered = choices if kind == "hide" else choices[::-1]
            mask = graph.add(before, aten.where.self, term, *ordered, like=like.resized(shape))
    return mask


def _cast(graph: Graph, before: Node, node: Any, dtype: torch.dtype) -> Node:
    if value(node).dtype == dtype:
        return node
    cast = graph.add(before, aten._to_copy.default, node, like=replace(value(node), dtype=dtype, memory=object()))
    cast.kwargs = {"dtype": dtype}
    return cast


def _scalar(graph: Graph, before: Node, like: Value, number: float) -> Node:
    scalar = graph.add(before, aten.scalar_tensor.default, number, like=like.resized(()))
    scalar.kwargs = {"dtype": like.dtype, "device": DEVICE}
    return scalar


def _with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` with its columns adjacent. The shaders take any strides, but load only such rows in vectors."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _with_aligned_rows(mask: torch.Tensor) -> torch.Tensor:
    """Returns a copy of `mask` whose rows start at whole vectors, so that the shaders can load them in those."""
    return aten.constant_pad_nd.default(mask.contiguous(), (0, -mask.size(-1) % 8))[..., : mask.size(-1)]


def _operand(graph: Graph, before: Node, source: Node, shape: Shape, transposed: bool) -> Node:
    """Returns `source` as a tensor of `shape`. If `transposed`, it holds that tensor's matrices transposed."""
    like, step = value(source).resized(shape), value(source).strides[-1:]
    node = graph.reshaped(before, source, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
    if transposed:
        node = graph.add(before, aten.transpose.int, node, -1, -2, like=replace(like, memory=value(node).memory))
    if transposed or step != (1,):
        node = graph.add(before, _with_dense_rows, node, like=replace(like, memory=value(node).memory))
    return node


def _rewrite(graph: Graph, match: _Match, mutated: set[object]) -> None:
    first, last = match.nodes[0], match.nodes[-1]
    factors = *(first.args[:2] if first.target is matmul.overload else first.args[1:3]), last.args[1]
    (*_, queries, depth), (*_, keys, width) = value(factors[0]).shape, value(factors[2]).shape
    if 0 in (*value(first).shape, depth, width):
        raise _Declined("its tensors are empty")
    if max(graph.example(depth), graph.example(width)) > _MAX_HEAD:
        raise _Declined(f"its heads are larger than {_MAX_HEAD}")
    _check_fills(match)
    paths, flips, scales = zip(*map(_origin, factors, (True, True, False)), strict=True)
    skipped = [*match.nodes[:-1], *(node for path in paths for node in path[:-1])]
    if is_disturbed([*skipped, last], last, mutated):
        raise _Declined("its tensors are written to")
    result = last
    while keeps_order(user := only_user(result)) and user and not touches(mutated, user):
        result = user
    count = math.prod(value(first).shape[:-2])
    shapes = (value(node).shape[:-2] for node in (*skipped, *(path[-1] for path in paths)))
    batch = _batch_shape(match, [shape for shape in shapes if math.prod(shape) == count])
    sides = (queries, depth), (keys, depth), (keys, width)
    flipped = flips[0], not flips[1], flips[2]
    inputs = [
        _operand(graph, last, path[-1], (*batch, *own), flip)
        for path, own, flip in zip(paths, sides, flipped, strict=True)
    ]
    options = _mask(graph, last, match, batch), False, match.scale * math.prod(scales), False, match.fill
    node = graph.add(last, attention.overload, *inputs, *options, like=value(last).resized((*batch, queries, width)))
    node.meta["title"] = " + ".join(title(n) for n in match.nodes if not keeps_order(n))
    graph.replace(result, graph.reshaped(last, node, value(result).shape))


def _absorb_factors(graph: Graph, node: Node, mutated: set[object]) -> None:
    """Moves constant factors of an attention's queries and keys into its scale, so that their GEMMs can merge."""
    given = arguments(node)
    depth = value(given["query"]).shape[-1]
    if not isinstance(depth, int) or not depth or isinstance(given["scale"], Node):
        return
    for scaled in (given["query"], given["key"]):
        if sum(item is scaled for item in given.values()) > 1:
            continue
        while only_user(scaled) and (scaled.target in RESHAPES or permutation(scaled) is not None):
            scaled = scaled.args[0]
        source: Any = scaled.args[0] if scaled.args else None
        alone = only_user(scaled) and not touches(mutated, scaled, *scaled.all_input_nodes)
        if alone and (factor := _factor(scaled, source)):
            scale = arguments(node)["scale"]
            settings = arguments(node) | {"scale": factor * (depth**-0.5 if scale is None else scale)}
            node.args, node.kwargs = tuple(settings.values()), {}
            scaled.replace_all_uses_with(source)


def _feeds_matmul(node: Node) -> bool:
    passing = (user for user in node.users if keeps_order(user) or user.target is aten._to_copy.default)
    return any(user.target is matmul.overload for user in node.users) or any(map(_feeds_matmul, passing))


def recognise(graph: Graph) -> None:
    mutated, explained = graph.mutated(), set()
    for gemm in graph.calls(matmul.overload, aten.baddbmm.default):
        on_device = value(gemm).on_device and value(gemm).dtype in FLOATS
        if on_device and gemm not in explained and (match := _first_match(gemm)) and _follow(match):
            explained.update(match.nodes)
            try:
                _rewrite(graph, match, mutated)
            except _Declined as why:
                graph.note(next(n for n in match.nodes if n.target in _SOFTMAXES), f"not fused as attention: {why}")
    foldable = graph.foldable() if explained else ()
    graph.prune()
    for node in graph.calls(attention.overload):
        _absorb_factors(graph, node, mutated)
        if (mask := arguments(node)["attn_mask"]) in foldable and value(mask).shape:
            node.update_arg(3, graph.add(node, _with_aligned_rows, mask, like=value(mask).resized(value(mask).shape)))
    for node in graph.calls(*_SOFTMAXES):
        if node not in explained and _feeds_matmul(node):
            reason = "its rows are not a matmul's, only scaled and masked, or the scores are needed elsewhere too"
            graph.note(node, f"not fused as attention: {reason}")
