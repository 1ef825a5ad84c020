"""Folds an eval-mode batch norm into the weight and bias of the convolution before it."""

from collections.abc import Sequence

import torch

from torch_vkops.compiler.graph import Graph, ancestors, arguments, only_user, touches, value
from torch_vkops.ops.conv import FUSED
from torch_vkops.plan.operand import FLOATS
from torch_vkops.torch_device import transfer

aten = torch.ops.aten
_Maybe = torch.Tensor | None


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
    """Returns what `fits` needs: the largest absolute weight of each output channel, followed by `vectors`."""
    return torch.linalg.vector_norm(weight, torch.inf, dim=tuple(range(1, weight.dim()))), *vectors


def fits(statistics: Sequence[torch.Tensor]) -> bool:
    """Returns whether a folded layer fits in fp16: nothing overflows, and no large variance underflows a channel."""
    largest, factors, bias, variance = (transfer.to_host(vector).float() for vector in statistics)
    lost = (variance > 1) & (largest > 0) & (largest * variance.rsqrt() < torch.finfo(torch.float16).smallest_normal)
    return bool(((largest * factors).half().isfinite() & bias.isfinite() & ~lost).all())


def fold(graph: Graph) -> None:
    """Folds each batch norm that can be folded. In fp16 it also adds a node whose value `fits` checks later."""
    foldable, mutated = graph.foldable(), graph.mutated()
    for norm in graph.calls(aten.batch_norm.default):
        given = arguments(norm)
        conv = given["input"]
        if conv.target not in FUSED or value(conv).dtype not in FLOATS:
            graph.note(norm, "no convolution comes right before it")
            continue
        old = arguments(conv)
        if only_user(conv) is not norm or old["activation"] != "none" or touches(mutated, conv):
            graph.note(norm, "the convolution's own result is needed too")
        elif not foldable.issuperset(filter(None, (old["weight"], old["bias"], *norm.all_input_nodes[1:]))):
            graph.note(norm, "its statistics or the convolution's weights change from call to call")
        elif value(conv).dtype == torch.float16 and not graph.may_fold(norm.name):
            graph.note(norm, "its folded weights might not fit in fp16")
        else:
            # The new nodes go where the convolution is, so move the batch norm's other inputs before it.
            for node in ancestors(norm.all_input_nodes[1:], after=conv):
                conv.prepend(node)
            vector = value(conv).resized(value(conv).shape[1:2])
            factors = graph.add(conv, _factors, given["weight"], given["running_var"], given["eps"])
            unfolded = value(old["weight"])
            weight = graph.add(conv, _weight, old["weight"], factors, like=unfolded.resized(unfolded.shape))
            parts = old["bias"], given["running_mean"], factors, given["bias"], vector.dtype
            bias = graph.add(conv, _bias, *parts, like=vector)
            if vector.dtype == torch.float16 and 0 not in value(weight).shape:
                statistics = graph.add(conv, _fp16_statistics, old["weight"], factors, bias, given["running_var"])
                graph.fp16_checks[statistics] = norm.name
            conv.args = tuple((old | {"weight": weight, "bias": bias}).values())
            conv.kwargs = {}
            graph.replace(norm, conv, conv, norm)
