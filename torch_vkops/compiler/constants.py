"""Constant folding: computes the values in a graph that depend only on the weights."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import Graph
from torch_vkops.compiler.segment import evaluate
from torch_vkops.dispatch import library
from torch_vkops.torch_device import tensors

# Constants by a hash of how they are computed, so that the graphs for different input shapes share them.
Store = weakref.WeakValueDictionary[bytes, torch.Tensor]
Evaluate = Callable[[Node, dict[Node, Any]], Any]


def once_per_layout() -> Evaluate:
    """Returns an `evaluate` for placeholder tensors, on which equal layers give equal results and equal launches."""
    results: dict[str, Any] = {}

    def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_neg(), tensor.is_conj()

    def once(node: Node, values: dict[Node, Any]) -> Any:
        if not all(tensors.is_ours(values[source]) for source in node.all_input_nodes):
            return evaluate(node, values)
        key = repr((node.target, map_arg((node.args, node.kwargs), lambda source: layout(values[source]))))
        if key not in results:
            results[key] = evaluate(node, values)
        return results[key]

    return once


def compute(
    graph: Graph, weight: Callable[[int], torch.Tensor], store: Store, evaluate: Evaluate = evaluate
) -> dict[Node, Any]:
    """Returns the values of the constant nodes that the rest of the graph or an fp16 check uses.

    `weight(index)` returns the graph input with that index, on the device. Values found in `store` are reused, and new
    ones are added to it.
    """
    nodes = [node for node in graph.nodes if node in graph.constants]
    indices = {node: index for index, node in enumerate(graph.inputs)}
    keys: dict[Node, bytes] = {}
    for node in nodes:
        formula = (node.target, map_arg(node.args, keys.__getitem__), map_arg(node.kwargs, keys.__getitem__))
        keys[node] = hashlib.sha256(f"{formula} {node.meta.get('identity')} {library.redefinitions}".encode()).digest()
    wanted = {node for node in nodes if node in graph.fp16_checks or not graph.constants.issuperset(node.users)}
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

    # To keep peak memory low, each weight is uploaded just before its first use and released after its last.
    for node in missing:
        if node not in indices or node not in last_user:
            for source in (*node.all_input_nodes, node):
                if source not in values:
                    fetch(source)
            for source in node.all_input_nodes:
                if last_user[source] is node and source not in wanted:
                    del values[source]
    return {node: values[node] for node in wanted}
