"""Replaces spelled-out rotary embedding with one launch for the queries and the keys.

If the keys and the values then go to two caches by `index_copy_`, that launch writes them there too. It also
computes an RMS norm of each head before the rotation, which `rms_norm` has found.
"""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_vkops.compiler import factors
from torch_vkops.compiler.graph import (
    RESHAPES,
    Graph,
    arguments,
    before_reshapes,
    between,
    has_effects,
    is_disturbed,
    is_tensor,
    only_user,
    permutation,
    title,
    touches,
    value,
)
from torch_vkops.ops.attention.rotary import rotary, rotary_cached
from torch_vkops.ops.norm.rms_norm import rms_norm
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten
_MOST_NORMED_BYTES = 512  # of a head, since each of its invocations reads all of it


class _Rotation(NamedTuple):
    """The nodes of input * cos + cat([-second half, first half], -1) * sin. The last of `steps` is the sum."""

    input: Node
    cos: Node
    sin: Node
    steps: list[Node]

    @property
    def result(self) -> Node:
        return self.steps[-1]

    @property
    def head_dims(self) -> list[int]:
        """Which of dimensions 1 and 2 may hold the heads, which share their angles."""
        shapes = [(1, 1, 1, 1, *value(node).shape)[-4:] for node in (self.cos, self.sin)]
        return [dim for dim in (1, 2) if all(shape[dim] == 1 for shape in shapes)]


class _HeadNorm(NamedTuple):
    """An RMS norm of each head, and what follows it in order."""

    node: Node
    views: list[Node]
    steps: list[Node]  # a product by `weight`, and perhaps a cast before or after that
    weight: Node

    @property
    def options(self) -> tuple[Any, bool]:
        """The operators' `eps` and `rounds`."""
        return self.node.args[1], self.steps[0].target is aten._to_copy.default


def _halved(node: Node, which: int) -> Node | None:
    """Returns the tensor of whose last dimension `node` is half number `which`, or None."""
    split: Any = node.args[0] if node.target is operator.getitem else None
    if split and split.target is aten.split.Tensor and node.args[1] == which:
        whole = split.args[0]
    elif node.target is aten.slice.Tensor and (given := arguments(node))["step"] == 1:
        whole = given["self"] if (given["start"] or 0) == which * value(node).shape[-1] else None
    else:
        return None
    *outer, half = value(node).shape
    return whole if whole and value(whole).shape == (*outer, 2 * half) else None


def _other_factor(product: Any, factor: Node) -> Any:
    """Returns the tensor by which the node `product` multiplies `factor`, or None."""
    if not is_tensor(product) or product.target is not aten.mul.Tensor or factor not in product.args:
        return None
    other = product.args[product.args[0] is factor]
    return other if is_tensor(other) else None


def _match(cat: Node) -> _Rotation | None:
    parts, dim = arguments(cat).values()
    if len(parts) != 2 or parts[0].target is not aten.neg.default or dim not in (-1, len(value(cat).shape) - 1):
        return None
    input, turned = _halved(parts[1], 0), only_user(cat)
    if not input or _halved(parts[0].args[0], 1) is not input or not turned or not (total := only_user(turned)):
        return None
    if total.target is not aten.add.Tensor or total.kwargs:
        return None
    kept: Any = total.args[total.args[0] is turned]
    cos, sin = _other_factor(kept, input), _other_factor(turned, cat)
    return _Rotation(input, cos, sin, [parts[0], cat, kept, turned, total]) if cos and sin else None


def _obstacle(found: _Rotation, mutated: set[object]) -> str:
    own = value(found.result)
    if own.dtype not in FLOATS or any(value(n).dtype != own.dtype or not value(n).on_device for n in found[:3]):
        return "its tensors are not on the device in one floating dtype"
    if len(own.shape) != 4 or 0 in own.shape or own.shape != value(found.input).shape or not found.head_dims:
        return "its input is not a batch of heads that share their angles"
    return "its tensors are written to" if is_disturbed(found.steps, found.result, mutated) else ""


def _shared_head_dims(first: _Rotation, second: _Rotation, mutated: set[object]) -> list[int]:
    """Returns the dimensions that may hold the heads if the first rotation can be computed with the second."""
    if first[1:3] != second[1:3] or any(user <= second.result for user in first.result.users):
        return []
    if is_disturbed(first.steps, second.result, mutated):
        return []
    pairs = zip(value(first.input).shape, value(second.input).shape, strict=True)
    differing = {dim for dim, (a, b) in enumerate(pairs) if a != b}
    return [dim for dim in first.head_dims if differing <= {dim}]


