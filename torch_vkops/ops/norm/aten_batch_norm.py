"""Kernels for batch norm, which is a pointwise formula once its statistics are known.

Training that updates running statistics falls back to the CPU.
"""

from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.ops.common import window
from torch_vkops.ops.pointwise.expression import Expression, Term, apply, evaluate
from torch_vkops.ops.pointwise.formulas import FORMULAS, dry_run, unrounded
from torch_vkops.ops.reduce.reduce import reduce_pair
from torch_vkops.plan.operand import channels_last_order, dense_strides, is_dense
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals

aten = torch.ops.aten
TensorLike = torch.Tensor | Expression
_without_training = aten._native_batch_norm_legit_no_training.default


def _per_channel(name: str, values: TensorLike, input: Expression) -> Term:
    """Checks a vector with one value per channel, and returns its term, shaped to broadcast against `input`."""
    if values.shape != input.shape[1:2]:
        raise RuntimeError(f"batch_norm: {name} should contain {input.shape[1]} elements, but has shape {values.shape}")
    return Expression.of(values).viewed(lambda t: t.view(t.shape[0], *[1] * (len(input.shape) - 2))).term


def _result_strides(input: Expression) -> tuple[int, ...]:
    """Returns the strides that PyTorch's CPU batch norm gives its result."""
    shape, strides = input.layout
    last = channels_last_order(len(shape))
    if len(shape) not in (4, 5) or 0 in shape or is_dense(shape, strides):
        return dense_strides(shape)
    channels_last = is_dense(shape, strides, last) or window.suggests_last(shape, strides)
    return dense_strides(shape, last if channels_last else None)


def formula(
    input: TensorLike,
    weight: TensorLike | None,
    bias: TensorLike | None,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Expression:
    """Returns batch norm in eval mode as a pointwise expression."""
    x = Expression.of(input)
    if training:
        raise NoShader("its shader uses running statistics, and so is only for eval mode")
    if running_mean is None or running_var is None:
        raise RuntimeError("batch_norm: running_mean and running_var must be defined in evaluation mode")
    if len(x.shape) < 2:
        raise IndexError(f"batch_norm: input must have at least 2 dimensions, but has shape {x.shape}")
    given = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    checks.same_device("batch_norm", input=x, **given)
    terms = {name: _per_channel(name, values, x) for name, values in given.items() if values is not None}
    dry_run(aten.batch_norm.default, x, *given.values(), False, 0.0, eps, False)
    scale = unrounded("rsqrt", unrounded("add", terms["running_var"], float(eps)))
    if weight is not None:
        scale = unrounded("mul", scale, terms["weight"])
    term = apply("mul_add", x.dtype, unrounded("sub", x.term, terms["running_mean"]), scale, terms.get("bias", 0.0))
    return Expression(term, x.shape, _result_strides(x), x.device)


FORMULAS[aten.batch_norm.default] = formula


@overrides(aten.batch_norm.default)
def batch_norm(*args: Any) -> torch.Tensor:
    """Runs batch norm in eval mode. PyTorch's composite kernel takes the calls for which this raises `NoShader`."""
    if args[0].dim() < 2:
        raise NoShader("input has fewer than 2 dimensions, which PyTorch accepts only if it is empty")
    if not internals.is_traced(args[0]):
        return evaluate(formula(*args))
    *_, running_mean, running_var, training, momentum, eps, _ = args
    if training or running_mean is None or running_var is None:
        raise NoShader("it is training, or has no running statistics")
    return _without_training(*args[:5], momentum, eps)[0]  # the compiler can fold this into a convolution


def _with_batch_statistics(
    input: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Normalises by the batch's own statistics, and also returns the mean and the reciprocal deviation.

    PyTorch decomposes instance norm into this whenever grad mode is on, as it is for a plain `model(x)`.
    """
    checks.needs_shader(input.dtype)
    checks.same_device("batch_norm", input=input, weight=weight, bias=bias)
    saved = dry_run(aten.native_batch_norm.default, input, weight, bias, None, None, True, 0.0, eps)[0][1]
    variance, mean = reduce_pair(input, "var", [0, *range(2, input.dim())], False, torch.float32, 0.0)
    weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
    result = evaluate(formula(input, weight, bias, mean, variance, False, 0.0, eps))
    return result, mean.to(saved), (variance + eps).rsqrt().to(saved)


@implements(aten.native_batch_norm.default)
@implements(aten._native_batch_norm_legit.default)
def native_batch_norm(*args: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the result and the batch's statistics, which are empty in eval mode."""
    input, weight, bias, running_mean, running_var, training, _, eps = args
    if training and running_mean is None and running_var is None and input.dim() > 1 and input.numel():
        return _with_batch_statistics(input, weight, bias, eps)
    return evaluate(formula(*args)), running_mean.new_empty(0), running_mean.new_empty(0)


@implements(aten._native_batch_norm_legit.no_stats)
def native_batch_norm_without_statistics(*args: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return native_batch_norm(*args[:3], None, None, *args[3:])


@implements(_without_training)
def native_batch_norm_without_training(*args: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return native_batch_norm(*args[:5], False, *args[5:])


@implements(aten._batch_norm_no_update.default)
def batch_norm_without_update(*args: Any) -> tuple[torch.Tensor, ...]:
    return *native_batch_norm_without_training(*args), args[0].new_empty(0, dtype=torch.uint8)
