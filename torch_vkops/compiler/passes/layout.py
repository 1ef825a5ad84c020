"""Keeps images channels-last, and gives back eager mode's strides wherever they can be seen."""

import torch

from torch_vkops.compiler.graph import Graph, is_tensor, value
from torch_vkops.ops.common.window import CHANNELS_LAST
from torch_vkops.ops.conv.conv2d import fused
from torch_vkops.plan.operand import dense_strides


def restride(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def channels_last(graph: Graph) -> None:
    """A convolution with such a weight gives such a result, and the operators after it keep their input's layout."""
    known = graph.known()
    for node in graph.calls(fused.overload):
        weight = node.args[1]
        if weight in known:
            shape = value(weight).shape
            strides = dense_strides(shape, CHANNELS_LAST)
            node.update_arg(1, graph.add(node, restride, weight, strides, like=value(weight).resized(shape)))


def restore(graph: Graph) -> None:
    """Views follow from the tensor that they are of, so only that is copied, and they go on sharing memory."""
    pending = graph.mutated() | graph.exposed()
    for node in filter(is_tensor, graph.nodes):
        own = value(node)
        if own.memory in pending:
            pending.remove(own.memory)
            if node.op != "placeholder":
                users = list(node.users)
                restored = graph.add(node.next, restride, node, own.strides, like=own)
                for user in users:
                    user.replace_input_with(node, restored)
