"""Joins the linear layers that read the same single row in one launch, which reads each one's weights where they are.

Two of which one gates the other become their product. Others lie side by side, and each reader takes its slice. The
pass runs after `epilogues`, and so finds a gate as an epilogue that ends by multiplying by the other layer.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import (
    Graph,
    ancestors,
    arguments,
    before_reshapes,
    is_disturbed,
    only_user,
    title,
    touches,
    value,
)
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.gemm.projections import MOST_DEPTH, MOST_LAYERS, MOST_SCALARS, projections
from torch_vkops.ops.gemm.quantized_linear import quantized_linear
from torch_vkops.ops.pointwise import bytecode
from torch_vkops.plan.operand import FLOATS, VECTOR_BYTES

aten = torch.ops.aten
_Epilogue = tuple[list[int], list[Any]]  # bytecode that has no operands, and its scalars


class _RowLayer(NamedTuple):
    """A linear layer's node, and its arguments. `weight` has a row for each result."""

    node: Node
    input: Node
    weight: Node
    scales: Node | None
    bias: Node | None
    group_size: int | None
    operands: list[Node]
    code: list[int]
    scalars: list[Any]

    @property
    def width(self) -> int:
        return value(self.node).shape[-1]

    @property
    def kind(self) -> tuple[Any, ...]:
        """What the layers of one launch have in common."""
        dtypes = (item and value(item).dtype for item in (self.weight, self.scales, self.bias))
        return before_reshapes(self.input), self.group_size, *dtypes


def _layer(node: Node) -> _RowLayer:
    *given, operands, code, scalars = arguments(node).values()
    if node.target is matmul.overload:
        input, transposed, bias = given
        given = [input, transposed.args[0], None, bias, None]
    return _RowLayer._make((node, *given, operands or [], code, scalars or []))


def _suits(node: Node, foldable: set[Node]) -> bool:
    """Returns whether `node` multiplies a single row by contiguous constant weights."""
    if node in foldable or (node.target is matmul.overload and arguments(node)["b"].target is not aten.t.default):
        return False
    layer = _layer(node)
    own, weight, (*rows, k) = value(node), value(layer.weight), value(layer.input).shape
    if not foldable.issuperset(filter(None, (layer.weight, layer.scales, layer.bias))) or math.prod(rows) != 1:
        return False
    sized = isinstance(k, int) and isinstance(layer.width, int) and layer.width > 0 and 0 < k <= MOST_DEPTH
    usual = own.on_device and own.dtype in FLOATS and own.dtype == value(layer.input).dtype
    return sized and usual and weight.strides == (weight.shape[1], 1)


def _before_product(layer: _RowLayer) -> _Epilogue | None:
    """Returns the rest of an epilogue whose last step alone reads its one operand, and multiplies by it."""
    *steps, last = bytecode.decode(layer.code, 2 + len(layer.scalars))
    previous = 1 + len(layer.scalars) + len(steps) if steps else 0
    if last.operation != "mul" or sorted(last.operands) != sorted((1, previous)) or any(1 in s.operands for s in steps):
        return None
    renumbered = [step._replace(operands=tuple(r - (r > 1) for r in step.operands)) for step in steps]
    return bytecode.encode(renumbered), layer.scalars


def _gate(layer: _RowLayer, layers: set[Node]) -> tuple[list[_RowLayer], _Epilogue] | None:
    """If `layer` ends by multiplying by another, returns both, with the activated one first, and its activation."""
    if len(layer.operands) != 1 or (source := before_reshapes(layer.operands[0], alone=True)) not in layers:
        return None
    other = _layer(source)
    if not only_user(other.node) or other.operands or other.width != layer.width or other.kind != layer.kind:
        return None
    if value(layer.operands[0]).shape[-1:] != (layer.width,) or not (own := _before_product(layer)):
        return None
    if own[0] and other.code:
        return None
    pair, activation = ([layer, other], own) if own[0] else ([other, layer], (other.code, other.scalars))
    steps = bytecode.decode(activation[0], 1 + len(activation[1])) if activation[0] else []
    keeps_dtype = not steps or steps[-1].dtype == value(layer.node).dtype
    return (pair, activation) if keeps_dtype and len(activation[1]) <= MOST_SCALARS else None


def _joined(graph: Graph, before: Node, layers: list[_RowLayer], gated: bool, epilogue: _Epilogue) -> Node:
    """Inserts the node that computes `layers` before the node `before`."""
    first = layers[0]
    weights, scales, biases = (list(filter(None, column)) for column in zip(*(x[2:5] for x in layers), strict=True))
    for constant in ancestors([*weights, *scales, *biases], after=before):
        before.prepend(constant)
    input = min(layer.input for layer in layers)
    row = graph.reshaped(before, input, (1, value(input).shape[-1]))
    like = value(first.node).resized((1, first.width if gated else sum(layer.width for layer in layers)))
    options: Any = first.group_size, gated, None, 0.0, [], *epilogue
    node = graph.add(before, projections.overload, row, weights, scales, biases, *options, like=like)
    node.meta["title"] = " + ".join(title(layer.node) for layer in layers)
    return node


def _join_side_by_side(graph: Graph, layers: list[_RowLayer]) -> None:
    joined, start = _joined(graph, layers[0].node, layers, False, (layers[0].code, layers[0].scalars)), 0
    for layer in layers:
        like = value(joined).resized((1, layer.width))
        part = graph.add(layer.node, aten.slice.Tensor, joined, 1, start, start := start + layer.width, like=like)
        graph.replace(layer.node, graph.reshaped(layer.node, part, value(layer.node).shape))


def _join_gates(graph: Graph, layers: set[Node], mutated: set[object]) -> None:
    """Replaces each two layers of which one gates the other, and takes them out of `layers`."""
    for node in sorted(layers):
        if (gate := _gate(_layer(node), layers)) and not is_disturbed([x.node for x in gate[0]], node, mutated):
            product = _joined(graph, node, gate[0], True, gate[1])
            graph.replace(node, graph.reshaped(node, product, value(node).shape))
            layers -= {layer.node for layer in gate[0]}


def join(graph: Graph) -> None:
    foldable, mutated = graph.foldable(), graph.mutated()
    observed = graph.with_bases(mutated | graph.exposed())
    layers = {node for node in graph.calls(matmul.overload, quantized_linear.overload) if _suits(node, foldable)}
    _join_gates(graph, layers, mutated)
    groups: dict[tuple[Any, ...], list[Node]] = {}
    for layer in map(_layer, sorted(layers)):
        if not layer.operands and len(layer.scalars) <= MOST_SCALARS:
            groups.setdefault((layer.kind, repr((layer.code, layer.scalars))), []).append(layer.node)
    for group in groups.values():
        for start in range(0, len(group) - 1, MOST_LAYERS):
            nodes = group[start : start + MOST_LAYERS]
            if touches(observed, *nodes) or is_disturbed(nodes, nodes[-1], mutated):
                graph.note(nodes[0], "not joined with the other layers of its row: a result is returned or written to")
            elif any(value(node).shape[-1] * value(node).dtype.itemsize % VECTOR_BYTES for node in nodes[:-1]):
                graph.note(nodes[0], "not joined with the other layers of its row: their slices would not be aligned")
            else:
                _join_side_by_side(graph, list(map(_layer, nodes)))
