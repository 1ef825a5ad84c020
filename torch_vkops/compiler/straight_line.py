"""Turns a sequence of nodes into a Python function, which calls their operators with no interpreter in between."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node


def straight_line(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], constants: dict[Node, Any]
) -> Callable[..., list[Any]]:
    """Returns a function from the values of `inputs` to those of `outputs`. It frees each value after its last use."""
    names = {node: f"v{index}" for index, node in enumerate((*inputs, *nodes))}
    namespace: dict[str, Any] = {}

    def text(item: Any) -> str:
        if isinstance(item, Node) and item in names:
            return names[item]
        if isinstance(item, list | tuple):
            parts = "".join(f"{text(part)}, " for part in item)
            return f"[{parts}]" if isinstance(item, list) else f"({parts})"
        namespace[name := f"g{len(namespace)}"] = constants[item] if isinstance(item, Node) else item
        return name

    last_user = {source: node for node in nodes for source in node.all_input_nodes if source not in outputs}
    lines = [f"def function({', '.join(map(text, inputs))}):"]
    for node in nodes:
        arguments = [*map(text, node.args), *(f"**{{{name!r}: {text(item)}}}" for name, item in node.kwargs.items())]
        lines.append(f"{names[node]} = {text(node.target)}({', '.join(arguments)})")
        lines += [
            f"del {names[each]}" for each in node.all_input_nodes if each in names and last_user.get(each) is node
        ]
    exec("\n    ".join([*lines, f"return {text(list(outputs))}"]), namespace)
    return namespace.pop("function")  # so that no reference cycle keeps the constants alive
