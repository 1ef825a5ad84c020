"""Fuses the pointwise operators before a 1x1 convolution or a linear layer into its loader, so they are never stored.

Examples are a batch norm with its activation, and a squeeze-and-excite gate. It runs after `epilogues`, since an
epilogue computes each element once, and a prologue once for each tile of output channels.
"""

from typing import Any

from torch.fx import Node

from torch_vkops.compiler import factors
from torch_vkops.compiler.graph import Graph, arguments, before_reshapes, is_tensor, only_user, title, touches, value
from torch_vkops.compiler.passes.epilogues import FusedChain, cost
from torch_vkops.compiler.passes.pointwise import is_pointwise
from torch_vkops.ops.conv.conv1x1 import conv1x1
from torch_vkops.ops.conv.conv2d import fused
from torch_vkops.ops.gemm.linear import linear
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.gemm.prologue import QUAD
from torch_vkops.plan.operand import FLOATS

_MOST_WORK = 2048  # the prologue's cost times the output channels. With more, repeating it is slower than storing it
_WITH_PROLOGUE = {fused.overload: conv1x1.overload, matmul.overload: linear.overload}


def is_1x1(conv: Node) -> bool:
    """Returns whether a 2-D convolution is a plain matmul over the channels of each pixel."""
    given = arguments(conv)
    unit = value(given["weight"]).shape[2:] == (1, 1) and given["groups"] == 1
    return unit and set(given["stride"]) == {1} and set(given["padding"]) == {0}


def _operators_before(gemm: Node, foldable: set[Node]) -> tuple[Node, list[Node]]:
    """Returns a tensor, and the run of pointwise operators that leads from it to `gemm` alone."""
    first: Any = gemm.args[0]
    if gemm.target is matmul.overload:  # a linear layer flattens its input
        first = before_reshapes(first, alone=True)
    members: list[Node] = []
    while is_pointwise(first) and only_user(first) and first not in foldable:
        whole = [node for node in first.all_input_nodes if is_tensor(node) and value(node).shape == value(first).shape]
        if len(whole) != 1:
            break
        members.insert(0, first)
        first = whole[0]
    return first, members


def _obstacle(graph: Graph, gemm: Node, first: Node) -> str:
    """Returns why the loader of `gemm` cannot apply any prologue to `first`, or ""."""
    shape = value(gemm.args[0]).shape
    if gemm.target is fused.overload:
        return "" if is_1x1(gemm) else "only a 1x1 convolution has a prologue"
    if len(shape) != 2 or 1 in value(gemm).shape:
        return "a matmul with batches, a single row or a single column has no prologue"
    if graph.example(shape[1]) % QUAD or value(first).strides[-1:] != (1,):
        return "its rows cannot be read in vectors"
    return ""


def _fuse_into(graph: Graph, gemm: Node, first: Node, members: list[Node], mutated: set[object]) -> str:
    """Replaces `members` and `gemm` with one node. Returns "", or why it cannot."""
    if is_pointwise(first) and only_user(first):
        return "it would leave a part of its chain to launch"
    if value(first).dtype != value(members[-1]).dtype:
        return "it changes the dtype"
    if touches(mutated, *members, *(source for node in members for source in node.all_input_nodes)):
        return "its tensors are written to later"
    chain = FusedChain(graph, first)
    for node in members:
        if reason := chain.add_pointwise(node):
            return reason
    sources, code, scalars = chain.lowered(members[-1])
    if cost(code) * graph.example(value(gemm).shape[1]) > _MOST_WORK:
        return "it would be repeated for too many output channels"
    input, weight, bias, *_, operands, own_code, own_scalars = arguments(gemm).values()
    if input in (weight, *(operands or ())):
        return "its result is needed elsewhere too"
    shape = value(input).shape
    if (view := factors.regrouped(factors.original(shape), value(first).shape)) is None:
        return "its operands cannot follow the reshape after it"
    prologue = [factors.taken_back(graph, gemm, node, view, len(shape)) for node, _ in sources], code, scalars
    given = graph.reshaped(gemm, first, shape), weight, bias, *prologue, operands, own_code, own_scalars
    graph.forget_notes(members)
    graph.replace(gemm, graph.add(gemm, _WITH_PROLOGUE[gemm.target], *given), *members, gemm)
    return ""


def fuse(graph: Graph) -> None:
    mutated, foldable = graph.mutated(), graph.foldable()
    for gemm in graph.calls(*_WITH_PROLOGUE):
        first, members = _operators_before(gemm, foldable)
        if not members or value(members[-1]).dtype not in FLOATS or 0 in value(first).shape:
            continue
        if reason := _obstacle(graph, gemm, first) or _fuse_into(graph, gemm, first, members, mutated):
            graph.note(members[-1], f"not fused into {title(gemm)}: {reason}")
