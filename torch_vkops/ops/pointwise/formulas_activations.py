"""Formulas for activations.

A gate operation computes f(a) * b. f is the sigmoid for "gate", hardsigmoid for "hard_gate", the normal CDF for
"normal_gate", and GELU's tanh approximation of that CDF for "cubic_gate".
"""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.ops.common import layout
from torch_vkops.ops.pointwise.expression import Expression, Term, apply
from torch_vkops.ops.pointwise.formulas import FORMULAS, Value, compare, formula, promoted, unrounded, where
from torch_vkops.ops.pointwise.formulas_logic import clamp
from torch_vkops.plan.operand import dense_strides

aten = torch.ops.aten

formula("relu")(
    lambda dtype, x: apply("relu", dtype, x) if dtype.is_floating_point else promoted("maximum", dtype, x, 0)
)


@formula("hardtanh")
def _hardtanh(dtype: torch.dtype, x: Term, min_val: float = -1, max_val: float = 1) -> Term:
    """ReLU6 has an operation of its own, since constant bounds make a depthwise layer's epilogue quicker."""
    if dtype.is_floating_point and min_val == 0 and max_val == 6:
        return apply("relu6", dtype, x)
    return clamp(dtype, x, min_val, max_val)


formula("sigmoid")(lambda dtype, x: promoted("gate", dtype, x, 1))
formula("silu")(lambda dtype, x: apply("gate", dtype, x, x))
formula("hardsigmoid")(lambda dtype, x: apply("hard_gate", dtype, x, 1.0))
formula("hardswish")(lambda dtype, x: apply("hard_gate", dtype, x, x))


def _times(x: Term, factor: float) -> Term:
    return x if factor == 1 else unrounded("mul", x, float(factor))


def _log_one_plus_exp(x: Term) -> Term:
    return unrounded("log1p", unrounded("exp", x))


@formula("gelu")
def gelu(dtype: torch.dtype, x: Term, approximate: str = "none") -> Term:
    return apply("cubic_gate" if approximate == "tanh" else "normal_gate", dtype, x, x)


@formula("threshold")
def threshold(dtype: torch.dtype, x: Term, threshold: float, value: float) -> Term:
    return where(dtype, compare("le", torch.float32 if dtype.is_floating_point else dtype, x, threshold), value, x)


@formula("leaky_relu _prelu_kernel")
def leaky_relu(dtype: torch.dtype, x: Term, slope: Value = 0.01) -> Term:
    return apply("where", dtype, compare("lt", dtype, 0, x), x, promoted("mul", torch.float32, x, slope))


@formula("elu")
def elu(dtype: torch.dtype, x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    negative = _times(unrounded("expm1", _times(x, input_scale)), alpha * scale)
    return apply("where", dtype, compare("lt", dtype, x, 0), negative, _times(x, scale))


@formula("celu")
def celu(dtype: torch.dtype, x: Term, alpha: float = 1.0) -> Term:
    return elu(dtype, x, alpha, 1, 1 / alpha)


@formula("softplus")
def softplus(dtype: torch.dtype, x: Term, beta: float = 1, threshold: float = 20) -> Term:
    scaled = _times(x, beta)
    soft = _log_one_plus_exp(scaled)
    linear = compare("lt", torch.float32, threshold, scaled)
    return apply("where", dtype, linear, x, soft if beta == 1 else unrounded("div", soft, float(beta)))


@formula("mish")
def mish(dtype: torch.dtype, x: Term) -> Term:
    return apply("mul", dtype, x, unrounded("tanh", _log_one_plus_exp(x)))


@formula("log_sigmoid", contiguous=True)
def log_sigmoid(dtype: torch.dtype, x: Term) -> Term:
    return apply("sub", dtype, unrounded("minimum", x, 0.0), _log_one_plus_exp(unrounded("copysign", x, -1.0)))


@formula("hardshrink")
def hardshrink(dtype: torch.dtype, x: Term, lambd: float = 0.5) -> Term:
    return where(dtype, compare("le", dtype, apply("abs", dtype, x), lambd), 0, x)


@formula("softshrink")
def softshrink(dtype: torch.dtype, x: Term, lambd: float = 0.5) -> Term:
    return apply("sub", dtype, x, clamp(torch.float32, x, -lambd, lambd))


def glu(input: torch.Tensor | Expression, dim: int = -1) -> Expression:
    x = Expression.of(input)
    if not x.shape:
        raise RuntimeError("glu does not support 0-dimensional tensors")
    dim = checks.dimension("glu", dim, len(x.shape))
    if x.shape[dim] % 2:
        raise RuntimeError(f"glu: Halving dimension must be even, but dimension {dim} is size {x.shape[dim]}")
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise NotImplementedError(f"glu: input cannot be {x.dtype}")
    half = x.shape[dim] // 2
    value, gate = x.viewed(lambda t: t.narrow(dim, 0, half)), x.viewed(lambda t: t.narrow(dim, half, half))
    strides = dense_strides(value.shape, layout.result_order(value.shape, [value.layout]))
    return Expression(promoted("gate", x.dtype, gate.term, value.term), value.shape, strides, x.device)


FORMULAS[aten.glu.default] = glu
