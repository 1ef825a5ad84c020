"""Fuses the pointwise operators before a 1x1 convolution into its loader, so that their result is never stored.

Examples are a batch norm with its activation, and a squeeze-and-excite gate. It runs after `epilogues`, since an
epilogue computes each element once, and a prologue once for each tile of output channels.
"""

from typing import Any

from torch.fx import Node

from torch_vkops.compiler.graph import Graph, arguments, is_tensor, only_user, title, touches, value
from torch_vkops.compiler.passes.epilogues import FusedChain, cost
from torch_vkops.compiler.passes.pointwise import is_pointwise
from torch_vkops.ops.conv.conv1x1 import conv1x1
from torch_vkops.ops.conv.conv2d import fused
from torch_vkops.plan.operand import FLOATS

_MOST_WORK = 2048  # the prologue's cost times the output channels. With more, repeating it is slower than storing it


def _is_1x1(conv: Node) -> bool:
    given = arguments(conv)
    unit = value(given["weight"]).shape[2:] == (1, 1) and given["groups"] == 1
    return unit and set(given["stride"]) == {1} and set(given["padding"]) == {0}


def _operators_before(conv: Node, foldable: set[Node]) -> tuple[Node, list[Node]]:
    """Returns an image, and the run of pointwise operators that leads from it to `conv` alone."""
    image: Any = conv.args[0]
    members: list[Node] = []
    while is_pointwise(image) and only_user(image) and image not in foldable:
        whole = [node for node in image.all_input_nodes if is_tensor(node) and value(node).shape == value(image).shape]
        if len(whole) != 1:
            break
        members.insert(0, image)
        image = whole[0]
    return image, members


def _fuse_into(graph: Graph, conv: Node, image: Node, members: list[Node], mutated: set[object]) -> str:
    """Replaces `members` and `conv` with one node. Returns "", or why it cannot."""
    if is_pointwise(image) and only_user(image):
        return "it would leave a part of its chain to launch"
    if value(image).dtype != value(members[-1]).dtype:
        return "it changes the dtype"
    if touches(mutated, *members, *(source for node in members for source in node.all_input_nodes)):
        return "its tensors are written to later"
    chain = FusedChain(graph, image)
    for node in members:
        if reason := chain.add_pointwise(node):
            return reason
    sources, code, scalars = chain.lowered(members[-1])
    if cost(code) * graph.example(value(conv).shape[1]) > _MOST_WORK:
        return "it would be repeated for too many output channels"
    _, weight, bias, *_, operands, own_code, own_scalars = arguments(conv).values()
    if members[-1] in (weight, *(operands or ())):
        return "its result is needed elsewhere too"
    prologue = [node for node, _ in sources], code, scalars
    new = graph.add(conv, conv1x1.overload, image, weight, bias, *prologue, operands, own_code, own_scalars)
    titles = set(map(title, members))  # earlier passes have noted that they left these alone
    graph.notes[:] = [note for note in graph.notes if note.partition(":")[0] not in titles]
    graph.replace(conv, new, *members, conv)
    for node in (conv, *reversed(members)):
        graph.fx.erase_node(node)
    return ""


def fuse(graph: Graph) -> None:
    mutated, foldable = graph.mutated(), graph.foldable()
    for conv in graph.calls(fused.overload):
        image, members = _operators_before(conv, foldable)
        if not members or value(members[-1]).dtype not in FLOATS or 0 in value(image).shape:
            continue
        reason = "only a 1x1 convolution has a prologue"
        if not _is_1x1(conv) or (reason := _fuse_into(graph, conv, image, members, mutated)):
            graph.note(members[-1], f"not fused into {title(conv)}: {reason}")
