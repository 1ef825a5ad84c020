"""Splits a matmul whose two halves gate each other, as in GEGLU, into a matmul for each half.

`epilogues` then fuses the gate into them, so that one half is never stored and no pointwise launch is left.
"""

import operator
from dataclasses import replace

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import Graph, arguments, before_reshapes, only_user, title, touches, value
from torch_vkops.compiler.passes.pointwise import is_pointwise
from torch_vkops.ops.gemm.matmul import matmul

aten = torch.ops.aten
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default
_LEAST_BYTES = 16 << 20  # of the result. With less, each half would leave much of the device idle


def _pointwise_after(node: Node) -> list[Node]:
    """Returns the run of pointwise operators after `node`, each of which is the only user of the one before."""
    found = []
    while (user := only_user(node)) and is_pointwise(user):
        found.append(node := user)
    return found


def _gemm_before(split: Node) -> Node | None:
    """Returns the plain matmul whose columns `split` divides, if nothing else needs its result."""
    whole = split.all_input_nodes[0]
    node, shape = before_reshapes(whole, alone=True), value(whole).shape
    if node.target is not matmul.overload or not only_user(node) or arguments(node)["code"]:
        return None
    return node if arguments(split)["dim"] in (-1, len(shape) - 1) and shape[-1] == value(node).shape[-1] else None


def _columns(graph: Graph, before: Node, node: Node, start: int, count: int) -> Node:
    like = replace(value(node), shape=(*value(node).shape[:-1], count))
    return graph.add(before, aten.slice.Tensor, node, -1, start, start + count, like=like)


def split(graph: Graph) -> None:
    mutated = graph.mutated()
    for node in graph.calls(*_SPLITS):
        halves = sorted(
            (user for user in node.users if user.target is operator.getitem), key=lambda half: half.args[1:]
        )
        gemm, counts = _gemm_before(node), [value(half).shape[-1] for half in halves]
        if not gemm or len(halves) != 2 or sum(counts) != value(gemm).shape[-1]:
            continue
        if set(_pointwise_after(halves[0])).isdisjoint(_pointwise_after(halves[1])):
            continue
        if touches(mutated, gemm, *gemm.all_input_nodes) or not all(isinstance(count, int) for count in counts):
            graph.note(gemm, "not split for its gate: its tensors are written to later, or its width is dynamic")
        elif graph.example_of(gemm).numel() * value(gemm).dtype.itemsize < _LEAST_BYTES:
            graph.note(gemm, "not split for its gate: each half would be too small to fill the device")
        else:
            a, b, bias, *_ = arguments(gemm).values()
            for half, start, count in zip(halves, (0, counts[0]), counts, strict=True):
                columns = (whole and _columns(graph, half, whole, start, count) for whole in (b, bias))
                like = value(gemm).resized((*value(gemm).shape[:-1], count))
                part = graph.add(half, matmul.overload, a, *columns, like=like)
                part.meta["title"] = f"{title(gemm)}[{half.args[1]}]"
                half.replace_all_uses_with(graph.reshaped(half, part, value(half).shape))
