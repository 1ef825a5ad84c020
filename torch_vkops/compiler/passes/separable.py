"""Fuses a depthwise convolution with the 1x1 convolution after it, so that the image between them is never stored.

It runs after `epilogues`, so each of the two already has its activation or residual.
"""

from typing import Any

import torch
from torch.fx import Node

from torch_vkops import runtime
from torch_vkops.compiler.graph import Graph, arguments, only_user, title, touches, value
from torch_vkops.compiler.passes.prologues import is_1x1
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.conv import separable_tiles
from torch_vkops.ops.conv.conv2d import fused
from torch_vkops.ops.conv.separable import separable


def _is_depthwise(node: Node) -> bool:
    if node.target is not fused.overload:
        return False
    given = arguments(node)
    return value(given["input"]).shape[1] == given["groups"] == value(node).shape[1] != 1


def _why_slower(graph: Graph, depthwise: Node, conv: Node) -> str:
    """Returns why one launch would not be faster than two for the example inputs, or ""."""
    limits, given = runtime.context().limits, arguments(depthwise)
    if value(depthwise).dtype != torch.float16 or not limits.float16_fragment:
        return "that needs fp16 and cooperative matrices"
    channels, _, *size = map(graph.example, value(given["weight"]).shape)
    batch, outputs, *image = map(graph.example, value(conv).shape)
    stride = windows.window(title(depthwise), size, given["stride"], [0], [1]).stride
    layers = separable_tiles.Layers(tuple(size), stride, channels, outputs)
    return "" if separable_tiles.wins(layers, (batch, *image), limits) else "no fused tile is faster at these sizes"


def _why_not(graph: Graph, depthwise: Node, conv: Node, mutated: set[object]) -> str:
    first, second = arguments(depthwise), arguments(conv)
    if not only_user(depthwise) or depthwise in (second["weight"], *(second["operands"] or ())):
        return "its result is needed elsewhere too"
    if touches(mutated, depthwise, *depthwise.all_input_nodes):
        return "its tensors are written to later"
    if first["operands"] or value(depthwise).dtype != value(first["input"]).dtype:
        return "its epilogue reads tensors or changes the dtype"
    if set(first["dilation"]) != {1}:
        return "it is dilated"
    if any(isinstance(step, Node) for step in first["stride"]):
        return "its stride is dynamic"
    return _why_slower(graph, depthwise, conv)


def fuse(graph: Graph) -> None:
    mutated, foldable = graph.mutated(), graph.foldable()
    for conv in graph.calls(fused.overload):
        depthwise: Any = conv.args[0]
        if not (_is_depthwise(depthwise) and is_1x1(conv)) or depthwise in foldable or 0 in value(conv).shape:
            continue
        if reason := _why_not(graph, depthwise, conv, mutated):
            graph.note(depthwise, f"not fused into {title(conv)}: {reason}")
            continue
        image, taps, first_bias, stride, padding, *_, code, scalars = arguments(depthwise).values()
        _, weight, bias, _, _, _, _, *epilogue = arguments(conv).values()
        first = taps, first_bias, stride, padding, code, scalars or []
        both = graph.add(conv, separable.overload, image, *first, weight, bias, *epilogue)
        graph.replace(conv, both, depthwise, conv)
        graph.fx.erase_node(conv)
        graph.fx.erase_node(depthwise)
