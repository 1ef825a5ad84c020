"""Fuses each chain of pointwise operators into one launch."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler import factors
from torch_vkops.compiler.graph import Graph, is_size, is_tensor, only_user, title, touches, value
from torch_vkops.execution import eager
from torch_vkops.ops.pointwise.expression import Expression, evaluate, evaluate_all
from torch_vkops.ops.pointwise.formulas import FORMULAS
from torch_vkops.plan.planner import NoShader

LONGEST = 64  # operators in a chain. It bounds the time that a driver takes to compile one
_MOST_RESULTS = 4
_USE_DIMENSIONS = torch.ops.aten.batch_norm.default, torch.ops.aten.glu.default  # so they cannot move before a view


@dataclass(frozen=True)
class _StepInput:
    """An argument of a step. `index` counts the chain's inputs, and then the results of its steps."""

    index: int


@dataclass(frozen=True)
class _Chain:
    """Pointwise operators as plain data. Chains that do the same are equal, and so share eager mode's plans."""

    text: str  # unlike the steps, this tells 1 from 1.0
    steps: Sequence[tuple[Any, Any, Any]] = field(compare=False)  # each operator, with its args and kwargs
    results: tuple[int, ...]  # numbered like a `_StepInput`

    def _run(self, function_of: Callable[[Any], Any], inputs: Sequence[Any]) -> list[Any]:
        values = list(inputs)

        def fetch(item: Any) -> Any:
            return values[item.index] if isinstance(item, _StepInput) else item

        for target, args, kwargs in self.steps:
            values.append(function_of(target)(*map(fetch, args), **{name: fetch(kwargs[name]) for name in kwargs}))
        return [values[index] for index in self.results]

    def express(self, *inputs: Any) -> list[Expression]:
        """Returns each result as a pointwise expression."""
        return self._run(FORMULAS.__getitem__, inputs)

    def compute(self, *inputs: Any) -> Any:
        """Computes the chain in one launch or, if a dynamic scalar's value prevents that, in one for each step."""
        with contextlib.suppress(NoShader):
            expressions = self.express(*inputs)
            return evaluate_all(expressions) if expressions[1:] else evaluate(expressions[0])
        results = self._run(lambda target: target, inputs)
        return tuple(results) if results[1:] else results[0]


def _chain(members: list[Node], results: list[Node]) -> tuple[_Chain, list[Node]]:
    """Returns the chain that computes `members`, and the nodes that are its inputs."""
    sources = (source for node in members for source in node.all_input_nodes)
    inputs = [source for source in dict.fromkeys(sources) if source not in members]
    slot: Any = {node: _StepInput(index) for index, node in enumerate((*inputs, *members))}.__getitem__
    steps = [(node.target, map_arg(node.args, slot), map_arg(node.kwargs, slot)) for node in members]
    return _Chain(repr(steps), steps, tuple(slot(node).index for node in results)), inputs


@functools.lru_cache(1024)
def _kernel(chain: _Chain) -> Callable[..., Any]:
    """Returns the target of a fused node."""

    def pointwise(*inputs: Any) -> Any:
        return chain.compute(*inputs)

    return eager.cached(pointwise)


def _obstacle(graph: Graph, node: Node) -> str:
    """Returns the reason why the formula of `node` has no shader, or "" if it has one."""
    chain, inputs = _chain([node], [node])
    try:
        chain.express(*map(graph.example_of, inputs))
    except NoShader as reason:
        return str(reason)
    return ""


def is_pointwise(node: Node) -> bool:
    """Returns whether `node` has a formula, and works on the device alone."""
    items = (node, *node.all_input_nodes)
    return node.target in FORMULAS and all(is_size(i) or (is_tensor(i) and value(i).on_device) for i in items)


def _can_also_return(source: Node, members: list[Node]) -> bool:
    """Returns whether a chain can store `source` too: it has the chain's shape, and nothing else needs it sooner."""
    last = members[-1]
    return value(source).shape == value(last).shape and all(user in members or user > last for user in source.users)


