"""Passes a changing int to a graph as a tensor, if the graph only adds it to positions.

A decoder may count its tokens in a Python int, which then has a new value on each call. Left as a dynamic number, it
would keep every call from being recorded, although no shape depends on it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_vkops.execution.bound import selector
from torch_vkops.torch_device import internals, symbolic, tracing

Function = Callable[..., Sequence[Any]]


def _fake(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _adds_offset(node: Node) -> bool:
    """Returns whether `node` adds an int to int64 positions, for which a 0-dim tensor gives the same result."""
    result = _fake(node)
    is_sum = node.target in (operator.add, operator.sub) and isinstance(result, torch.Tensor)
    return is_sum and all(_fake(item).dtype == torch.int64 for item in node.args if torch.is_tensor(_fake(item)))


def _ints(source: GraphModule) -> list[Node]:
    """Returns the nodes of the graph's dynamic ints, or none unless all of them are only offsets and results."""
    ints = [node for node in source.graph.nodes if isinstance(_fake(node), symbolic.SYMBOLIC)]
    members = set(ints)
    for node in ints:
        is_arithmetic = node.op != "call_method" and members.issuperset(node.all_input_nodes)
        users = (user for user in node.users if user not in members and user.op != "output")
        if not (isinstance(_fake(node), torch.SymInt) and is_arithmetic and all(map(_adds_offset, users))):
            return []
    fakes = internals.leaves([_fake(node) for node in source.graph.nodes])
    tensors = (fake for fake in fakes if isinstance(fake, torch.Tensor) and fake.layout == torch.strided)
    return [] if any(symbolic.is_variable(size) for t in tensors for size in (*t.shape, *t.stride())) else ints


def _arithmetic(ints: Sequence[Node], wanted: Sequence[Node]) -> Function:
    """Returns a function from the ints that are inputs to the values of `wanted`."""
    graph = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for node in ints:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in wanted))
    return GraphModule({}, graph).forward


def compile_with_offsets(
    compile_graph: Callable[[GraphModule, Sequence[Any]], Function], original: GraphModule, examples: Sequence[Any]
) -> Function:
    """Compiles one of Dynamo's graphs with `compile_graph`: without its dynamic ints if it can, and otherwise as it is.

    The host then computes the ints, and fills a tensor with each offset.
    """
    if not _ints(original):
        return compile_graph(original, examples)
    source = tracing.copy_graph(original, examples)
    graph, ints = source.graph, _ints(source)
    inputs, output = list(graph.nodes)[: len(examples)], graph.output_node()
    results: Any = output.args[0]
    returned = {index: node for index, node in enumerate(results) if node in ints}
    output.args = (tuple(node for node in results if node not in ints),)
    offsets: dict[tuple[Node, torch.device], Node] = {}
    for node in ints:
        for user in [user for user in node.users if user not in ints]:
            if (key := (node, _fake(user).device)) not in offsets:
                with graph.inserting_after([*inputs, *offsets.values()][-1]):
                    offsets[key] = graph.placeholder(f"offset_{len(offsets)}")
                offsets[key].meta["example_value"] = _fake(user).new_empty(())
            user.replace_input_with(node, offsets[key])
    arithmetic, devices = (
        _arithmetic(ints, [*(node for node, _ in offsets), *returned.values()]),
        [d for _, d in offsets],
    )
    numbers, others = (selector([i for i, n in enumerate(inputs) if (n in ints) == is_int]) for is_int in (True, False))
    for node in reversed(ints):
        graph.erase_node(node)
    source.recompile()
    compiled, places = compile_graph(source, [*others(examples), *map(_fake, offsets.values())]), list(returned)

    @internals.untraced
    def run(*args: Any) -> Sequence[Any]:
        values = iter(arithmetic(*numbers(args)))
        filled = [torch.full((), next(values), dtype=torch.int64, device=device) for device in devices]
        found = list(compiled(*others(args), *filled))
        for place, number in zip(places, values, strict=True):
            found.insert(place, number)
        return found

    return run
