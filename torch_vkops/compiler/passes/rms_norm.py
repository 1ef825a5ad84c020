"""Replaces an RMS norm that a model spells out, x * rsqrt(mean(x ** 2) + eps), with our one operator.

`epilogues` then fuses the casts and the weight that follow it.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import Graph, arguments, is_disturbed, is_tensor, only_user, title, value
from torch_vkops.ops.norm.rms_norm import rms_norm
from torch_vkops.ops.reduce.reduce import reduce
from torch_vkops.plan.operand import FLOATS, memory_order

aten = torch.ops.aten


def _is_power(node: Node, exponent: float) -> bool:
    return node.target is aten.pow.Tensor_Scalar and node.args[1:] == (exponent,)


def _before_widening(node: Any) -> Any:
    """Returns the floating tensor on the device that `node` casts to fp32, or else `node`."""
    if is_tensor(node) and node.target is aten._to_copy.default and value(node).dtype == torch.float32:
        source = value(node.args[0])
        return node.args[0] if source.on_device and source.dtype in FLOATS else node
    return node


def _match(mean: Node) -> tuple[Node, float, list[Node]] | None:
    """Returns the input, the epsilon and the steps of the norm that has this mean, or None if there is none."""
    square, kind, _, keepdim, *_ = arguments(mean).values()
    squared = _is_power(square, 2) or (square.target is aten.mul.Tensor and square.args[0] is square.args[1])
    shifted = only_user(mean)
    if kind != "mean" or not (squared and keepdim and shifted) or shifted.target is not aten.add.Tensor:
        return None
    eps, root = shifted.args[1], only_user(shifted)
    if shifted.kwargs or not isinstance(eps, int | float) or not root or not (last := only_user(root)):
        return None
    if last.target is aten.mul.Tensor and (root.target is aten.rsqrt.default or _is_power(root, -0.5)):
        scaled = last.args[last.args[0] is root]
    elif last.target is aten.div.Tensor and root.target is aten.sqrt.default:
        scaled = last.args[0]
    else:
        return None
    input = _before_widening(square.args[0])
    return (input, float(eps), [square, mean, shifted, root, last]) if _before_widening(scaled) is input else None


def _obstacle(input: Node, steps: list[Node], mutated: set[object]) -> str:
    own = value(input)
    if any(value(step).dtype != torch.float32 for step in steps):
        return "its steps are not in fp32"
    if not own.shape or 0 in own.shape or arguments(steps[1])["dims"] != [len(own.shape) - 1] or own.strides[-1] != 1:
        return "it is not over a last dimension whose elements are adjacent"
    casts = [node for node in (*steps[0].all_input_nodes, *steps[-1].all_input_nodes) if node is not input]
    return "its tensors are written to" if is_disturbed([*casts, *steps], steps[-1], mutated) else ""


def _permuted(graph: Graph, before: Node, node: Node, order: list[int]) -> Node:
    shape = [value(node).shape[dim] for dim in order]
    return node if order == sorted(order) else graph.view(before, aten.permute.default, node, order, shape)


def _rewrite(graph: Graph, input: Node, eps: float, steps: list[Node]) -> None:
    """Normalises the rows in the order in which they lie in memory, so that transposed heads need no copy."""
    last, (*outer, width) = steps[-1], value(input).shape
    order = [*memory_order([graph.example(stride) for stride in value(input).strides[:-1]]), len(outer)]
    ordered = _permuted(graph, last, input, order)
    rows = graph.reshaped(last, ordered, (math.prod(outer), width))
    like = replace(value(rows).resized(value(rows).shape), dtype=torch.float32)
    node = graph.add(last, rms_norm.overload, rows, eps, like=like)
    node.meta["title"] = " + ".join(map(title, steps))
    result = graph.reshaped(last, node, value(ordered).shape)
    graph.replace(last, _permuted(graph, last, result, [order.index(dim) for dim in range(len(order))]))


def recognise(graph: Graph) -> None:
    mutated = graph.mutated()
    for mean in graph.calls(reduce.overload):
        if match := _match(mean):
            input, eps, steps = match
            if reason := _obstacle(input, steps, mutated):
                graph.note(mean, f"not fused as an RMS norm: {reason}")
            else:
                _rewrite(graph, input, eps, steps)