def _head_norm(found: _Rotation, foldable: set[Node], mutated: set[object]) -> _HeadNorm | None:
    """Returns the weighted norm that gives the input of a rotation, and that nothing else needs."""
    node, own, weights = found.input, value(found.input), []
    views: list[Node] = []
    steps: list[Node] = []
    while node.target is not rms_norm.overload:
        if not is_tensor(node) or (node is not found.input and not only_user(node)):
            return None
        if node.target in RESHAPES or (permutation(node) or [-1])[-1] == len(value(node).shape) - 1:
            views.insert(0, node)
        elif node.target is aten.mul.Tensor or (
            node.target is aten._to_copy.default and value(node).dtype == own.dtype
        ):
            steps.insert(0, node)
            weights += [source for source in node.all_input_nodes if source in foldable]
        else:
            return None
        sources = [source for source in node.all_input_nodes if is_tensor(source) and source not in foldable]
        if len(sources) != 1 or value(node := sources[0]).shape[-1:] != own.shape[-1:]:
            return None
    if len(weights) != 1 or sum(step.target is aten.mul.Tensor for step in steps) != 1 or not only_user(node):
        return None
    weight, rows = value(weights[0]), node.all_input_nodes[0]
    if weight.shape != own.shape[-1:] or weight.dtype not in FLOATS or not weight.on_device or len(steps) > 2:
        return None
    small = isinstance(own.shape[-1], int) and own.shape[-1] * own.dtype.itemsize <= _MOST_NORMED_BYTES
    alone = all(_leads_only_to(user, found.result) for user in found.input.users)
    if not small or not alone or value(rows).dtype != own.dtype or touches(mutated, rows, node, *views, *steps):
        return None
    return _HeadNorm(node, views, steps, weights[0])


def _leads_only_to(node: Node, last: Node) -> bool:
    return node is last or (node < last and all(_leads_only_to(user, last) for user in node.users))


def _stacked(*weights: torch.Tensor) -> torch.Tensor:
    return torch.stack([weight.float() for weight in weights])


def _with_norms(graph: Graph, rotations: list[_Rotation], norms: list[Any]) -> tuple[list[_Rotation], tuple[Any, ...]]:
    """If each rotation has a like norm, returns them as rotations of the norms' inputs, and the norm's arguments."""
    if not all(norms) or norms[0].options != norms[-1].options:
        return rotations, ()
    last = max(each.result for each in rotations)
    like = replace(value(last).resized((2, value(last).shape[-1])), dtype=torch.float32)
    weights = graph.add(last, _stacked, norms[0].weight, norms[-1].weight, like=like)
    whole = []
    for each, norm in zip(rotations, norms, strict=True):
        rows = norm.node.all_input_nodes[0]
        if norm.views[0].target is aten.reshape.default:  # a slice of a wider tensor could not be viewed as rows
            rows = before_reshapes(rows)
        input = factors.repeated(graph, last, rows, norm.views)
        whole.append(each._replace(input=input, steps=[norm.node, *norm.steps, *each.steps]))
    return whole, (weights, *norms[0].options)


def _swapped(graph: Graph, before: Node, node: Node, head_dim: int) -> Node:
    """Returns `node`, with dimensions 1 and 2 of four swapped unless the heads are in dimension 1."""
    if head_dim == 1:
        return node
    batch, a, b, depth = shape = (1, 1, 1, 1, *value(node).shape)[-4:]
    whole = graph.reshaped(before, node, shape)
    return graph.view(before, aten.permute.default, whole, (0, 2, 1, 3), (batch, b, a, depth))


def _fresh(node: Node) -> Any:
    return replace(value(node), memory=object())


def _fuse(graph: Graph, rotations: list[_Rotation], norm: tuple[Any, ...], head_dim: int) -> None:
    """Replaces one or two rotations with one node."""
    last = rotations[-1]
    inputs = [_swapped(graph, last.result, each.input, head_dim) for each in rotations]
    angles = [_swapped(graph, last.result, node, head_dim) for node in last[1:3]]
    node = graph.add(last.result, rotary.overload, *(*inputs, None)[:2], *angles, *norm)
    node.meta["title"] = " + ".join(title(step) for each in rotations for step in each.steps)
    for index, (each, input) in enumerate(zip(rotations, inputs, strict=True)):
        part = graph.add(last.result, operator.getitem, node, index, like=_fresh(input))
        graph.replace(each.result, _swapped(graph, last.result, part, head_dim))


