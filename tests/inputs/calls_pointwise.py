"""Calls of the pointwise functions."""

import torch
import torch.nn.functional as F
from draws import call
from support import FLOATS, INTEGERS
from table import ANY, NUMBERS, WHOLE, add, alike, at_least_1, each, itself, magnitudes, one, with_number


def operands(c):
    return sum(t.abs() for t in c.tensors) + c.run().abs()


def two(d):
    return (x := d.input()), d.like(x, d.one_of(d.dtype, d.dtype, d.dtype, torch.int16, torch.bool))


def divisors(d):
    """Integer division by 0, or of the least integer by -1, may end the process on the CPU."""
    x, y = alike(2)(d)
    return x, y if y.is_floating_point() else d.laid_out(torch.where((y == 0) | (y == -1), 7, y))


add("unary", ANY, **each("sign sgn isfinite isinf isnan isneginf isposinf signbit logical_not nan_to_num", one))
add("unary", NUMBERS, **each("abs neg ceil floor round trunc relu relu6", one))
add("unary", FLOATS, **each("frac hardtanh hardshrink", one))
add("unary", INTEGERS, **each("bitwise_not", one))
add(
    "functions",
    ANY,
    itself,
    **each("acos acosh asin asinh atan atanh cos cosh erf exp exp2 expm1 log log10 log1p", one),
)
add("functions", ANY, itself, **each("log2 reciprocal rsqrt sigmoid sin sinh sqrt tan tanh", one))
add("functions", ANY, itself, **each("erfc erfinv", one))
add("activations", FLOATS, itself, **each("celu elu selu leaky_relu logsigmoid mish silu softplus softshrink", one))
add("activations", FLOATS, at_least_1, **each("hardsigmoid", one))
add("activations", FLOATS, operands, 1e30, True, **each("gelu hardswish", one))
add("activations", FLOATS, operands, 1e12, True, gelu_tanh=lambda d: call(F.gelu, d.input(), approximate="tanh"))
add(
    "activations",
    FLOATS,
    itself,
    1e15,
    glu=lambda d: call(F.glu, x := d.input(1), d.dim(x)),
    prelu=lambda d: call(F.prelu, x := d.input(2), d.tensor(d.one_of(1, x.shape[1]))),
    threshold=lambda d: call(F.threshold, d.input(), d.number(), d.number()),
)
add("logic", ANY, **each("eq ne ge gt le lt logical_and logical_or logical_xor maximum minimum fmax fmin", two))
add("logic", ANY, **each("eq__with_number gt__with_number", with_number))
add("logic", NUMBERS, **each("clamp_min clamp_max", with_number), **each("clamp", alike(3)))
add("logic", INTEGERS, **each("bitwise_and bitwise_or bitwise_xor", alike(2)))
add("logic", WHOLE, **each("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__", alike(2)))
add(
    "logic",
    ANY,
    where=lambda d: call(torch.where, d.like(x := d.input(), torch.bool), x, d.like(x)),
    masked_fill=lambda d: call(torch.masked_fill, x := d.input(), d.like(x, torch.bool), d.number()),
)
add("logic", NUMBERS, isin=lambda d: call(torch.isin, d.input(), d.tensor(d.size()), invert=d.flag()))
add("arithmetic", NUMBERS, itself, **each("add mul div copysign atan2", two), **each("sub rsub", alike(2)))
add("arithmetic", NUMBERS, itself, **each("add__with_number mul__with_number pow__with_number", with_number))
add("arithmetic", NUMBERS, itself, 1e15, **each("fmod remainder floor_divide", divisors))
add("arithmetic", FLOATS, itself, **each("pow", alike(2)))
add("arithmetic", WHOLE, **each("div__with_rounding", lambda d: (*divisors(d), {"rounding_mode": "trunc"})))
add("arithmetic", NUMBERS, magnitudes, 1e30, **each("add__with_alpha", lambda d: (*alike(2)(d), {"alpha": 3})))
add("arithmetic", FLOATS, at_least_1, **each("logaddexp", alike(2)))
add("arithmetic", FLOATS, magnitudes, 1e15, **each("addcmul addcdiv", alike(3)))
add(
    "arithmetic",
    FLOATS,
    lambda c: sum(map(abs, c.args[:2])) * (1 + c.args[2].abs()),
    1e15,
    True,
    **each("lerp", alike(3)),
)
