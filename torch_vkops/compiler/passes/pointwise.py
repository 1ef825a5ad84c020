"""Fuses each chain of pointwise operators into one launch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import Graph, is_size, is_tensor, title, touches, value
from torch_vkops.execution import eager
from torch_vkops.ops.pointwise.expression import Expression, evaluate, fits
from torch_vkops.ops.pointwise.formulas import FORMULAS
from torch_vkops.plan.planner import NoShader


@dataclass(frozen=True)
class _StepInput:
    """An argument of a step. `index` counts the chain's inputs, and then the results of its steps."""

    index: int


@dataclass(frozen=True)
class _Chain:
    """Pointwise operators as plain data. Chains that do the same are equal, and so share eager mode's plans."""

    text: str  # unlike the steps, this tells 1 from 1.0
    steps: Sequence[tuple[Any, Any, Any]] = field(compare=False)  # each operator, with its args and kwargs

    def _run(self, function_of: Callable[[Any], Any], inputs: Sequence[Any]) -> Any:
        values = list(inputs)

        def fetch(item: Any) -> Any:
            return values[item.index] if isinstance(item, _StepInput) else item

        for target, args, kwargs in self.steps:
            values.append(function_of(target)(*map(fetch, args), **{name: fetch(kwargs[name]) for name in kwargs}))
        return values[-1]

    def express(self, *inputs: Any) -> Expression:
        """Returns the chain as one pointwise expression."""
        return self._run(FORMULAS.__getitem__, inputs)

    def compute(self, *inputs: Any) -> torch.Tensor:
        """Computes the chain in one launch or, if a dynamic scalar's value prevents that, in one for each step."""
        if all(isinstance(item, torch.Tensor) for item in inputs):
            return evaluate(self.express(*inputs))
        with contextlib.suppress(NoShader):
            if fits(expression := self.express(*inputs)):
                return evaluate(expression)
        return self._run(lambda target: target, inputs)


def _chain(members: list[Node]) -> tuple[_Chain, list[Node]]:
    """Returns the chain that computes `members`, and the nodes that are its inputs."""
    sources = (source for node in members for source in node.all_input_nodes)
    inputs = [source for source in dict.fromkeys(sources) if source not in members]
    slot: Any = {node: _StepInput(index) for index, node in enumerate((*inputs, *members))}.__getitem__
    steps = [(node.target, map_arg(node.args, slot), map_arg(node.kwargs, slot)) for node in members]
    return _Chain(repr(steps), steps), inputs


@functools.lru_cache(1024)
def _kernel(chain: _Chain) -> Callable[..., torch.Tensor]:
    """Returns the target of a fused node."""

    def pointwise(*inputs: Any) -> torch.Tensor:
        return chain.compute(*inputs)

    return eager.cached(pointwise)


def _obstacle(graph: Graph, members: list[Node]) -> str:
    """Returns the reason why `members` cannot be one launch, or "" if they can."""
    chain, inputs = _chain(members)
    try:
        expression = chain.express(*map(graph.example_of, inputs))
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
        and all(is_size(item) or (is_tensor(item) and value(item).on_device) for item in (node, *node.all_input_nodes))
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
            elif not (reason := _obstacle(graph, [source, *members])):
                members.insert(0, source)
            if reason:
                graph.note(source, f"not fused into {title(last)}: {reason}")
        unfused.difference_update(members)
        if len(members) > 1:
            chain, inputs = _chain(members)
            graph.replace(last, graph.add(last, _kernel(chain), *inputs), *members)
            for node in reversed(members):
                graph.fx.erase_node(node)