def _cache_writes(query: _Rotation, key: _Rotation, head_dims: list[int], mutated: set[object]) -> list[Node]:
    """Returns the `index_copy_` of the rotated keys and the next one, if the launch of the rotations can do both."""
    first = only_user(key.result)
    if not first or first.target is not aten.index_copy_.default:
        return []
    second = first.next
    while not has_effects(second) and not touches(mutated, second, *second.all_input_nodes):
        second = second.next
    if second.target is not aten.index_copy_.default or first in second.all_input_nodes:
        return []
    (keys, dim, index, new_keys), (values, *same, new_values) = (arguments(node).values() for node in (first, second))
    if same != [dim, index] or new_keys is not key.result or 3 - dim % 4 not in head_dims or not value(index).shape:
        return []
    layouts = {(value(cache).shape, value(cache).strides, value(cache).dtype) for cache in (keys, values)}
    if len(layouts) > 1 or value(keys).strides[3] != 1 or 0 in value(keys).strides or not value(index).on_device:
        return []
    read = *query[:3], key.input, query.result, key.result, new_values
    if touches(mutated, *read) or any(user <= second for user in query.result.users):
        return []
    return [first, second] if value(new_values).shape == value(new_keys).shape else []


def _counter(index: Node, write: Node) -> Node | None:
    """Returns a counter of tokens if `index` is arange(n) plus it, and n is added to it before `write`.

    The shader then counts back from its new value, which saves the launch that computes the index.
    """
    if index.target is not aten.add.Tensor or index.kwargs or not all(map(is_tensor, index.args)):
        return None
    terms: Any = index.args
    counter, ramp = sorted(terms, key=lambda node: len(value(node).shape))
    effects = list(filter(has_effects, between(ramp, write)))
    if ramp.target is not aten.arange.default or value(counter).shape or len(effects) != 1 or effects[0] < index:
        return None
    advances = effects[0].target is aten.add_.Tensor and effects[0].args == (counter, ramp.args[0])
    usable = value(counter).dtype == torch.int64 and value(counter).on_device
    return counter if advances and usable and not effects[0].kwargs else None


def _fuse_cached(graph: Graph, rotations: list[_Rotation], norm: tuple[Any, ...], writes: list[Node]) -> None:
    """Replaces two rotations and two writes with one node."""
    (query, key), last = rotations, writes[-1]
    (keys, dim, index, _), (values, *_, new_values) = (arguments(node).values() for node in writes)
    head_dim = 3 - dim % 4
    given = query.input, key.input, new_values, query.cos, query.sin, keys, values
    inputs = [_swapped(graph, last, node, head_dim) for node in given]
    index = _counter(index, writes[0]) or index
    node = graph.add(last, rotary_cached.overload, *inputs, index, *norm, like=_fresh(inputs[0]))
    node.meta["title"] = " + ".join(map(title, (*query.steps, *key.steps, *writes)))
    graph.replace(query.result, _swapped(graph, last, node, head_dim))
    for write, cache in zip(writes, (keys, values), strict=True):
        write.replace_all_uses_with(cache)
        graph.fx.erase_node(write)


def recognise(graph: Graph) -> None:
    mutated, foldable = graph.mutated(), graph.foldable()
    pending: list[Node] = []
    for cat in graph.calls(aten.cat.default):
        if (found := _match(cat)) and (reason := _obstacle(found, mutated)):
            graph.note(cat, f"not fused as rotary embedding: {reason}")
        elif found:
            pending.append(cat)
    while pending:
        # Match again, since the input of one rotation may have been the result of another.
        first, *others = filter(None, map(_match, pending[:2]))
        head_dims = _shared_head_dims(first, others[0], mutated) if others and first.result < others[0].result else []
        rotations = [first, *others] if head_dims else [first]
        del pending[: len(rotations)]
        writes = _cache_writes(first, others[0], head_dims, mutated) if head_dims else []
        if head_dims and not writes and (writes := _cache_writes(others[0], first, head_dims, mutated)):
            rotations.reverse()
        rotations, norm = _with_norms(graph, rotations, [_head_norm(each, foldable, mutated) for each in rotations])
        if writes:
            _fuse_cached(graph, rotations, norm, writes)
        else:
            _fuse(graph, rotations, norm, (head_dims or first.head_dims)[0])
