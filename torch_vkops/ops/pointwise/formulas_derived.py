"""Formulas for functions with no bytecode operation of their own, written to avoid cancellation and early overflow."""

import math

import torch

from torch_vkops.ops.pointwise.expression import Term, apply, cast
from torch_vkops.ops.pointwise.formulas import Value, compare, formula, unrounded, where

_LARGE = 1e4  # above this, x * x + 1 equals x * x in fp32


def _sqrt_one_minus_square(x: Term) -> Term:
    """Builds sqrt(1 - x * x) as sqrt((1 - x) * (1 + x)), which is accurate near 1 and -1."""
    return unrounded("sqrt", unrounded("mul", unrounded("sub", 1.0, x), unrounded("add", 1.0, x)))


@formula("asin")
def asin(dtype: torch.dtype, x: Term) -> Term:
    x = cast(x, dtype)
    return apply("atan2", dtype, x, _sqrt_one_minus_square(x))


@formula("acos")
def acos(dtype: torch.dtype, x: Term) -> Term:
    x = cast(x, dtype)
    return apply("atan2", dtype, _sqrt_one_minus_square(x), x)


@formula("angle")
def angle(dtype: torch.dtype, x: Term) -> Term:
    x = cast(x, dtype)
    return where(dtype, compare("lt", dtype, x, 0), math.pi, where(dtype, compare("eq", dtype, x, x), 0, x))


@formula("cosh")
def cosh(dtype: torch.dtype, x: Term) -> Term:
    root = unrounded("exp", unrounded("mul", unrounded("abs", cast(x, torch.float32)), 0.5))
    small = unrounded("div", 0.5, unrounded("mul", root, root))
    return apply("mul_add", dtype, unrounded("mul", root, 0.5), root, small)


@formula("sinh")
def sinh(dtype: torch.dtype, x: Term) -> Term:
    x = cast(x, dtype)
    return apply("mul", dtype, unrounded("tanh", x), cosh(torch.float32, x))


def _guarded_log1p(dtype: torch.dtype, x: Term, excess: Term) -> Term:
    """Builds log(1 + excess), the last step of asinh and acosh. A large x uses log(x) + log(2), to avoid overflow."""
    far = unrounded("add", unrounded("log", x), math.log(2))
    return apply("where", dtype, compare("lt", torch.float32, _LARGE, x), far, unrounded("log1p", excess))


@formula("asinh")
def asinh(dtype: torch.dtype, x: Term) -> Term:
    x = cast(x, dtype)
    size = unrounded("abs", x)
    ratio = unrounded("div", size, unrounded("add", 1.0, unrounded("sqrt", unrounded("mul_add", x, x, 1.0))))
    return apply("copysign", dtype, _guarded_log1p(torch.float32, size, unrounded("mul_add", size, ratio, size)), x)


@formula("acosh")
def acosh(dtype: torch.dtype, x: Term) -> Term:
    x = cast(x, dtype)
    less, more = unrounded("sub", x, 1.0), unrounded("add", x, 1.0)
    return _guarded_log1p(dtype, x, unrounded("mul_add", unrounded("sqrt", less), unrounded("sqrt", more), less))


@formula("atanh")
def atanh(dtype: torch.dtype, x: Term) -> Term:
    x = cast(x, dtype)
    twice = unrounded("sub", unrounded("log1p", x), unrounded("log1p", unrounded("neg", x)))
    return apply("mul", dtype, twice, 0.5)


@formula("logaddexp")
def logaddexp(dtype: torch.dtype, a: Value, b: Value) -> Term:
    a, b = cast(a, dtype), cast(b, dtype)
    gap = where(torch.float32, compare("eq", dtype, a, b), 0, unrounded("sub", a, b))  # inf - inf would be NaN
    rest = unrounded("log1p", unrounded("exp", unrounded("copysign", gap, -1.0)))
    return apply("add", dtype, unrounded("maximum", a, b), rest)
