"""Fuses a following bias, residual and activation into a convolution or a matrix product."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import RESHAPES, Graph, arguments, is_tensor, only_user, title, touches, value
from torch_vkops.ops.common.activation import SPELLINGS
from torch_vkops.ops.conv.conv2d import fused
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten
_GEMMS = (fused.overload, matmul.overload)
_ACTIVATIONS = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}


def _gemm_before(node: Any) -> tuple[Node | None, bool]:
    """The product that `node` is, or is a reshape of, and whether each step from there has one user."""
    alone = True
    while is_tensor(node) and node.target in RESHAPES:
        alone &= only_user(node) is not None
        node = node.args[0]
    if not is_tensor(node) or node.target not in _GEMMS or value(node).dtype not in FLOATS:
        return None, False
    return node, alone and only_user(node) is not None


def _reshaped(graph: Graph, before: Node, node: Node, shape: tuple[int, ...]) -> Node:
    if value(node).shape == shape:
        return node
    like = replace(value(node).resized(shape), memory=value(node).memory)
    return graph.add(before, aten.reshape.default, node, shape, like=like)


def _is_bias(product: Node, sums: Node, term: Node) -> bool:
    """Whether `term` has one value for each channel of a convolution, or each column of a matrix product."""
    shape, own = value(sums).shape, value(term).shape
    if product.target is fused.overload:
        return shape == value(product).shape and own in ((shape[1], 1, 1), (1, shape[1], 1, 1))
    return own[-1:] == shape[-1:] == value(product).shape[-1:] and math.prod(own) == own[-1]


def _addend(graph: Graph, node: Node, product: Node, sums: Node) -> dict[str, Any] | str:
    """The argument of `product` that does the addition `node`, or the reason why there is none."""
    term: Any = node.args[1] if node.args[0] is sums else node.args[0]
    given = arguments(product)
    if term is sums or not is_tensor(term) or not value(term).on_device or node.kwargs.get("alpha", 1) != 1:
        return "it does not add one other tensor"
    if not value(term).dtype == value(sums).dtype == value(node).dtype or value(node).shape != value(sums).shape:
        return "it changes the dtype or the shape"
    if given.get("beta", 1) != 1:
        return "the product scales what it adds"
    if given["bias"] is None and _is_bias(product, sums, term):
        return {"bias": _reshaped(graph, node, term, (math.prod(value(term).shape),))}
    if given["residual"] is not None or value(term).shape != value(sums).shape:
        return "the product has no room for another term"
    if given.get("groups", 1) > 1:
        return "grouped convolutions are faster without a residual"
    return {"residual": _reshaped(graph, node, term, value(product).shape)}


def _absorb(graph: Graph, node: Node, sums: Node, mutated: set[object], activation: str | None) -> str:
    """Returns the reason if it fails."""
    product, alone = _gemm_before(sums)
    assert product
    if not alone:
        return "the product's own result is needed too"
    if touches(mutated, product, sums, *product.all_input_nodes):
        return "the product's tensors are written to later"
    if arguments(product)["activation"] != "none":
        return "the product already has an activation"
    change = {"activation": activation} if activation else _addend(graph, node, product, sums)
    if isinstance(change, str):
        return change
    shape = value(product).shape
    new = graph.add(node, product.target, *(arguments(product) | change).values(), like=value(product).resized(shape))
    new.meta["title"] = f"{title(product)} + {title(node)}"
    graph.replace(node, _reshaped(graph, node, new, value(node).shape))
    while node is not product:  # at once, so that the product's inputs do not seem to have two users
        graph.fx.erase_node(node)
        node, sums = sums, sums.all_input_nodes[0]
    graph.fx.erase_node(product)
    return ""


def fuse(graph: Graph) -> None:
    mutated = graph.mutated()
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = 1 + max((depth[source] for source in node.all_input_nodes), default=0)
    for node in graph.calls(aten.add.Tensor, *(key[0] for key in _ACTIVATIONS)):
        activation, operands = None, node.args[:2]
        if node.target is not aten.add.Tensor:
            activation, operands = _ACTIVATIONS.get((node.target, *list(arguments(node).values())[1:])), node.args[:1]
            if not activation:
                continue
        # Of two products, the one at the end of the longer path adds the other, which can then run beside that path.
        candidates: list[Any] = [operand for operand in operands if _gemm_before(operand)[0]]
        reason = ""
        for sums in sorted(candidates, key=lambda sums: -depth.get(sums, len(depth))):
            if not (reason := _absorb(graph, node, sums, mutated, activation)):
                break
        if reason:
            graph.note(node, reason)
