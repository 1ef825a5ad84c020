"""Kernels for softmax, and for layer, group, instance and RMS norm."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.ops.common import images
from torch_vkops.ops.norm.normalize import normalize, normalize_saving
from torch_vkops.ops.norm.softmax import softmax
from torch_vkops.ops.reduce.reduce import reduce_pair
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten
Tensor = torch.Tensor


def _softmax(kind: str, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    checks.needs_shader(input.dtype, dtype or input.dtype, integers=True)
    return softmax(input, dim, kind, dtype)


def _widening_softmax(kind: str, input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Implements `_softmax` and `_log_softmax`, whose `half_to_float` asks for an fp32 result from an fp16 input."""
    if half_to_float and input.dtype != torch.float16:
        raise RuntimeError(f"{kind}: half_to_float needs an input of torch.float16, but got {input.dtype}")
    return _softmax(kind, input, dim, torch.float32 if half_to_float else None)


implements(aten._safe_softmax.default)(functools.partial(_softmax, "safe_softmax"))
for _kind in ("softmax", "log_softmax"):
    _packet = getattr(aten, f"_{_kind}")
    implements(_packet.default)(functools.partial(_widening_softmax, _kind))
    implements_out(_packet.out, _packet.default)
    overrides(getattr(aten, _kind).int)(functools.partial(_softmax, _kind))  # fuses the cast to `dtype`


def _check_dtypes(name: str, input: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """Checks a normalisation's dtypes, and returns the dtype of its statistics.

    The statistics have the dtype of the parameters, which is the input's, or may be fp32 if the input has 16 bits.
    """
    if not input.is_floating_point():
        raise NotImplementedError(f"{name}: input must be of a real floating type, but is {input.dtype}")
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None} or {input.dtype}
    if dtypes != {input.dtype} and (dtypes != {torch.float32} or input.itemsize != 2):
        raise RuntimeError(f"{name}: input is {input.dtype}, which cannot be used with parameters of {dtypes}")
    checks.needs_shader(input.dtype)
    return dtypes.pop()


def _normalize(*arguments: Any, saved: torch.dtype | None) -> tuple[Tensor, ...]:
    """Returns the result and, unless `saved` is None, the means and the reciprocal deviations in that dtype."""
    return (normalize(*arguments),) if saved is None else normalize_saving(*arguments, saved=saved)


def _normalize_last(
    name: str,
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    *options: Any,
    saved: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """Normalises over the last dimensions, which must have `shape`. It returns what `_normalize` does."""
    checks.same_device(name, input=input, weight=weight, bias=bias)
    shape, kept = tuple(shape), input.shape[: input.dim() - len(shape)]
    if not shape or input.shape[len(kept) :] != shape:
        raise RuntimeError(f"{name}: normalized_shape {shape} must be the last sizes of input {tuple(input.shape)}")
    for argument, tensor in {"weight": weight, "bias": bias}.items():
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"{name}: {argument} must have shape {shape}, but has {tuple(tensor.shape)}")
    parameters = (None if tensor is None else tensor.flatten() for tensor in (weight, bias))
    rows = input.reshape(math.prod(kept), math.prod(shape))
    result, *statistics = _normalize(rows, 1, *parameters, *options, saved=saved)
    reduced = (*kept, *[1] * len(shape))
    return aten._unsafe_view(result, input.shape), *(
        aten._unsafe_view(part, reduced) if part.dim() == 2 else part for part in statistics
    )


@implements(aten.native_layer_norm.default)
def native_layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    saved = _check_dtypes("layer_norm", input, weight, bias)
    return _normalize_last("layer_norm", input, shape, weight, bias, eps, saved=saved)


@overrides(aten.layer_norm.default)
def layer_norm(
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    _check_dtypes("layer_norm", input, weight, bias)
    return _normalize_last("layer_norm", input, shape, weight, bias, eps)[0]


def _rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None, saved: torch.dtype | None
) -> tuple[Tensor, ...]:
    checks.needs_shader(input.dtype, (input if weight is None else weight).dtype)
    if input.dim() < len(shape):
        raise ValueError(f"rms_norm: input must have {len(shape)} or more dimensions, but has {input.dim()}")
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    result, *statistics = _normalize_last("rms_norm", input, shape, weight, None, eps, False, saved=saved)
    return result.contiguous(memory_format=images.memory_format(input)), *statistics[1:]


@overrides(aten.rms_norm.default)
def rms_norm(input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return _rms_norm(input, shape, weight, eps, None)[0]


overrides(aten._fused_rms_norm.default)(functools.partial(_rms_norm, saved=torch.float32))


def _normalize_groups(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, save: bool
) -> tuple[Tensor, ...]:
    checks.same_device("group_norm", input=input, weight=weight, bias=bias)
    saved = _check_dtypes("group_norm", input, weight, bias)
    channels_last = images.memory_format(input) != torch.contiguous_format
    return _normalize(input, groups, weight, bias, eps, True, channels_last, saved=saved if save else None)


@implements(aten.native_group_norm.default)
def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    if (*input.shape[:2], math.prod(input.shape[2:])) != (batch, channels, pixels):
        raise NoShader("N, C and HxW are not the sizes of its input")
    return _normalize_groups(input, groups, weight, bias, eps, save=True)


@overrides(aten.group_norm.default)
def group_norm(
    input: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    checks.dimension("group_norm", 1, input.dim())
    return _normalize_groups(input, groups, weight, bias, eps, save=False)[0]


@overrides(aten.instance_norm.default)
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    running = [tensor for tensor in (running_var, running_mean) if tensor is not None]
    named = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    given = {name: tensor for name, tensor in named.items() if tensor is not None}
    checks.same_device("instance_norm", input=input, **given)
    if len(running) < 2 and not use_input_stats:
        raise RuntimeError("instance_norm: running_mean and running_var are needed when use_input_stats is False")
    if len(running) == 1:
        raise ValueError("instance_norm: running_mean and running_var must be given together")
    if input.dim() < 3 or input.shape[1] == 0 or any(t.shape != input.shape[1:2] for t in given.values()):
        raise NoShader("PyTorch's kernel refuses or reshapes tensors of these shapes")
    _check_dtypes("instance_norm", input, *given.values())
    if not use_input_stats:
        return torch.batch_norm(input.contiguous(), weight, bias, running_mean, running_var, False, 0.0, eps, False)
    if running and input.numel():
        found = reduce_pair(input, "var", list(range(2, input.dim())), False, torch.float32, 1.0)
        for average, latest in zip(running, found, strict=True):
            average.copy_(torch.add(latest.mean(0) * momentum, average, alpha=1 - momentum))
    return normalize(input, input.shape[1], weight, bias, eps)
