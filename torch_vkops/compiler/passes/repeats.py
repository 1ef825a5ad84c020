"""Computes a value once if the graph computes it several times (common subexpression elimination)."""

import operator
from typing import Any

from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import Graph, has_effects, is_tensor, touches, value
from torch_vkops.ops.pointwise.formulas import FORMULAS


def _is_free(node: Node) -> bool:
    """Returns whether `node` needs no launch: it is a view, or a pointwise operator that will fuse into its reader."""
    if any(is_tensor(source) and value(source).memory is value(node).memory for source in node.all_input_nodes):
        return True
    return node.target in FORMULAS and len(node.users) == 1 and all(user.target in FORMULAS for user in node.users)


def merge(graph: Graph) -> None:
    """Finds the nodes that are equal, and replaces those that would cost a launch by the first of them."""
    mutated, raw = graph.mutated(), graph.viewed_raw()
    observed = graph.with_bases(mutated | graph.exposed())
    first: dict[tuple[Any, str], Node] = {}
    equal: dict[Node, Node] = {}  # the first node with the same value
    computed: dict[Node, Node] = {}  # for such a first node, the first with its value that is stored
    for node in graph.nodes:
        equal[node] = node
        results = [node, *(user for user in node.users if user.target is operator.getitem)]
        if has_effects(node) or touches(mutated | raw, *results, *node.all_input_nodes):
            continue
        # The text tells 1 from 1.0, and no two nodes have the same name.
        key = node.target, repr(map_arg((node.args, node.kwargs), equal.__getitem__))
        equal[node] = first.setdefault(key, node)
        if is_tensor(node) and not touches(observed, node) and not _is_free(node):
            kept = computed.setdefault(equal[node], node)
            if kept is not node:
                node.replace_all_uses_with(kept)