def _replace(graph: Graph, members: list[Node], results: list[Node]) -> None:
    """Replaces `members` with one node."""
    chain, inputs = _chain(members, results)
    last = members[-1]
    fused = graph.add(last, _kernel(chain), *inputs)
    fused.meta["title"] = " + ".join(map(title, members))
    for index, node in enumerate(results):
        graph.replace(node, graph.add(last, operator.getitem, fused, index) if results[1:] else fused, *members)
    for node in reversed(members):
        graph.fx.erase_node(node)


def _sink_views(graph: Graph, first: Node, mutated: set[object]) -> Node | None:
    """Moves the reshapes and permutes between `first` and the next pointwise operator to after that operator.

    Returns the operator's new node, or None if there is none that can move.
    """
    own, views = value(first), [first]
    view = factors.original(own.shape)
    while (node := only_user(views[-1])) and is_tensor(node) and (later := factors.through(node, view)) is not None:
        views.append(node)
        view = later
    if (
        not (views[1:] and node and is_pointwise(node))
        or node.target in _USE_DIMENSIONS
        or "memory_format" in node.kwargs
    ):
        return None
    others = [item for item in node.all_input_nodes if item is not views[-1] and is_tensor(item) and value(item).shape]
    splits = sum(map(len, view)) > sum(size != 1 for size in own.shape)  # an operand could then not be broadcast
    if value(node).shape != value(views[-1]).shape or not own.shape or not view or (others and splits):
        return None
    joins = any(is_pointwise(item) and value(item).shape == value(node).shape for item in others)  # another chain
    if joins or touches(mutated, first, *node.all_input_nodes):
        return None
    moved = {item: factors.taken_back(graph, node, item, view, len(own.shape)) for item in others} | {views[-1]: first}
    args, kwargs = map_arg((node.args, node.kwargs), lambda item: moved.get(item, item))
    like = replace(own, dtype=value(node).dtype, memory=object())
    new = graph.add(node, node.target, *args, like=like)
    new.kwargs, new.meta["title"] = kwargs, title(node)
    graph.replace(node, factors.repeated(graph, node, new, views[1:]))
    for old in (node, *reversed(views[1:])):
        graph.fx.erase_node(old)
    return new


def fuse(graph: Graph) -> None:
    """Grows each chain backwards from its last operator. A value that is also needed elsewhere is another result."""
    mutated, foldable = graph.mutated(), graph.foldable()
    for node in graph.calls(*FORMULAS):
        first = node if node not in foldable and is_pointwise(node) and 0 not in value(node).shape else None
        while first:
            first = _sink_views(graph, first, mutated)
    foldable = graph.foldable()
    unfused = {node for node in graph.calls(*FORMULAS) if node not in foldable and is_pointwise(node)}
    obstacle = functools.cache(functools.partial(_obstacle, graph))
    for last in sorted(unfused, reverse=True):
        if last not in unfused:
            continue
        members, results, tried = [last], [last], {last}
        while sources := {source for node in members for source in node.all_input_nodes if source in unfused} - tried:
            tried.add(source := max(sources))
            shared = not set(members).issuperset(source.users)
            if shared and not (len(results) < _MOST_RESULTS and _can_also_return(source, members)):
                reason = "its result is needed elsewhere too"
            elif touches(mutated, source, *source.all_input_nodes):
                reason = "its tensors are written to later"
            elif len(members) == LONGEST:
                reason = "the chain is too long for one launch"
            elif not (reason := obstacle(last) or obstacle(source)):
                members.insert(0, source)
                results[:0] = [source] * shared
            if reason:
                graph.note(source, f"not fused into {title(last)}: {reason}")
        unfused.difference_update(members)
        if len(members) > 1:
            _replace(graph, members, results)
