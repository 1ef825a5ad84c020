"""Has attention read fewer keys and values: grouped heads where they are, and only the filled part of a cache."""

from dataclasses import replace

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import RESHAPES, Graph, arguments, is_disturbed, touches, value, written
from torch_vkops.ops.attention.attention import EXTENT_LENGTH, attention
from torch_vkops.torch_device.registration import DEVICE

aten = torch.ops.aten
_LEAST_KEYS = 256  # a shorter cache is read in less time than it takes to find its end


def _repetition(node: Node) -> list[Node] | None:
    """Returns a tensor and the steps that repeat each of its heads to give `node`, or None if there are none."""
    steps = [node]
    while steps[-1].target in (*RESHAPES, aten.view.default, aten.clone.default):
        steps.append(steps[-1].all_input_nodes[0])
    if steps[-1].target is not aten.expand.default or len(value(node).shape) < 3:
        return None
    *batch, heads, length, width = value(node).shape
    single, repeated = steps[-1].all_input_nodes[0], value(steps[-1]).shape
    if len(repeated) != len(batch) + 4 or repeated[-4] * repeated[-3] != heads or 0 in repeated:
        return None
    if value(single).shape != (*batch, repeated[-4], 1, length, width) or repeated[:-4] != tuple(batch):
        return None
    return [single, *reversed(steps)] if repeated[-2:] == (length, width) else None


def group_heads(graph: Graph) -> None:
    """Gives attention the heads that a model repeats for it, as `repeat_interleave` does, and sets `enable_gqa`."""
    mutated = graph.mutated()
    for node in graph.calls(attention.overload):
        given = arguments(node)
        key, values = map(_repetition, (given["key"], given["value"]))
        if not key or not values or value(key[0]).shape[:-1] != value(values[0]).shape[:-1]:
            continue
        if value(given["query"]).shape[-3:-2] != value(given["key"]).shape[-3:-2]:
            continue
        if is_disturbed([*key[1:], *values[1:]], node, mutated):
            graph.note(node, "its heads stay repeated: they are written to before it reads them")
        elif not (given["is_causal"] and given["attn_mask"]):  # whether that is an error depends on the strides
            for name, (single, *_) in {"key": key, "value": values}.items():
                shape = value(single).shape
                like = replace(value(single).resized((*shape[:-3], *shape[-2:])), memory=value(single).memory)
                given[name] = graph.add(node, aten.squeeze.dim, single, -3, like=like)
            node.args, node.kwargs = tuple((given | {"enable_gqa": True}).values()), {}


def _counts(keys: int) -> torch.Tensor:
    """Returns a table whose column for each key is the `extent` of a mask that shows no later key."""
    counts = torch.arange(1, keys + 1, dtype=torch.int32, device=DEVICE)
    return aten.constant_pad_nd.default(counts[None], (0, 0, EXTENT_LENGTH - 1, 0))


def _extent(mask: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    if mask.numel() > mask.size(-1):
        mask = mask.any(tuple(range(mask.dim() - 1)))
    return (mask.reshape(-1) * counts).amax(-1)


def trim(graph: Graph) -> None:
    """Has attention over a cache that is written in place stop after the last key that its mask shows.

    That number is found once for each mask, which a model's layers share.
    """
    mutated = graph.mutated()
    caches = {value(target).memory for node in graph.nodes for target in written(node)}
    extents: dict[Node, Node] = {}
    for node in graph.calls(attention.overload):
        given = arguments(node)
        mask, keys = given["attn_mask"], value(given["key"]).shape[-2]
        if not mask or not touches(caches, given["key"]) or 0 in value(mask).shape:
            continue
        if value(mask).dtype != torch.bool or value(mask).shape[-1:] != (keys,):
            graph.note(node, "it reads the whole cache: its mask is not boolean, or is the same for every key")
        elif graph.example(keys) >= _LEAST_KEYS:
            if mask not in extents or touches(mutated, mask):
                like = replace(value(mask), dtype=torch.int32)
                counts = graph.add(node, _counts, graph.size(keys), like=like.resized((EXTENT_LENGTH, keys)))
                extents[mask] = graph.add(node, _extent, mask, counts, like=like.resized((EXTENT_LENGTH,)))
            node.args, node.kwargs = tuple((given | {"extent": extents[mask]}).values()), {}
