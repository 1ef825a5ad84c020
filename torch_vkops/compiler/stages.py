"""Splits a graph into stages: segments that are replayed, and the nodes between them, which run eagerly."""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import (
    Graph,
    Untraced,
    changes_metadata,
    is_foreign,
    is_size,
    is_tensor,
    reads_raw_memory,
    value,
)
from torch_vkops.compiler.segment import evaluate
from torch_vkops.execution import capture
from torch_vkops.torch_device import placeholders
from torch_vkops.torch_device.placeholders import NeedsHost


class Stage(NamedTuple):
    """Consecutive nodes that are either replayed together or all run eagerly."""

    nodes: list[Node]
    inputs: list[Node]  # not including constants. Tensors come before sizes
    outputs: list[Node]
    replayed: bool


def _reason_to_run_eagerly(node: Node, values: dict[Node, Any], given: set[object]) -> str:
    """Returns why `node` cannot be replayed, or "" if it can, in which case its placeholder result is in `values`.

    `given` holds the memories that a segment would receive as inputs.
    """
    target = node.target
    if isinstance(target, Untraced):
        return target.reason
    if not all(source in values for source in node.all_input_nodes) or (is_tensor(node) and not value(node).on_device):
        return "it works on CPU tensors"
    if is_foreign(target):
        return "it is another library's operator"
    if changes_metadata(node) or (reads_raw_memory(node) and value(node.args[0]).memory in given):
        return "it changes a tensor's metadata, or depends on its storage"
    try:
        values[node] = result = evaluate(node, values)
    except NeedsHost as reason:
        return str(reason)
    if isinstance(result, torch.Tensor) and (result.is_conj() or result.is_neg()):
        return "its result is a lazy view"
    return ""


def _eager_nodes(graph: Graph, nodes: list[Node], constants: dict[Node, Any]) -> set[Node]:
    """Returns the nodes that must run eagerly, which it finds by trying each node on placeholder tensors."""
    values = {node: graph.example_of(node) for node in graph.inputs if is_tensor(node) and value(node).on_device}
    given = {value(node).memory for node in values}
    values |= {node: graph.example_of(node) for node in graph.sizes.values()}
    values |= {
        node: capture.placeholder_for(item) if is_tensor(node) and value(node).on_device else item
        for node, item in constants.items()
    }
    found: set[Node] = set()
    for node in nodes:
        unpacks = node.target is operator.getitem and node.args[0] in found
        reason = "" if unpacks else _reason_to_run_eagerly(node, values, given)
        if reason:
            graph.note(node, f"runs on its own and splits the graph: {reason}")
        if reason or unpacks:
            found.add(node)
            lazy = values.pop(node, None) is not None
            if is_tensor(node) and value(node).on_device and not lazy:
                values[node] = graph.example_of(node)
                given.add(value(node).memory)
    return found


def split(graph: Graph, constants: dict[Node, Any], dry_run: capture.Capture) -> list[Stage]:
    """Returns the graph's stages. `dry_run` collects the launches that the replayed stages are likely to make."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and node not in graph.constants]
    eagerly = placeholders.capturing(dry_run, _eager_nodes, graph, nodes, constants)
    stages = []
    for replayed, group in itertools.groupby(nodes, lambda node: node not in eagerly):
        members = dict.fromkeys(group)
        sources = dict.fromkeys(source for node in members for source in node.all_input_nodes)
        inputs = [source for source in sources if source not in members and source not in graph.constants]
        inputs.sort(key=is_size)
        outputs = [node for node in members if any(user not in members for user in node.users)]
        stages.append(Stage(list(members), inputs, outputs, replayed))
    return stages
