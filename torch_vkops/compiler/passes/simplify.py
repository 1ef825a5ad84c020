"""Puts a graph in canonical form, and removes in-place operators and copies where that cannot be observed."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import (
    Graph,
    arguments,
    before_reshapes,
    is_size,
    is_tensor,
    memories_of,
    only_user,
    touches,
    value,
    written,
)
from torch_vkops.ops.conv.activation import as_epilogue
from torch_vkops.ops.conv.conv2d import conv2d, fused
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.spatial.pool import avg_pool2d
from torch_vkops.plan.operand import FLOATS
from torch_vkops.torch_device import internals

aten = torch.ops.aten
# Common operators that keep the dtype of their inputs, so that `_keeps_dtype` can skip their slow meta kernels.
_SAME_DTYPE = {aten.add.Tensor, aten.mul.Tensor, aten.relu.default, aten.hardtanh.default}


def _as_matmul(node: Node) -> tuple[Any, ...] | None:
    """Returns the arguments with which `_matmul` computes this mm, bmm, addmm or baddbmm, or None if it cannot."""
    given = arguments(node)
    if value(node).dtype not in FLOATS or not value(node).on_device:
        return None
    if len(given) == 2:
        return tuple(given.values())
    bias, a, b, beta, alpha = given.values()
    return (a, b, bias) if alpha == beta == 1 and value(bias).shape == value(node).shape[-1:] else None


def canonicalise(graph: Graph) -> None:
    """Removes aliases, turns views into reshapes, and uses one operator each for conv, matmul, pooling and batch norm.

    Later passes change strides, after which `view` could fail where `reshape` copies.
    """
    mutated = graph.mutated()
    observed = mutated | graph.exposed()  # keep these aliases: each can be reshaped or returned by itself
    for node in graph.calls(aten.detach.default, aten.alias.default):
        if not touches(observed, node):
            node.replace_all_uses_with(node.all_input_nodes[0])
    for node in graph.calls(aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    for node in graph.calls(aten._native_batch_norm_legit_no_training.default):
        if (result := only_user(node)) and result.args[1] == 0:
            single = graph.add(node, aten.batch_norm.default, *node.args[:5], False, *node.args[5:], False)
            graph.replace(result, single)
    for node in graph.calls(conv2d.overload):
        *given, name = arguments(node).values()
        if name == "none" or value(node).dtype in FLOATS:
            node.target, node.args, node.kwargs = fused.overload, (*given, *as_epilogue(name, value(node).dtype)), {}
    for node in graph.calls(aten.avg_pool2d.default):
        if value(node).on_device and value(node).dtype in FLOATS:
            node.target, node.args, node.kwargs = avg_pool2d.overload, tuple(arguments(node).values()), {}
    for node in graph.calls(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default):
        if matmul_arguments := _as_matmul(node):
            node.target, node.args, node.kwargs = matmul.overload, matmul_arguments, {}
    # If the reshape of a written input made a copy, the write would be lost. Use `view`, which fails as in eager mode.
    for node in graph.calls(aten.reshape.default):
        if touches(mutated, node) and touches(memories_of(graph.inputs), node):
            node.target = aten.view.default
    graph.prune()


def _functional(target: Any) -> Any:
    """Returns the out-of-place overload for an in-place one, such as `add.Tensor` for `add_.Tensor`, or None."""
    schema = internals.schema(target)
    name = schema.name.removeprefix("aten::")
    packet = getattr(aten, name[:-1], None) if name.endswith("_") and name != "copy_" else None
    if packet is None or {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(target.tags):
        return None
    for overload in packet.overloads():
        other = internals.schema(getattr(packet, overload))
        if [(p.name, p.type) for p in other.arguments] == [(p.name, p.type) for p in schema.arguments]:
            return None if other.is_mutable else getattr(packet, overload)
    return None


def _keeps_dtype(graph: Graph, node: Node, functional: Any) -> bool:
    """Returns whether `functional` gives the dtype of the in-place `node`, unlike `x.eq_(y)` or `half.add_(float)`."""

    def on_meta(item: Node) -> Any:
        if is_size(item):
            return graph.example_of(item)
        return torch.empty(tuple(map(graph.example, value(item).shape)), dtype=value(item).dtype, device="meta")

    dtypes = {value(item).dtype for item in (node, *node.all_input_nodes) if not is_size(item)}
    if len(dtypes) == 1 and functional in _SAME_DTYPE:
        return True
    try:
        return functional(*map_arg(node.args, on_meta), **map_arg(node.kwargs, on_meta)).dtype == value(node).dtype
    except (NotImplementedError, RuntimeError):
        return False


def remove_in_place(graph: Graph) -> None:
    """Makes an in-place operator out-of-place, so that it can fuse, if no earlier view of its target is used later."""
    nodes = graph.nodes
    position = {node: index for index, node in enumerate(nodes)}
    sharing: dict[object, list[Node]] = {}
    for node in filter(is_tensor, nodes):
        sharing.setdefault(value(node).memory, []).append(node)
    kept = graph.viewed_raw() | memories_of(graph.inputs)
    for node in nodes:
        if not is_tensor(node) or written(node) != list(node.args[:1]) or not node.args or touches(kept, node):
            continue
        views = sharing[value(node).memory]
        earlier = [view for view in views if position[view] < position[node]]
        if any(position[user] > position[node] for view in earlier for user in view.users):
            graph.note(node, "it writes to a tensor that is also used through another view")
        elif (functional := _functional(node.target)) and _keeps_dtype(graph, node, functional):
            node.target, memory = functional, object()
            sharing[memory] = views[len(earlier) :]
            for view in sharing[memory]:
                view.meta["value"] = replace(value(view), memory=memory)


def remove_copies(graph: Graph) -> None:
    """Removes copies, as from `clone` or a factor of 1, that nothing can observe. Our operators take any strides."""
    mutated, exposed = graph.mutated(), graph.exposed()
    scaled = graph.calls(aten.mul.Tensor, aten.div.Tensor)
    unscaled = [
        node for node in scaled if node.args[1] == 1 and is_tensor(node.args[0]) and value(node).dtype in FLOATS
    ]
    for node in (*graph.calls(aten.clone.default, aten._to_copy.default), *unscaled):
        source = node.all_input_nodes[0]
        same = value(source).dtype == value(node).dtype and value(source).on_device and value(node).on_device
        if same and not touches(mutated, node, source) and not touches(exposed, node):
            node.replace_all_uses_with(source)


def merge_reshapes(graph: Graph) -> None:
    """Makes one reshape of each run of them, and drops those that change nothing. Each costs an eager call time."""
    observed = graph.mutated() | graph.exposed()
    for node in graph.calls(aten.reshape.default, aten.expand.default):
        source = node.all_input_nodes[0]
        if touches(observed, node):
            continue
        if node.target is aten.reshape.default:
            source = before_reshapes(source)
        if is_tensor(source) and value(source).shape == value(node).shape:
            node.replace_all_uses_with(source)
        else:
            node.update_arg(0, source)
    graph.prune()
