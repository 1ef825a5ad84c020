"""Formulas for arithmetic and the usual mathematical functions."""

import functools
from typing import Any

import torch

from torch_vkops.ops.common import layout
from torch_vkops.ops.pointwise.expression import Expression, Term, apply, cast, needs_bytecode_dtype
from torch_vkops.ops.pointwise.formulas import FORMULAS, Value, compare, formula, promoted, unrounded, where
from torch_vkops.plan.operand import dense_strides
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten

for _name in (
    "sqrt",
    "rsqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "tanh",
    "erf",
    "atan2",
):
    formula(_name)(functools.partial(promoted, _name))
formula("fmod.Tensor fmod.Scalar")(functools.partial(promoted, "fmod"))
formula("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(functools.partial(promoted, "remainder"))
formula("copysign.Tensor copysign.Scalar")(functools.partial(promoted, "copysign"))
formula("pow.Tensor_Tensor")(functools.partial(promoted, "pow"))
formula("pow.Scalar", contiguous=True)(functools.partial(promoted, "pow"))


def _rounded(operation: str, dtype: torch.dtype, x: Term) -> Term:
    """Applies a rounding operation, which leaves integers unchanged."""
    return apply(operation if dtype.is_floating_point else "copy", dtype, x)


for _name in ("floor", "ceil", "round", "trunc"):
    formula(_name)(functools.partial(_rounded, _name))


@formula("add.Tensor add.Scalar")
def add(dtype: torch.dtype, a: Value, b: Value, alpha: float = 1) -> Term:
    if alpha == 1:
        return promoted("add", dtype, a, b)
    if dtype.is_floating_point:
        return promoted("mul_add", dtype, b, alpha, a)
    return promoted("add", dtype, a, promoted("mul", dtype, b, alpha))


@formula("sub.Tensor sub.Scalar")
def sub(dtype: torch.dtype, a: Value, b: Value, alpha: float = 1) -> Term:
    return promoted("sub", dtype, a, b) if alpha == 1 else add(dtype, a, b, -alpha)


formula("rsub.Scalar")(lambda dtype, a, b, alpha=1: sub(dtype, b, a, alpha))
FORMULAS[aten.rsub.Tensor] = lambda a, b, alpha=1: FORMULAS[aten.sub.Tensor](b, a, alpha=alpha)


def _scaled(operation: str, dtype: torch.dtype, a: Value, by: Value) -> Term:
    """Multiplies or divides `a` by `by`. A `by` that is a number or a wider 0-dim float is not rounded to 16 bits."""
    if not dtype.is_floating_point:
        return promoted(operation, dtype, a, by)
    wide = not isinstance(by, Term) or by.dtype.is_floating_point
    return apply(operation, dtype, cast(a, dtype), cast(by, torch.float32 if wide else dtype))


formula("mul.Tensor mul.Scalar")(functools.partial(_scaled, "mul"))
formula("floor_divide floor_divide.Scalar")(functools.partial(_scaled, "floor_divide"))


@formula("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(dtype: torch.dtype, a: Value, b: Value, rounding_mode: str | None = None) -> Term:
    if rounding_mode != "trunc":
        return _scaled("floor_divide" if rounding_mode else "div", dtype, a, b)
    if not dtype.is_floating_point:
        return promoted("trunc_divide", dtype, a, b)
    quotient = promoted("div", dtype, a, b) if isinstance(b, Term) else _scaled("div", torch.float32, a, b)
    return apply("trunc", dtype, quotient)


@formula("reciprocal")
def reciprocal(dtype: torch.dtype, x: Term) -> Term:
    return promoted("div", dtype, 1, x)


@formula("pow.Tensor_Scalar")
def power(dtype: torch.dtype, x: Term, exponent: float) -> Term:
    x = cast(x, dtype)
    if exponent == 2:
        return promoted("mul", dtype, x, x)
    if dtype.is_floating_point:
        if exponent == 3:
            return apply("mul", dtype, unrounded("mul", x, x), x)
        if exponent in (0.5, -0.5):
            return apply("sqrt" if exponent > 0 else "rsqrt", dtype, x)
        if exponent == -1:
            return reciprocal(dtype, x)
    return promoted("pow", dtype, x, exponent)


@formula("neg")
def neg(dtype: torch.dtype, x: Term) -> Term:
    return apply("neg", dtype, x) if dtype.is_floating_point else promoted("sub", dtype, 0, x)


@formula("abs")
def absolute(dtype: torch.dtype, x: Term) -> Term:
    if dtype.is_floating_point:
        return apply("abs", dtype, x)
    return apply("int_maximum", dtype, x, neg(torch.int64, x))


@formula("sign sgn")
def sign(dtype: torch.dtype, x: Term) -> Term:
    if dtype.is_floating_point:
        return where(dtype, compare("lt", dtype, 0, absolute(dtype, x)), apply("copysign", dtype, 1.0, x), 0)
    return apply("int_minimum", dtype, apply("int_maximum", dtype, x, -1), 1)


@formula("frac")
def frac(dtype: torch.dtype, x: Term) -> Term:
    return apply("sub", dtype, x, unrounded("trunc", x))


@formula("round.decimals")
def round_to_decimals(dtype: torch.dtype, x: Term, decimals: int) -> Term:
    if not dtype.is_floating_point or abs(decimals) > 38:
        raise NoShader("its shader rounds only floats, to at most 38 decimals")
    there, back, scale = *(("mul", "div") if decimals >= 0 else ("div", "mul")), 10.0 ** abs(decimals)
    return apply(back, dtype, unrounded("round", unrounded(there, x, scale)), scale)


@formula("atan")
def atan(dtype: torch.dtype, x: Term) -> Term:
    return promoted("atan2", dtype, x, 1)


@formula("lerp.Scalar lerp.Tensor")
def lerp(dtype: torch.dtype, start: Value, end: Value, weight: Value) -> Term:
    """Interpolates from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    start, end, weight = cast(start, dtype), cast(end, dtype), cast(weight, torch.float32)
    near = apply("lt", torch.bool, unrounded("abs", weight), 0.5)
    slope = where(torch.float32, near, weight, unrounded("sub", weight, 1.0))
    return apply("mul_add", dtype, slope, unrounded("sub", end, start), where(dtype, near, start, end))


def _add_scaled(operation: str, dtype: torch.dtype, x: Value, a: Value, b: Value, value: float = 1) -> Term:
    """Builds x + value * a * b for `addcmul`, or x + value * a / b for `addcdiv`."""
    inner = torch.float32 if dtype.is_floating_point else dtype
    x, a, b = (cast(operand, dtype) for operand in (x, a, b))
    term = promoted(operation, inner, a if value == 1 else promoted("mul", inner, value, a), b)
    return apply("add" if dtype.is_floating_point else "int_add", dtype, x, term)


formula("addcmul")(functools.partial(_add_scaled, "mul"))
formula("addcdiv")(functools.partial(_add_scaled, "div"))


def to_copy(
    input: torch.Tensor | Expression,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **others: Any,
) -> Expression:
    """Returns a cast or clone as an expression, so that the compiler can fuse it."""
    x = Expression.of(input)
    needs_bytecode_dtype(x.dtype)
    if device not in (None, x.device) or others.get("layout") not in (None, torch.strided) or others.get("pin_memory"):
        raise NoShader("it changes the tensor's device or layout, or pins it")
    if memory_format in (None, torch.preserve_format):
        strides = dense_strides(x.shape, layout.result_order(x.shape, [x.layout]))
    else:
        strides = torch.empty(x.shape, device="meta", memory_format=memory_format).stride()
    return Expression(cast(x.term, dtype or x.dtype), x.shape, strides, x.device)


FORMULAS[aten._to_copy.default] = FORMULAS[aten.clone.default] = to_copy
