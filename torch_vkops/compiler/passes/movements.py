"""Drops operators that move nothing, and folds or rewrites pads, shuffles and upsampling so that they cost less."""

import itertools
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import (
    Graph,
    arguments,
    before_reshapes,
    is_tensor,
    keeps_order,
    only_user,
    touches,
    value,
)
from torch_vkops.ops.common import images
from torch_vkops.ops.conv import FUSED
from torch_vkops.ops.conv.conv2d import fused
from torch_vkops.ops.conv.conv_transpose import conv_transpose2d
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.spatial.resize import resize
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten
# With fewer input channels, the multiplies that a transposed convolution saves cost less than its interleaving.
_LEAST_CHANNELS = 128
_MOST_REPEATS = 40  # PyTorch's scale is a float, and that for 41 is so far rounded down that it repeats pixels unevenly


def _are_numbers(items: Any) -> bool:
    """Returns whether `items` are all the same on every call."""
    return all(isinstance(item, int) for item in items)


def _per_axis(items: Any, sides: int) -> list[int]:
    """Returns a convolution's argument with an item for each axis."""
    return list(items) * (sides // len(items)) if isinstance(items, list | tuple) else [items] * sides


def _moves_nothing(node: Node) -> bool:
    if node.target is aten.cat.default:
        return len(arguments(node)["tensors"]) == 1
    amounts = arguments(node)["shifts" if node.target is aten.roll.default else "pad"]
    return all(isinstance(amount, int) and amount == 0 for amount in amounts)


def _fold_padding(conv: Node, mutated: set[object]) -> None:
    """Adds equal zero padding on both sides of the input's axes to the convolution's own."""
    given = arguments(conv)
    pad, sides = given["input"], len(value(conv).shape) - 2
    if pad.target is not aten.constant_pad_nd.default:
        return
    source, amounts, filler = arguments(pad).values()
    if filler != 0 or len(amounts) > 2 * sides or 0 in value(source).shape or touches(mutated, source, pad):
        return
    padding = _per_axis(given["padding"], sides)
    if _are_numbers((*amounts, *padding)) and amounts[::2] == amounts[1::2] and min(amounts, default=0) >= 0:
        for axis, amount in enumerate(amounts[::2], 1):
            padding[-axis] += amount
        conv.args, conv.kwargs = tuple((given | {"input": source, "padding": padding}).values()), {}


def _spread(weight: torch.Tensor, down: int, across: int) -> torch.Tensor:
    """Returns the weight of the transposed convolution that upsamples by these factors and then applies `weight`.

    The taps that would read copies of the same pixel are added.
    """
    taps, (height, width) = weight.transpose(0, 1).flip(2, 3), weight.shape[2:]
    sums = taps.new_zeros(*taps.shape[:2], height + down - 1, width + across - 1, dtype=torch.float32)
    for y, x in itertools.product(range(down), range(across)):
        sums[:, :, y : y + height, x : x + width].add_(taps)
    return sums.to(weight.dtype)


def _whole_factors(node: Node) -> list[int] | None:
    """Returns how often the `resize` of an image repeats each pixel along each axis, if that is all that it does."""
    source, _, mode, _, scales = arguments(node).values()
    before, after = value(source).shape, value(node).shape
    if len(before) != 4 or not mode.startswith("nearest") or not _are_numbers((*before, *after)):
        return None
    factors, rests = zip(*map(divmod, after[2:], before[2:]), strict=True)
    whole = not any(rests) and max(factors) <= _MOST_REPEATS
    return list(factors) if whole and tuple(scales or factors) in (factors, (0, 0)) else None


def upsample(image: torch.Tensor, down: int, across: int) -> torch.Tensor:
    """Repeats each pixel by a strided copy, which unlike `resize` can write into a slice of a `cat`."""
    batch, channels, height, width = image.shape
    result = images.result(image, (height * down, width * across))
    result.view(batch, channels, height, down, width, across).copy_(image[:, :, :, None, :, None])
    return result


def _fold_upsampling(graph: Graph, conv: Node, foldable: set[Node], mutated: set[object]) -> str:
    """Replaces nearest upsampling and `conv` with one transposed convolution. Returns "" or why it cannot.

    For a factor of 2 and a window of 3, that takes 4 multiplies in place of 9.
    """
    given = arguments(conv)
    larger, weight = given["input"], given["weight"]
    source, window = arguments(larger)["input"], value(weight).shape[2:]
    if not (factors := _whole_factors(larger)) or not _are_numbers(value(weight).shape):
        return "only nearest upsampling by whole factors, of static sizes, folds into a convolution"
    stride, padding, dilation = (_per_axis(given[name], 2) for name in ("stride", "padding", "dilation"))
    if (stride, dilation, given["groups"]) != ([1, 1], [1, 1], 1) or not _are_numbers(padding):
        return "the convolution after it has a stride, a dilation or groups"
    cropped = [size - 1 - amount for size, amount in zip(window, padding, strict=True)]
    if min(cropped) < 0 or max(window) == 1 or not 1 < max(factors) <= 4 or value(weight).shape[1] < _LEAST_CHANNELS:
        return "folding it into the convolution after it would save too little"
    if only_user(larger) is not conv or touches(mutated, source, larger):
        return "its result is needed elsewhere too, or its tensors are written to later"
    if weight not in foldable:
        return "the weights of the convolution after it change from call to call"
    outputs, inputs = value(weight).shape[:2]
    shape = inputs, outputs, *(size + factor - 1 for size, factor in zip(window, factors, strict=True))
    spread = graph.add(conv, _spread, weight, *factors, like=value(weight).resized(shape))
    new = graph.add(conv, conv_transpose2d.overload, source, spread, given["bias"], factors, cropped)
    graph.replace(conv, new, larger, conv)
    return ""


def _channel_shuffle(node: Node) -> tuple[Node, int] | None:
    """Returns the image and the groups, if the reshape `node` ends a channel shuffle that is spelled with views."""
    swapped: Any = node.args[0]
    if swapped.target is aten.transpose.int and sorted(swapped.args[1:]) == [1, 2]:
        split = swapped.args[0]
        if split.target is aten.reshape.default and is_tensor(image := split.args[0]):
            shape, parts = value(image).shape, value(split).shape
            if len(shape) == 4 and shape == value(node).shape and (parts[0], *parts[3:]) == (shape[0], *shape[2:]):
                return (image, parts[1]) if _are_numbers(parts[1:3]) and min(parts[1:3]) > 1 else None
    return None


def _reshapes_a_matmul(node: Node) -> bool:
    """Returns whether the view `node` has the elements of a matmul's result in the same order."""
    source = before_reshapes(node.all_input_nodes[0])
    return source.target is matmul.overload and _are_numbers(value(node).shape) and keeps_order(node)


def simplify(graph: Graph) -> None:
    mutated, exposed, foldable = graph.mutated(), graph.exposed(), graph.foldable()
    for node in graph.calls(aten.constant_pad_nd.default, aten.roll.default, aten.cat.default):
        source = node.all_input_nodes[0]
        if (
            _moves_nothing(node)
            and is_tensor(source)
            and not touches(mutated, node, source)
            and not touches(exposed, node)
        ):
            node.replace_all_uses_with(source)
    # A reshape would make the image contiguous, and the next convolution would copy it back to channels-last.
    for node in graph.calls(aten.reshape.default):
        if (found := _channel_shuffle(node)) and not touches(mutated | exposed, node, found[0]):
            graph.replace(node, graph.add(node, aten.channel_shuffle.default, *found))
    for node in graph.calls(resize.overload):
        joined = not graph.sizes and any(user.target is aten.cat.default for user in node.users)
        if joined and value(node).on_device and (factors := _whole_factors(node)):
            graph.replace(node, graph.add(node, upsample, node.args[0], *factors), node)
    # A transpose of dimensions of size 1, as of a single window, would keep a matmul apart from the sum after it.
    for node in graph.calls(aten.permute.default, aten.transpose.int):
        if _reshapes_a_matmul(node) and not touches(mutated | exposed, node):
            node.target, node.args, node.kwargs = aten.reshape.default, (node.args[0], value(node).shape), {}
    for conv in graph.calls(*FUSED):
        if not value(conv).on_device or value(conv).dtype not in FLOATS:
            continue
        _fold_padding(conv, mutated)
        before = arguments(conv)["input"]
        plain = not arguments(conv)["code"]
        upsampled = conv.target is fused.overload and plain and before.target is resize.overload
        if upsampled and (reason := _fold_upsampling(graph, conv, foldable, mutated)):
            graph.note(before, reason)
