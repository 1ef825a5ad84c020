"""Fuses a bias, a residual and an activation into the epilogue of the GEMM (convolution or matmul) before them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import RESHAPES, Graph, Size, arguments, is_tensor, only_user, title, touches, value
from torch_vkops.ops.common.activation import SPELLINGS
from torch_vkops.ops.conv import FUSED
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten
_GEMMS = (*FUSED, matmul.overload)
_ACTIVATIONS = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}


def _gemm_before(node: Any) -> tuple[Node | None, bool]:
    """Returns the GEMM that `node` is or reshapes (or None), and whether all nodes from there on have one user."""
    alone = True
    while is_tensor(node) and node.target in RESHAPES:
        alone &= only_user(node) is not None
        node = node.args[0]
    if not is_tensor(node) or node.target not in _GEMMS or value(node).dtype not in FLOATS:
        return None, False
    return node, alone and only_user(node) is not None


def _reshaped(graph: Graph, before: Node, node: Node, shape: tuple[Size, ...]) -> Node:
    """Returns `node` if it has this shape, and otherwise a reshape of it, inserted before `before`."""
    if value(node).shape == shape:
        return node
    like = replace(value(node).resized(shape), memory=value(node).memory)
    return graph.add(before, aten.reshape.default, node, tuple(map(graph.size, shape)), like=like)


def _is_bias(gemm: Node, output: Node, term: Node) -> bool:
    """Returns whether `term`, added to `output`, has one value per convolution channel or per matmul column."""
    shape, own = value(output).shape, value(term).shape
    if gemm.target in FUSED:
        ones = (1,) * (len(shape) - 2)
        return shape == value(gemm).shape and own in ((shape[1], *ones), (1, shape[1], *ones))
    return own[-1:] == shape[-1:] == value(gemm).shape[-1:] and math.prod(own) == own[-1]


def _addend(graph: Graph, node: Node, gemm: Node, output: Node) -> dict[str, Any] | str:
    """Returns the `bias` or `residual` argument with which `gemm` can do the addition `node`, or why it cannot."""
    term: Any = node.args[1] if node.args[0] is output else node.args[0]
    given = arguments(gemm)
    if term is output or not is_tensor(term) or not value(term).on_device or node.kwargs.get("alpha", 1) != 1:
        return "it does not add one other tensor"
    if not value(term).dtype == value(output).dtype == value(node).dtype or value(node).shape != value(output).shape:
        return "it changes the dtype or the shape"
    if given.get("beta", 1) != 1:
        return "the matmul would scale the term by beta"
    if given["bias"] is None and _is_bias(gemm, output, term):
        return {"bias": _reshaped(graph, node, term, (math.prod(value(term).shape),))}
    if given["residual"] is not None or value(term).shape != value(output).shape:
        return "the GEMM already has a residual, or the term is broadcast"
    if given.get("groups", 1) > 1:
        return "grouped convolutions are faster without a residual"
    return {"residual": _reshaped(graph, node, term, value(gemm).shape)}


def _fuse_into_gemm(graph: Graph, node: Node, output: Node, mutated: set[object], activation: str | None) -> str:
    """Fuses `node`, an addition or `activation`, into the GEMM that computes `output`. Returns "" or why it cannot."""
    gemm, alone = _gemm_before(output)
    assert gemm
    if not alone:
        return "the GEMM's own result is needed too"
    if touches(mutated, gemm, output, *gemm.all_input_nodes):
        return "the GEMM's tensors are written to later"
    if arguments(gemm)["activation"] != "none":
        return "the GEMM already has an activation"
    change = {"activation": activation} if activation else _addend(graph, node, gemm, output)
    if isinstance(change, str):
        return change
    shape = value(gemm).shape
    new = graph.add(node, gemm.target, *(arguments(gemm) | change).values(), like=value(gemm).resized(shape))
    new.meta["title"] = f"{title(gemm)} + {title(node)}"
    graph.replace(node, _reshaped(graph, node, new, value(node).shape))
    while node is not gemm:  # erase the old nodes now, or the GEMM's inputs would seem to have two users
        graph.fx.erase_node(node)
        node, output = output, output.all_input_nodes[0]
    graph.fx.erase_node(gemm)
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
        # When two GEMMs are added, fuse into the one that ends the longer path, so the other can overlap that path.
        candidates: list[Any] = [operand for operand in operands if _gemm_before(operand)[0]]
        reason = ""
        for output in sorted(candidates, key=lambda output: -depth.get(output, len(depth))):
            if not (reason := _fuse_into_gemm(graph, node, output, mutated, activation)):
                break
        if reason:
            graph.note(node, reason)
