"""Gives a graph the inner tensors of each wrapper subclass among its inputs, such as torchao's quantized weights.

A wrapper has no memory of its own, so the rest of the compiler sees only the plain tensors inside it. The graph builds
the wrapper again from those, and tracing then follows the subclass's own operators.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_vkops.torch_device import symbolic, tracing


def inner_tensors(item: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each plain tensor in a wrapper with its path, such as ".qdata". Any other item yields itself."""
    if not tracing.is_wrapper(item):
        yield path, item
        return
    for name in item.__tensor_flatten__()[0]:
        yield from inner_tensors(getattr(item, name), f"{path}.{name}")


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return torch.Size(map(symbolic.example, tensor.shape)), tuple(map(symbolic.example, tensor.stride()))


class Rebuild(torch.nn.Module):
    """Builds a wrapper like `example` from its `inner_tensors`. It keeps none of the example's tensors alive.

    Its sizes and strides follow an inner tensor that has the example's, if there is one, since they may be dynamic.
    """

    def __init__(self, example: Any) -> None:
        super().__init__()
        names, self._context = example.__tensor_flatten__()
        self._kind, self._layout = type(example), _layout(example)
        parts = {name: getattr(example, name) for name in names}
        self._parts = {name: Rebuild(part) if tracing.is_wrapper(part) else None for name, part in parts.items()}
        self._like = next((name for name, part in parts.items() if _layout(part) == self._layout), None)

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._take(iter(tensors))

    def _take(self, tensors: Iterator[torch.Tensor]) -> torch.Tensor:
        parts = {name: part._take(tensors) if part else next(tensors) for name, part in self._parts.items()}
        layout = (parts[self._like].shape, parts[self._like].stride()) if self._like else self._layout
        return self._kind.__tensor_unflatten__(parts, self._context, *layout)


def _replace_accesses(node: Node, inner: dict[str, Node], path: str = "") -> None:
    """Replaces the nodes with which an exported graph reads the inner tensors of `node`."""
    for user in list(node.users):
        if str(user.target) == tracing.READ_INNER_TENSOR:
            if (own := f"{path}.{user.args[1]}") in inner:
                user.replace_all_uses_with(inner[own])
            _replace_accesses(user, inner, own)
            if not user.users:
                node.graph.erase_node(user)


def with_inner_inputs(original: GraphModule, examples: Sequence[Any], fake_key: str) -> GraphModule:
    """Returns a copy of a graph that takes the inner tensors of each wrapper in `examples`, its first inputs.

    `fake_key` is where a node's metadata has its fake value.
    """
    source = tracing.copy_graph(original, examples)
    graph = source.graph
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node, example in zip(list(graph.nodes), examples, strict=False):
        if tracing.is_wrapper(example):
            inner = {}
            for path, fake in inner_tensors(node.meta[fake_key]):
                with graph.inserting_before(node):
                    inner[path] = graph.placeholder(node.name + path.replace(".", "_"))
                inner[path].meta = node.meta | {fake_key: fake}
            _replace_accesses(node, inner)
            if node.users:
                source.add_module(name := f"rebuild_{node.name}", Rebuild(example))
                with graph.inserting_before(body):
                    node.replace_all_uses_with(graph.call_module(name, tuple(inner.values())))
            graph.erase_node(node)
    source.recompile()
    return source


def unwrapper(examples: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns a function from arguments like `examples` to those that the graph of `with_inner_inputs` takes."""
    reads = (f"args[{index}]{path}" for index, item in enumerate(examples) for path, _ in inner_tensors(item))
    return eval(f"lambda args: [{', '.join(reads)}]")  # every call runs it, and a loop takes several times as long
