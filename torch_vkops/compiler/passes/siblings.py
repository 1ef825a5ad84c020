"""Merges GEMMs that have the same input and constant weights, such as the projections to queries, keys and values.

Each reader then takes its slice of the one result in place. The pass runs after `epilogues`, since an epilogue saves a
launch too, and a round trip through memory. GEMMs merge only if their epilogues are equal and have no operands.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import (
    Graph,
    ancestors,
    arguments,
    before_reshapes,
    is_tensor,
    memories_of,
    title,
    touches,
    value,
)
from torch_vkops.ops.attention.attention import attention
from torch_vkops.ops.attention.rotary import rotary, rotary_cached
from torch_vkops.ops.conv.conv2d import fused as conv2d
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.pointwise.expression import on_host
from torch_vkops.ops.pointwise.formulas import FORMULAS
from torch_vkops.plan.operand import FLOATS, VECTOR_BYTES, channels_last_order, dense_strides
from torch_vkops.torch_device import internals
from torch_vkops.torch_device.tracing import OpOverload

aten = torch.ops.aten
# The merged weights are a copy beside the model's own. Reading more than this takes longer than starting a launch.
_MAX_WEIGHT_BYTES = 4 << 20
_READ_SLICES = attention.overload, matmul.overload, conv2d.overload, rotary.overload, rotary_cached.overload


def _joined_weights(*weights: torch.Tensor) -> torch.Tensor:
    if weights[0].dim() == 2:
        return torch.cat([weight.t() for weight in weights]).t()
    return torch.cat(weights)


def _joined_biases(sizes: Sequence[int], *biases: torch.Tensor | None) -> torch.Tensor:
    like = next(bias for bias in biases if bias is not None)
    return torch.cat([like.new_zeros(n) if bias is None else bias for n, bias in zip(sizes, biases, strict=True)])


def _key(node: Node, foldable: set[Node]) -> tuple[Any, ...] | None:
    """Returns what the GEMMs that can merge with `node` have in common, or None if there can be none."""
    input, weight, bias, *others = (given := arguments(node)).values()
    if node in foldable or not foldable.issuperset(filter(None, (weight, bias))):
        return None
    if any(isinstance(item, Node) for item in internals.leaves(others)):
        return None
    pointwise = node.target is conv2d.overload and value(weight).shape[2:] == (1, 1) and given["groups"] == 1
    if not (pointwise or len(value(node).shape) == 2) or value(node).dtype not in FLOATS:
        return None
    return node.target, before_reshapes(input), value(input).shape, repr(others)


def _takes_strides(user: Node, node: Node, whole: Node) -> bool:
    """Returns whether `user` loses nothing if `node`, a view of the result `whole`, lies in a wider tensor."""
    if user.target is aten.cat.default:  # a whole result could have been computed in its place there
        return math.prod(value(node).shape) != math.prod(value(whole).shape)
    if user.target in FORMULAS or user.target in _READ_SLICES:
        return True
    return isinstance(user.target, OpOverload) and node in (arguments(user).get("operands") or ())


def _read_in_place(graph: Graph, node: Node, whole: Node, example: Any) -> bool:
    """Returns whether all that reads `node` would do so with no copy, if it were laid out as `example`."""

    def view_by(user: Node) -> Any:
        args: Any = map_arg((user.args[1:], user.kwargs), graph.example_of)
        return user.target(example, *args[0], **args[1])  # type: ignore[operator]

    for user in node.users:
        if user.target is operator.getitem or (isinstance(user.target, OpOverload) and user.target.is_view):
            view = view_by(user)
            copied = isinstance(view, torch.Tensor) and isinstance(example, torch.Tensor)
            if copied and view.untyped_storage() is not example.untyped_storage():
                return False
            if not _read_in_place(graph, user, whole, view):
                return False
        elif not _takes_strides(user, node, whole):
            return False
    return True


def _obstacle(graph: Graph, node: Node, mutated: set[object], exposed: set[object]) -> str:
    """Returns why the GEMM `node` should stay by itself, or ""."""
    own, weight = value(node), value(node.args[1])
    if touches(mutated, node, *node.all_input_nodes) or touches(exposed, node):
        return "its result is returned, or its tensors are written to"
    if not all(isinstance(size, int) and size for size in weight.shape):
        return "its weights are empty or have no fixed size"
    if math.prod(weight.shape) * weight.dtype.itemsize > _MAX_WEIGHT_BYTES:
        return "its weights are large, so a merged copy would cost much memory and save little time"
    if own.shape[1] * own.dtype.itemsize % VECTOR_BYTES:
        return "the slices of a merged result would not be aligned"
    shape = tuple(map(graph.example, own.shape))
    strides = dense_strides((shape[0], 2 * shape[1], *shape[2:]), channels_last_order(len(shape)))
    with on_host():
        in_place = _read_in_place(graph, node, node, torch.empty_strided(shape, strides, device="meta"))
    return "" if in_place else "a reader would have to copy its slice of a merged result"


def _merge(graph: Graph, nodes: Sequence[Node]) -> Node:
    """Replaces `nodes` with slices of one GEMM, and returns that."""
    first, own = nodes[0], value(nodes[0])
    _, weights, biases, *_ = zip(*(arguments(node).values() for node in nodes), strict=False)
    for constant in ancestors([*weights, *filter(None, biases)], after=first):
        first.prepend(constant)
    sizes = tuple(value(node).shape[1] for node in nodes)
    total, (input, _, _, *others) = sum(sizes), arguments(first).values()
    depth = value(input).shape[1]
    shape = (depth, total) if first.target is matmul.overload else (total, depth, 1, 1)
    weight = graph.add(first, _joined_weights, *weights, like=value(weights[0]).resized(shape))
    bias = (
        graph.add(first, _joined_biases, sizes, *biases, like=value(weight).resized((total,))) if any(biases) else None
    )
    like = own.resized((own.shape[0], total, *own.shape[2:]))
    merged = graph.add(first, first.target, input, weight, bias, *others, like=like)
    merged.meta["title"] = " + ".join(map(title, nodes))
    start = 0
    for node, size in zip(nodes, sizes, strict=True):
        graph.replace(node, graph.add(node, aten.slice.Tensor, merged, 1, start, start := start + size))
    return merged


def merge(graph: Graph) -> None:
    foldable, mutated, exposed = graph.foldable(), graph.mutated(), graph.exposed()
    groups: dict[tuple[Any, ...], list[Node]] = {}
    for node in graph.calls(matmul.overload, conv2d.overload):
        if key := _key(node, foldable):
            groups.setdefault(key, []).append(node)
    moved: dict[object, object] = {}
    for nodes in groups.values():
        reasons = {node: _obstacle(graph, node, mutated, exposed) for node in nodes} if len(nodes) > 1 else {}
        for node in filter(reasons.get, nodes):
            graph.note(node, f"not merged with the other GEMMs of its input: {reasons[node]}")
        if len(chosen := [node for node, reason in reasons.items() if not reason]) > 1:
            moved |= dict.fromkeys(memories_of(chosen), value(_merge(graph, chosen)).memory)
    for node in filter(is_tensor, graph.nodes):
        if value(node).memory in moved:
            node.meta["value"] = replace(value(node), memory=moved[value(node).memory])
