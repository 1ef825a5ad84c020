"""Folds an eval-mode batch norm into the weight and bias of the convolution before it.

Any other with constant statistics becomes a scale and a shift, which are cheap enough to fuse into its neighbours.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from torch_vkops.compiler.graph import Graph, ancestors, arguments, only_user, title, touches, value
from torch_vkops.ops.conv import FUSED
from torch_vkops.plan.operand import FLOATS, memory_order
from torch_vkops.torch_device import transfer

aten = torch.ops.aten
_Maybe = torch.Tensor | None
_RUN = 64


def _factors(gain: _Maybe, variance: torch.Tensor, eps: float) -> torch.Tensor:
    """Returns the fp32 factor by which the batch norm scales each channel."""
    factors = (variance.float() + eps).rsqrt()
    return factors if gain is None else factors * gain


def _weight(weight: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return (weight * factors.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)


def _bias(bias: _Maybe, mean: torch.Tensor, factors: torch.Tensor, shift: _Maybe, dtype: torch.dtype) -> torch.Tensor:
    folded = (-mean if bias is None else bias.float() - mean) * factors
    return (folded if shift is None else folded + shift).to(dtype)


def _fp16_statistics(weight: torch.Tensor, *vectors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns what `fits` needs: for each output channel some values that include its largest, and then `vectors`.

    Reducing runs of one length takes one pipeline for a whole model, where whole channels would take one for each size.
    """
    if weight[0].numel() % _RUN == 0:
        runs = weight.permute(0, *filter(None, memory_order(weight.stride()))).reshape(len(weight), -1, _RUN)
        weight = torch.linalg.vector_norm(runs, torch.inf, dim=2)
    return weight, *vectors


def fits(statistics: Sequence[torch.Tensor]) -> bool:
    """Returns whether a folded layer fits in fp16: nothing overflows, and no large variance underflows a channel."""
    weights, *vectors = map(transfer.to_host, statistics)
    factors, bias, variance = (vector.float().numpy(force=True) for vector in vectors)
    # Not in torch, whose threads would compete with those that are creating pipelines.
    largest = abs(weights.numpy(force=True).astype(np.float32)).reshape(len(weights), -1).max(1)
    with np.errstate(all="ignore"):
        lost = (variance > 1) & (largest > 0) & (largest / np.sqrt(variance) < np.finfo(np.float16).smallest_normal)
        return bool((np.isfinite((largest * factors).astype(np.float16)) & np.isfinite(bias) & ~lost).all())


def obstacle(graph: Graph, conv: Node, nodes: Sequence[Node], fixed: bool, mutated: set[object]) -> str:
    """Returns why `nodes` cannot fold into `conv`, or "". `fixed` says whether the weights and their terms are."""
    if only_user(conv) is not nodes[0] or arguments(conv)["code"] or touches(mutated, conv, *nodes[:-1]):
        return "the convolution's own result is needed too"
    if not fixed:
        return "its statistics or the convolution's weights change from call to call"
    if value(conv).dtype == torch.float16 and not graph.may_fold(nodes[-1].name):
        return "its folded weights might not fit in fp16"
    return ""


def weights_of(conv: Node) -> list[Node]:
    return list(filter(None, map(arguments(conv).get, ("weight", "bias"))))


def fold_into(
    graph: Graph, conv: Node, nodes: Sequence[Node], factors: Node, mean: Any, shift: Any, variance: Node
) -> None:
    """Replaces `nodes`, which compute `(conv - mean) * factors + shift`, by new weights for `conv`.

    The four vectors must come before `conv`. In fp16 it also adds a node whose value `fits` checks later.
    """
    old, vector = arguments(conv), value(conv).resized(value(conv).shape[1:2])
    unfolded = value(old["weight"])
    weight = graph.add(conv, _weight, old["weight"], factors, like=unfolded.resized(unfolded.shape))
    bias = graph.add(conv, _bias, old["bias"], mean, factors, shift, vector.dtype, like=vector)
    if vector.dtype == torch.float16 and 0 not in value(weight).shape:
        statistics = graph.add(conv, _fp16_statistics, old["weight"], factors, bias, variance)
        graph.fp16_checks[statistics] = nodes[-1].name
    conv.args, conv.kwargs = tuple((old | {"weight": weight, "bias": bias}).values()), {}
    graph.replace(nodes[-1], conv, conv, *nodes)


def _per_channel(vector: torch.Tensor, rank: int) -> torch.Tensor:
    return vector.view(-1, *[1] * (rank - 2))


def _as_scale_and_shift(graph: Graph, norm: Node) -> None:
    """Replaces a batch norm with `addcmul` in fp32, and a cast if it has another dtype."""
    given, own = arguments(norm), value(norm)
    rank, wide = len(own.shape), replace(own, dtype=torch.float32, memory=object())
    factors = graph.add(norm, _factors, given["weight"], given["running_var"], given["eps"])
    shifts = graph.add(norm, _bias, None, given["running_mean"], factors, given["bias"], torch.float32)
    shape = own.shape[1], *[1] * (rank - 2)
    shifts, factors = (graph.add(norm, _per_channel, v, rank, like=wide.resized(shape)) for v in (shifts, factors))
    result = graph.add(norm, aten.addcmul.default, shifts, given["input"], factors, like=wide)
    result.meta["title"] = title(norm)
    if own.dtype != torch.float32:
        result = graph.add(norm, aten._to_copy.default, result)
        result.kwargs = {"dtype": own.dtype}
    graph.replace(norm, result)


def fold(graph: Graph) -> None:
    foldable, mutated = graph.foldable(), graph.mutated()
    for norm in graph.calls(aten.batch_norm.default):
        given = arguments(norm)
        conv = given["input"]
        if conv.target not in FUSED or value(conv).dtype not in FLOATS:
            graph.note(norm, "no convolution comes right before it")
            continue
        fixed = foldable.issuperset([*weights_of(conv), *norm.all_input_nodes[1:]])
        if reason := obstacle(graph, conv, [norm], fixed, mutated):
            graph.note(norm, reason)
            continue
        for node in ancestors(norm.all_input_nodes[1:], after=conv):
            conv.prepend(node)
        factors = graph.add(conv, _factors, given["weight"], given["running_var"], given["eps"])
        fold_into(graph, conv, [norm], factors, given["running_mean"], given["bias"], given["running_var"])
    for norm in graph.calls(aten.batch_norm.default):
        fixed = foldable.issuperset(norm.all_input_nodes[1:]) and not arguments(norm)["training"]
        if fixed and value(norm).on_device and value(norm).dtype in FLOATS and 0 not in value(norm).shape:
            _as_scale_and_shift(graph, norm)
