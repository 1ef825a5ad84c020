"""Makes a constant of a tensor that a model builds by writing constants into its parts, such as a window mask.

Memory that is written is never folded. So the writes move into one node, which does them to a copy and returns that.
"""

from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import Graph, changes_metadata, has_effects, is_tensor, memories_of, value, written
from torch_vkops.compiler.segment import evaluate
from torch_vkops.torch_device.registration import DEVICE
from torch_vkops.torch_device.tracing import OpOverload

aten = torch.ops.aten
# These take only a dtype and a device from their first argument, which therefore need not be a constant.
_FILLS = {aten.new_zeros.default: 0, aten.new_ones.default: 1, aten.zeros_like.default: 0, aten.ones_like.default: 1}


class _Writes:
    """The target of the new node. Its text tells what it computes, as the keys of folded constants require."""

    __name__ = "writes"

    def __init__(self, steps: list[Node], inputs: list[Node]) -> None:
        self._fx = torch.fx.Graph()
        copies = {node: self._fx.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
        for node in steps:
            args: Any = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = self._fx.create_node("call_function", node.target, args[0], args[1], name="step")

    def __repr__(self) -> str:
        return repr([(node.target, node.args, node.kwargs) for node in self._fx.nodes])

    def __call__(self, strides: tuple[int, ...], first: torch.Tensor, *others: Any) -> torch.Tensor:
        result = first.new_empty_strided(first.shape, strides).copy_(first)
        nodes = list(self._fx.nodes)
        values = dict(zip(nodes, (result, *others), strict=False))
        for node in nodes[len(values) :]:
            values[node] = evaluate(node, values)
        return result


def _is_plain(node: Node) -> bool:
    """Returns whether `node` is one of PyTorch's views or in-place operators, and does the same on every call."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten" or changes_metadata(node):
        return False
    return torch.Tag.nondeterministic_seeded not in node.target.tags and written(node) in ([], [node.args[0]])


def fold(graph: Graph) -> None:
    candidates = graph.mutated() - graph.exposed() - memories_of(graph.inputs)
    sharing: dict[object, list[Node]] = {}
    for node in filter(is_tensor, graph.nodes):
        if value(node).memory in candidates:
            sharing.setdefault(value(node).memory, []).append(node)
    foldable = graph.foldable() if sharing else set()
    for first, *later in sharing.values():
        own = value(first)
        last = max((user for node in (first, *later) for user in node.users if node in written(user)), default=first)
        steps = [node for node in later if node <= last]
        inside = {first, *steps}
        inputs = list(dict.fromkeys(s for node in steps for s in node.all_input_nodes if s not in inside))
        static = own.on_device and all(isinstance(size, int) for size in (*own.shape, *own.strides))
        fixed = first.target in _FILLS or (not has_effects(first) and foldable.issuperset(first.all_input_nodes))
        if not (static and fixed and last in steps and foldable.issuperset(inputs) and all(map(_is_plain, steps))):
            continue
        readers = [user for user in first.users if user not in inside]
        if any(user < last for user in readers) or any(user not in inside for node in steps for user in node.users):
            continue
        if first.target in _FILLS:
            first.target, first.args = aten.full.default, (own.shape, _FILLS[first.target])
            first.kwargs = {"dtype": own.dtype, "device": DEVICE}
        result = graph.add(last.next, _Writes(steps, [first, *inputs]), own.strides, first, *inputs, like=own)
        first.meta["value"] = own.resized(own.shape)
        for user in readers:
            user.replace_input_with(first, result)
        for node in reversed(steps):
            graph.fx.erase_node(node)
