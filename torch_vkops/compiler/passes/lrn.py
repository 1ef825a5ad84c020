"""Replaces the operators that `F.local_response_norm` decomposes into, as in a CPU model, with our single one."""

from typing import Any, cast

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import Graph, ancestors, arguments, before_reshapes, is_tensor, touches, value
from torch_vkops.ops.norm.local_response_norm import local_response_norm
from torch_vkops.ops.spatial.pool import avg_pool2d
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten


def _with_number(node: Any, target: Any) -> tuple[Any, Any]:
    """Returns the arguments of `node` if it is `target(tensor, number)`, and otherwise (None, None)."""
    if is_tensor(node) and node.target is target and not node.kwargs and isinstance(node.args[-1], int | float):
        return node.args[0], node.args[1]
    return None, None


def _window(mean: Node, x: Node) -> int | None:
    """Returns the window size if `mean` averages the squares of `x` over neighbouring channels, and otherwise None."""
    pool, shape = before_reshapes(mean), value(x).shape
    if value(mean).shape != shape or pool.target not in (avg_pool2d.overload, aten.avg_pool3d.default):
        return None
    given = arguments(pool)
    padded, (size, *others) = pool.all_input_nodes[0], given["kernel_size"]
    plain = set(others) == set(given["stride"]) == {1} and not any(given["padding"]) and not given["divisor_override"]
    if not plain or not isinstance(size, int) or padded.target is not aten.constant_pad_nd.default:
        return None
    squares, pads, fill = arguments(padded).values()
    wanted = [0, 0] * len(others) + [size // 2, (size - 1) // 2]
    if fill != 0 or list(pads) != wanted or value(squares).shape[: -len(others)] != (shape[0], 1, shape[1]):
        return None
    squares = before_reshapes(squares)
    squared = (squares.target, squares.args) in ((aten.mul.Tensor, (x, x)), (aten.pow.Tensor_Scalar, (x, 2)))
    return size if squared else None


def recognise(graph: Graph) -> None:
    """Replaces each `x / (mean_of_squares * alpha + k) ** beta` with a call to `local_response_norm`."""
    mutated = graph.mutated()
    for node in graph.calls(aten.div.Tensor):
        x, divisor = cast(tuple[Node, Node], node.args)
        base, beta = _with_number(divisor, aten.pow.Tensor_Scalar)
        scaled, k = _with_number(base, aten.add.Tensor)
        mean, alpha = _with_number(scaled, aten.mul.Tensor)
        if mean is None or not is_tensor(x) or len(value(x).shape) < 3 or value(x).dtype not in FLOATS:
            continue
        size = _window(mean, x)
        if size and value(x).on_device and not touches(mutated, x, *ancestors([divisor], after=x)):
            settings = size, float(alpha), float(beta), float(k)
            graph.replace(node, graph.add(node, local_response_norm.overload, x, *settings))
