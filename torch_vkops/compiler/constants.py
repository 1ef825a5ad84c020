"""Computes a graph's constants from the weights."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import Graph
from torch_vkops.compiler.segment import evaluate
from torch_vkops.dispatch import library

Store = weakref.WeakValueDictionary[bytes, torch.Tensor]  # lets the graphs for other input shapes share what is alike


def compute(graph: Graph, weight: Callable[[int], torch.Tensor], store: Store) -> dict[Node, Any]:
    """Those constants that the rest of the graph uses. `weight` gives the input with an index, on the device."""
    nodes = [node for node in graph.nodes if node in graph.constants]
    indices = {node: index for index, node in enumerate(graph.inputs)}
    keys: dict[Node, bytes] = {}
    for node in nodes:
        formula = (node.target, map_arg(node.args, keys.__getitem__), map_arg(node.kwargs, keys.__getitem__))
        keys[node] = hashlib.sha256(f"{formula} {node.meta.get('identity')} {library.redefinitions}".encode()).digest()
    wanted = {node for node in nodes if node in graph.evidence or not graph.constants.issuperset(node.users)}
    values: dict[Node, Any] = {}
    needed = set(wanted)
    for node in reversed(nodes):
        if node in needed:
            if (stored := store.get(keys[node])) is None:
                needed.update(node.all_input_nodes)
            else:
                values[node] = stored
    missing = [node for node in nodes if node in needed and node not in values]
    last_user = {source: node for node in missing for source in node.all_input_nodes}

    def fetch(node: Node) -> None:
        values[node] = weight(indices[node]) if node in indices else evaluate(node, values)
        if isinstance(values[node], torch.Tensor):
            store[keys[node]] = values[node]

    # A weight goes up only when it is needed, and goes again once it has been folded.
    for node in missing:
        if node not in indices or node not in last_user:
            for source in (*node.all_input_nodes, node):
                if source not in values:
                    fetch(source)
            for source in node.all_input_nodes:
                if last_user[source] is node and source not in wanted:
                    del values[source]
    return {node: values[node] for node in wanted}
