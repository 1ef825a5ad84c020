"""Replaces a matmul by int8 weights that the model casts and scales with `quantized_linear`, which expands none."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import RESHAPES, Graph, arguments, is_tensor, permutation, touches, value
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.gemm.quantized_linear import quantized_linear
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten


def _is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default and value(node).dtype in FLOATS and value(node.args[0]).on_device


def _levels(node: Any, path: list[Node]) -> Node | None:
    """Returns the int8 tensor that casts and reshapes turn into `node`, and adds those to `path`."""
    while is_tensor(node) and value(node).dtype in FLOATS and (_is_cast(node) or node.target in RESHAPES):
        path.append(node)
        node = node.args[0]
    return node if is_tensor(node) and value(node).dtype == torch.int8 else None


def _factors(node: Node, path: list[Node]) -> tuple[Node | None, Any]:
    """Returns the int8 levels and the scale whose product is `node`. The levels are None if it is no such product."""
    if node.target is not aten.mul.Tensor:
        return _levels(node, path), 1.0
    for scaled, scale in (node.args, node.args[::-1]):
        fits = is_tensor(scale) and value(scale).dtype in FLOATS and value(scale).on_device
        if (levels := _levels(scaled, path)) and value(scaled).shape == value(node).shape:
            return levels if fits or isinstance(scale, float) else None, scale
    return None, None


def _stored(levels: torch.Tensor, shape: tuple[int, int], transposed: bool) -> torch.Tensor:
    """Returns the levels with a row for each output. Those that are stored so already are not copied."""
    return (levels.reshape(shape).t() if transposed else levels.reshape(shape)).contiguous()


def _scales(levels: torch.Tensor, scale: Any, groups: int) -> torch.Tensor:
    rows = levels.shape[0]
    if isinstance(scale, float):
        return levels.new_full((rows, groups), scale, dtype=torch.float32)
    return scale.reshape(-1, groups).expand(rows, groups).contiguous()


def _group_count(shape: tuple[int, ...], scale: Any, n: int, k: int, transposed: bool) -> int:
    """Returns how many scales each output has, if `scale` times a tensor of this shape gives the weights, or 0."""
    own = value(scale).shape if is_tensor(scale) else ()
    own = (1,) * (len(shape) - len(own)) + own
    if math.prod(own) == 1:
        return 1
    if transposed:
        return int(shape == (k, n) and own == (1, n))
    dims = max(dim for dim, size in enumerate(own, 1) if size != 1)
    group = math.prod(shape[dims:])
    return k // group if own[:dims] == shape[:dims] and group > 1 and k % group == 0 else 0


def _rewrite(graph: Graph, node: Node, mutated: set[object], foldable: set[Node]) -> None:
    input, source, bias, *_ = arguments(node).values()
    (k, n), path, transposed = value(source).shape, [], True  # whether the weights have a column for each output
    while value(source).dtype in FLOATS and (_is_cast(source) or permutation(source) == [1, 0]):
        path.append(source)
        transposed, source = transposed == _is_cast(source), source.args[0]
    matrix = value(source).shape
    if value(source).dtype == torch.int8 and permutation(source) == [1, 0]:  # the view would hide the stored shape
        transposed, source, matrix = not transposed, source.args[0], matrix[::-1]
    while source.target in RESHAPES or _is_cast(source):
        path.append(source)
        source = source.args[0]
    levels, scale = _factors(source, path) if value(source).dtype != torch.int8 else (source, 1.0)
    if levels is None or not all(isinstance(size, int) and size for size in (k, n)):
        return
    parts = [levels, scale] if is_tensor(scale) else [levels]
    if not foldable.issuperset(parts) or touches(mutated, source, *path):
        graph.note(node, "its int8 weights are expanded, since they are not constant")
    elif not (groups := _group_count(value(source).shape, scale, n, k, transposed)):
        graph.note(node, "its int8 weights are expanded, since their scales are not by output or by group of inputs")
    else:
        weight = graph.add(node, _stored, levels, matrix, transposed, like=value(levels).resized((n, k)))
        like = replace(value(levels), dtype=value(scale).dtype if is_tensor(scale) else torch.float32)
        scales = graph.add(node, _scales, weight, scale, groups, like=like.resized((n, groups)))
        size = k // groups if groups > 1 else None
        graph.replace(node, graph.add(node, quantized_linear.overload, input, weight, scales, bias, size), node)


def recognise(graph: Graph) -> None:
    if not any(is_tensor(node) and value(node).dtype == torch.int8 for node in graph.nodes):
        return
    mutated, foldable = graph.mutated(), graph.foldable()
    for node in graph.calls(matmul.overload):
        if len(value(node.args[1]).shape) == 2 and len(node.args) <= 3 and not node.kwargs:
            _rewrite(graph, node, mutated, foldable)
