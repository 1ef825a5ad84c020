"""Keeps images channels-last inside the graph, and restores eager mode's strides wherever they are observable."""

import torch

from torch_vkops.compiler.graph import Graph, arguments, is_tensor, value
from torch_vkops.ops.conv import FUSED
from torch_vkops.ops.norm.normalize import normalize
from torch_vkops.plan.operand import channels_last_order, dense_strides


def restride(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Returns `tensor` with the given strides. It copies only if the elements have to move."""
    if tensor.stride() == strides:
        return tensor
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def channels_last(graph: Graph) -> None:
    """Makes constant convolution weights channels-last. The results follow, and later operators keep that layout.

    Group and instance norm were traced with eager mode's layout, and are told to follow their input instead.
    """
    for node in graph.calls(normalize.overload):
        if len(value(node.args[0]).shape) > 2 and (given := arguments(node))["centred"]:
            node.args, node.kwargs = tuple((given | {"channels_last": None}).values()), {}
    foldable = graph.foldable()
    for node in graph.calls(*FUSED):
        weight = node.args[1]
        if weight in foldable:
            shape = value(weight).shape
            strides = dense_strides(shape, channels_last_order(len(shape)))
            node.update_arg(1, graph.add(node, restride, weight, strides, like=value(weight).resized(shape)))


def restore(graph: Graph) -> None:
    """Gives eager mode's strides to each tensor that is written or exposed.

    Only the first tensor in each memory is restrided. Its views follow from it, and so still share its memory.
    """
    pending = graph.mutated() | graph.exposed()
    for node in filter(is_tensor, graph.nodes):
        own = value(node)
        if own.memory in pending:
            pending.remove(own.memory)
            if node.op != "placeholder":
                users = list(node.users)
                restored = graph.add(node.next, restride, node, tuple(map(graph.size, own.strides)), like=own)
                for user in users:
                    user.replace_input_with(node, restored)
