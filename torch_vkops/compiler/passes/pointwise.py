"""Fuses each chain of pointwise operators into one launch."""

from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import Graph, is_tensor, title, touches, value
from torch_vkops.ops.pointwise.expression import Expression, evaluate, fits
from torch_vkops.ops.pointwise.formulas import FORMULAS
from torch_vkops.plan.planner import NoShader


class Chain:
    """The target of a fused node. It computes the `members` nodes in one launch, from the tensors of `inputs`."""

    __name__ = "pointwise"

    def __init__(self, members: list[Node]) -> None:
        sources = (source for node in members for source in node.all_input_nodes)
        self.inputs = [source for source in dict.fromkeys(sources) if source not in members]
        self._steps = [(node, node.target, node.args, node.kwargs) for node in members]

    def express(self, *tensors: torch.Tensor) -> Expression:
        """Returns the chain as one pointwise expression of `tensors`."""
        values: dict[Node, Any] = dict(zip(self.inputs, tensors, strict=True))
        for node, target, args, kwargs in self._steps:
            values[node] = FORMULAS[target](*map_arg(args, values.__getitem__), **map_arg(kwargs, values.__getitem__))
        return values[node]

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        return evaluate(self.express(*tensors))


def _obstacle(members: list[Node]) -> str:
    """Returns the reason why `members` cannot be one launch, or "" if they can."""
    chain = Chain(members)
    try:
        expression = chain.express(*(value(source).placeholder_tensor() for source in chain.inputs))
    except NoShader as reason:
        return str(reason)
    return "" if fits(expression) else "the chain is too long for one launch"


def fuse(graph: Graph) -> None:
    """Grows each chain backwards from its last operator, adding operators whose results only the chain uses."""
    mutated, foldable = graph.mutated(), graph.foldable()
    unfused = {
        node
        for node in graph.calls(*FORMULAS)
        if node not in foldable
        and all(is_tensor(item) and value(item).on_device for item in (node, *node.all_input_nodes))
    }
    for last in sorted(unfused, reverse=True):
        if last not in unfused:
            continue
        members, tried = [last], {last}
        while sources := {source for node in members for source in node.all_input_nodes if source in unfused} - tried:
            tried.add(source := max(sources))
            if not set(members).issuperset(source.users):
                reason = "its result is needed elsewhere too"
            elif touches(mutated, source, *source.all_input_nodes):
                reason = "its tensors are written to later"
            elif not (reason := _obstacle([source, *members])):
                members.insert(0, source)
            if reason:
                graph.note(source, f"not fused into {title(last)}: {reason}")
        unfused.difference_update(members)
        if len(members) > 1:
            chain = Chain(members)
            graph.replace(last, graph.add(last, chain, *chain.inputs), *members)
            for node in reversed(members):
                graph.fx.erase_node(node)
