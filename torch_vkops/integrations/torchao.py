"""Sends torchao's int8 weight-only linear layers to our quantized shader. torchao expands a weight on each call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_vkops.torch_device.registration import NAME


def _is_weight_only(weight: Any) -> bool:
    """Returns whether `weight` is an int8 matrix with a scale for each row, each group of a row, or all of it."""
    if not hasattr(weight, "qdata") or weight.dim() != 2 or weight.scale.dim() != 2:
        return False
    plain = weight.act_quant_kwargs is None and getattr(weight, "act_pre_scale", None) is None
    return plain and weight.scale.shape[0] in (1, weight.shape[0])


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    scales, size = weight.scale.expand(weight.shape[0], -1), weight.block_size[1]
    grouped, bias = size < weight.shape[1], None if bias is None else bias.to(input.dtype)
    result = torch.ops.vkops.quantized_linear(input, weight.qdata, scales, bias, size if grouped else None)
    if grouped and getattr(weight, "zero_point", None) is not None:  # torchao ignores that of a whole row
        sums = input.unflatten(-1, (-1, size)).sum(-1, dtype=scales.dtype)
        result = result - F.linear(sums, scales * weight.zero_point)
    return result.to(input.dtype)


def _on_our_device(stock: Callable[..., Any], function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not kwargs and args[0].device.type == NAME and _is_weight_only(args[1]):
        return _linear(*args)
    return stock(function, types, args, kwargs)


def _patch_linear(module: Any) -> None:
    kind = module.Int8Tensor
    for tables, function in ((kind._TORCH_FN_TABLE, F.linear), (kind._ATEN_OP_TABLE, torch.ops.aten.linear.default)):
        if stock := tables.get(kind, {}).get(function):
            tables[kind][function] = functools.partial(_on_our_device, stock)


PATCHES = {"torchao.quantization.quantize_.workflows.int8.int8_tensor": _patch_linear}
