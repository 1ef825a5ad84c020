"""Keeps the compiler from folding weights into a much larger constant, such as int8 weights into floats."""

import math
from collections.abc import Collection

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import Graph, is_tensor, value

# The most that a constant may outgrow the weights that it comes from, and the bytes below which any growth is allowed.
# A model holds one-byte weights to save memory, so for those the bounds are tighter.
_PLAIN, _QUANTIZED = (4.0, 4 << 20), (1.5, 4 << 10)


def _nbytes(graph: Graph, node: Node) -> int:
    return math.prod(map(graph.example, value(node).shape)) * value(node).dtype.itemsize


def _outgrows(graph: Graph, node: Node, weights: Collection[Node]) -> bool:
    """Returns whether `node` is much larger than the `weights` that it is computed from."""
    dtypes = {value(weight).dtype for weight in weights} - {torch.bool}
    growth, least = _QUANTIZED if any(dtype.itemsize == 1 for dtype in dtypes) else _PLAIN
    nbytes = _nbytes(graph, node)
    return bool(weights) and nbytes >= least and nbytes > growth * sum(_nbytes(graph, weight) for weight in weights)


def keep_unfolded(graph: Graph) -> None:
    """Has each call compute the large values that would be stored. A large step towards a small one still folds."""
    foldable = graph.foldable()
    weights: dict[Node, set[Node]] = {}
    owners: dict[object, Node] = {}  # the node that allocates each memory
    for node in graph.nodes:
        if node in foldable:
            own = {node} if is_tensor(node) and (node in graph.weights or node in graph.constants) else set()
            weights[node] = own.union(*(weights[source] for source in node.all_input_nodes))
            if is_tensor(node):
                owners.setdefault(value(node).memory, node)
    for node in reversed(weights):
        if is_tensor(node) and not foldable.issuperset(node.users):
            owner = owners[value(node).memory]
            if _outgrows(graph, owner, weights[owner]):
                foldable.discard(node)
                graph.unfolded.add(value(node).memory)
                if node is owner:
                    graph.note(node, "it is computed on each call, since it is much larger than its weights")
        elif not foldable.issuperset(node.users):
            foldable.discard(node)  # it has several results, and one of them is not folded
