"""Follows a tensor's elements through reshapes and permutes, so that an operand can be taken back through them.

A view of the original is described by splitting each of its dimensions into *factors* of the original's dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import RESHAPES, Graph, Size, permutation, value

aten = torch.ops.aten


class Part(NamedTuple):
    """A factor of one of the original's dimensions."""

    place: tuple[int, ...]  # that dimension, then 0 or 1 for each split. Places sort in the original's order
    size: Size


View = tuple[tuple[Part, ...], ...]  # the factors of each dimension, outermost first. None has size 1


def original(shape: Sequence[Size]) -> View:
    return tuple((Part((dim,), size),) if size != 1 else () for dim, size in enumerate(shape))


def _quotient(a: Size, b: Size) -> Size | None:
    """Returns a / b, or None unless that is a whole number on every call."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    ratio = (a / b).cancel()
    return int(ratio) if ratio.is_Integer else ratio if ratio.is_integer else None


def regrouped(view: View, shape: Sequence[Size]) -> View | None:
    """Returns `view` reshaped to `shape`, or None if factors cannot describe that."""
    pending = [factor for dim in view for factor in dim]
    dims = []
    for size in shape:
        own = []
        while size != 1 and pending:
            first = pending.pop(0)
            if (rest := _quotient(first.size, size)) not in (None, 1):
                pending.insert(0, Part((*first.place, 1), rest))
                first = Part((*first.place, 0), size)
            if (size := _quotient(size, first.size)) is None:
                return None
            own.append(first)
        dims.append(tuple(own))
    return None if pending else tuple(dims)


def through(node: Node, view: View) -> View | None:
    """Returns the view that `node` makes of `view`, or None if it is no reshape or permute that factors describe."""
    if node.target in RESHAPES:
        return regrouped(view, value(node).shape)
    order = permutation(node)
    return None if order is None else tuple(view[dim] for dim in order)


def taken_back(graph: Graph, before: Node, operand: Node, view: View, rank: int) -> Node:
    """Returns a view of `operand`, which broadcasts to `view`, with its elements in the original's order.

    The result broadcasts to the original, which has `rank` dimensions, or else has a dimension for each factor.
    """
    own = (1,) * (len(view) - len(value(operand).shape)) + value(operand).shape
    factors = [(factor, size != 1) for dim, size in zip(view, own, strict=True) for factor in dim]
    order = sorted(range(len(factors)), key=lambda index: factors[index][0].place)

    sizes = [factor.size if varies else 1 for factor, varies in factors]
    if order != sorted(order):
        operand = graph.reshaped(before, operand, sizes)
        operand = graph.view(before, aten.permute.default, operand, order, [sizes[index] for index in order])
    parts = [[varies for factor, varies in factors if factor.place[0] == dim] for dim in range(rank)]
    if all(len(varying) == 1 or not any(varying) for varying in parts):
        shape = [math.prod(sizes[i] for i in order if factors[i][0].place[0] == dim) for dim in range(rank)]
        return operand if own == tuple(shape) and order == sorted(order) else graph.reshaped(before, operand, shape)
    operand = graph.reshaped(before, operand, [sizes[index] for index in order])
    shape = [factors[index][0].size for index in order]
    return graph.view(before, aten.expand.default, operand, shape, shape)


def repeated(graph: Graph, before: Node, source: Node, views: Sequence[Node]) -> Node:
    """Applies the reshapes and permutes `views` to another `source`, and returns the last."""
    for node in views:
        like = replace(value(node), dtype=value(source).dtype, memory=value(source).memory)
        source = graph.add(before, node.target, source, *node.args[1:], like=like)
    return source
