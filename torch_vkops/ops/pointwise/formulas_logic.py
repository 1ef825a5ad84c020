"""Formulas for comparisons, selection, clamping, and logical and bitwise operators."""

import functools
import math

import torch

from torch_vkops.ops.pointwise.expression import Term, apply, cast
from torch_vkops.ops.pointwise.formulas import Value, compare, formula, promoted, where


def _reflected(comparison: str, dtype: torch.dtype, a: Value, b: Value) -> Term:
    """Compares with the operands swapped, which makes `gt` from `lt` and `ge` from `le`."""
    return compare(comparison, dtype, b, a)


def _logical(operation: str, dtype: torch.dtype, a: Value, b: Value) -> Term:
    return promoted(operation, torch.bool, cast(a, dtype), cast(b, dtype))


for _name in ("eq", "ne", "lt", "le"):
    formula(f"{_name}.Tensor {_name}.Scalar", compares=True)(functools.partial(compare, _name))
for _name, _mirror in (("gt", "lt"), ("ge", "le")):
    formula(f"{_name}.Tensor {_name}.Scalar", compares=True)(functools.partial(_reflected, _mirror))
for _name in ("and", "or", "xor"):
    formula(f"logical_{_name}", compares=True)(functools.partial(_logical, f"bitwise_{_name}"))
    formula(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor")(
        functools.partial(promoted, f"bitwise_{_name}")
    )
for _name, _symbol in (("bitwise_left_shift", "__lshift__"), ("bitwise_right_shift", "__rshift__")):
    formula(f"{_name}.Tensor {_name}.Tensor_Scalar {_name}.Scalar_Tensor {_symbol}.Tensor {_symbol}.Scalar")(
        functools.partial(promoted, _name)
    )

formula("logical_not")(lambda dtype, x: compare("eq", x.dtype, x, 0))
formula("bitwise_not")(lambda dtype, x: promoted("bitwise_xor", dtype, x, -1))
formula("isnan")(lambda dtype, x: compare("ne", x.dtype, x, x))
formula("where.self where.ScalarSelf where.ScalarOther where.Scalar")(where)
formula("maximum clamp_min clamp_min.Tensor")(lambda dtype, a, b: promoted("maximum", dtype, a, b))
formula("minimum clamp_max clamp_max.Tensor")(lambda dtype, a, b: promoted("minimum", dtype, a, b))


@formula("masked_fill.Scalar masked_fill.Tensor", contiguous=True)
def masked_fill(dtype: torch.dtype, x: Value, mask: Value, value: Value) -> Term:
    return where(dtype, mask, value, x)


@formula("signbit")
def signbit(dtype: torch.dtype, x: Term) -> Term:
    return apply("signbit", dtype, x) if x.dtype.is_floating_point else compare("lt", x.dtype, x, 0)


def _against_infinity(comparison: str, prepare: str, dtype: torch.dtype, x: Term) -> Term:
    """Applies the operation `prepare` to `x`, and compares the result with +inf."""
    return compare(comparison, torch.float32, promoted(prepare, torch.float32, x), math.inf)


formula("isinf")(functools.partial(_against_infinity, "eq", "abs"))
formula("isfinite")(functools.partial(_against_infinity, "lt", "abs"))
formula("isposinf")(functools.partial(_against_infinity, "eq", "copy"))
formula("isneginf")(functools.partial(_against_infinity, "eq", "neg"))


@formula("clamp clamp.Tensor")
def clamp(dtype: torch.dtype, x: Value, min: Value | None = None, max: Value | None = None) -> Term:
    if dtype.is_floating_point and min is not None and max is not None:
        return promoted("clamp", dtype, x, min, max)
    raised = cast(x, dtype) if min is None else promoted("maximum", dtype, x, min)
    return raised if max is None else promoted("minimum", dtype, raised, max)


def _ignoring_nan(operation: str, dtype: torch.dtype, a: Value, b: Value) -> Term:
    """Builds a maximum or minimum that returns the other operand if one is NaN."""
    a, b = cast(a, dtype), cast(b, dtype)
    if dtype.is_floating_point:
        a, b = (where(dtype, compare("ne", dtype, x, x), other, x) for x, other in ((a, b), (b, a)))
    return promoted(operation, dtype, a, b)


formula("fmax")(functools.partial(_ignoring_nan, "maximum"))
formula("fmin")(functools.partial(_ignoring_nan, "minimum"))


@formula("nan_to_num")
def nan_to_num(
    dtype: torch.dtype, x: Term, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Term:
    if not dtype.is_floating_point:
        return apply("copy", dtype, x)
    result, largest = where(dtype, compare("ne", dtype, x, x), nan or 0, x), torch.finfo(dtype).max
    for sign, given in ((1, posinf), (-1, neginf)):
        result = where(
            dtype, compare("eq", dtype, x, sign * math.inf), sign * largest if given is None else given, result
        )
    return result
