"""Folds constant scales and shifts of each channel into the convolution before them, as in a frozen batch norm."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import Graph, ancestors, is_tensor, only_user, value
from torch_vkops.compiler.passes import batch_norm
from torch_vkops.ops.conv import FUSED
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten
_SCALES, _SHIFTS = (aten.mul.Tensor, aten.div.Tensor), (aten.add.Tensor, aten.sub.Tensor)


def _filled(weight: torch.Tensor, number: float) -> torch.Tensor:
    return weight.new_full(weight.shape[:1], number, dtype=torch.float32)


def _stepped(vector: torch.Tensor, operator: Any, term: Any) -> torch.Tensor:
    return operator(vector, term.reshape(-1) if isinstance(term, torch.Tensor) else term)


def _as_variance(factors: torch.Tensor) -> torch.Tensor:
    return factors.square().reciprocal()


def _term(node: Node, image: Node, foldable: set[Node]) -> Any:
    """Returns the number or the constant for each channel that `node` applies to `image`, or None."""
    if node.target not in (*_SCALES, *_SHIFTS) or node.kwargs or value(node).dtype != value(image).dtype:
        return None
    commutes = node.target in (aten.mul.Tensor, aten.add.Tensor)
    term: Any = node.args[0] if commutes and node.args[1] is image else node.args[1]
    if isinstance(term, int | float):
        return term
    if not (is_tensor(term) and term in foldable and value(term).on_device):
        return None
    shape, own = value(image).shape, value(term).shape
    padded = (1,) * (len(shape) - len(own)) + own
    return term if len(own) <= len(shape) and math.prod(padded) == padded[1] in (1, shape[1]) else None


def _steps(conv: Node, foldable: set[Node]) -> Iterator[tuple[Node, Any]]:
    """Yields the run of scales and shifts that follows `conv`, each with its term."""
    image = conv
    while (node := only_user(image)) and (term := _term(node, image, foldable)) is not None:
        yield node, term
        image = node


def fold(graph: Graph) -> None:
    foldable, mutated = graph.foldable(), graph.mutated()
    for conv in graph.calls(*FUSED):
        steps = dict(_steps(conv, foldable))
        if not steps or value(conv).dtype not in FLOATS or conv in foldable:
            continue
        nodes, weights = list(steps), batch_norm.weights_of(conv)
        if reason := batch_norm.obstacle(graph, conv, nodes, foldable.issuperset(weights), mutated):
            graph.note(nodes[0], reason)
            continue
        for node in ancestors(list(filter(is_tensor, steps.values())), after=conv):
            conv.prepend(node)
        factors, zeros = (graph.add(conv, _filled, weights[0], number) for number in (1.0, 0.0))
        shift = zeros
        for node, term in steps.items():
            shift = graph.add(conv, _stepped, shift, node.target, term)
            if node.target in _SCALES:
                factors = graph.add(conv, _stepped, factors, node.target, term)
        batch_norm.fold_into(graph, conv, nodes, factors, zeros, shift, graph.add(conv, _as_variance, factors))
