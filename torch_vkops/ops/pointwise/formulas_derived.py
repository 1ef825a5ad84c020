"""Formulas for functions with no bytecode operation of their own, written to avoid cancellation and early overflow."""

import functools
import math
from collections.abc import Sequence

import torch

from torch_vkops.ops.pointwise.expression import Term, apply, cast
from torch_vkops.ops.pointwise.formulas import Value, compare, formula, unrounded, where

_LARGE = 1e4  # above this, x * x + 1 equals x * x in fp32
# Minimax fits, highest power first, for the formulas below. Their relative errors are 1.5e-7 and 2.3e-6.
_ERFC = [0.011691295, -0.120105945, 0.42171144, -0.6606837, 0.4137779]
_ERFC += [-0.094458655, 0.22427191, 0.23890169, 0.28282815, 0.28206587]
_ERFINV = [134269310.0, 8894644.0, -2018430.1, -185825.39, 9995.925]
_ERFINV += [2041.3672, 77.78617, -13.475845, -4.2734118, 0.5464662]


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


@formula("logit")
def logit(dtype: torch.dtype, x: Term, eps: float | None = None) -> Term:
    x = cast(x, dtype)
    if eps is not None and eps >= 0:
        low, high = cast(eps, torch.float32), unrounded("sub", 1.0, float(eps))
        x = where(torch.float32, compare("lt", torch.float32, x, low), low, unrounded("minimum", x, high))
    return apply("log", dtype, unrounded("div", x, unrounded("sub", 1.0, x)))


@formula("xlogy.Tensor")
def xlogy(dtype: torch.dtype, x: Value, y: Value) -> Term:
    """Builds x * log(y), which is 0 where x is, unless y is NaN."""
    x, y = cast(x, dtype), cast(y, dtype)
    at_zero = where(dtype, compare("eq", dtype, y, y), 0, y)
    return where(dtype, compare("eq", dtype, x, 0), at_zero, apply("mul", dtype, x, unrounded("log", y)))


def _polynomial(coefficients: Sequence[float], x: Term) -> Term:
    first, *rest = (cast(coefficient, torch.float32) for coefficient in coefficients)
    return functools.reduce(lambda total, coefficient: unrounded("mul_add", total, x, coefficient), rest, first)


@formula("erfc")
def erfc(dtype: torch.dtype, x: Term) -> Term:
    """Builds exp(-x * x) * t * P(t) with t = 2 / (2 + |x|), which stays accurate where 1 - erf(x) would be 0."""
    x, two = cast(x, dtype), cast(2.0, torch.float32)
    t = unrounded("div", two, unrounded("add", two, unrounded("abs", x)))
    bell = unrounded("exp", unrounded("neg", unrounded("mul", x, x)))
    tail = unrounded("mul", bell, unrounded("mul", t, _polynomial(_ERFC, t)))
    return apply("where", dtype, apply("signbit", torch.bool, x), unrounded("sub", two, tail), tail)


@formula("erfinv")
def erfinv(dtype: torch.dtype, x: Term) -> Term:
    """Builds x * P(t - 0.256) / t with t = 1 / sqrt(10 - log(1 - x * x)). The `abs` keeps the sign where t is 0."""
    x = cast(x, dtype)
    log = unrounded("add", unrounded("log1p", x), unrounded("log1p", unrounded("neg", x)))
    t = unrounded("rsqrt", unrounded("sub", 10.0, log))
    factor = unrounded("abs", _polynomial(_ERFINV, unrounded("sub", t, 0.256)))
    return apply("mul", dtype, x, unrounded("div", factor, t))
