"""Plans evenly spaced values, for `arange` and `linspace`.

The shader computes them in 64-bit fixed point, so that a float is not rounded until the end.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Planner

_BITS = 62  # of a fixed-point magnitude
_DOUBLE_NOISE = 2 ** (_BITS - 52)  # fixed-point units by which the arguments, which are doubles, may be off
_FLOAT_BITS, _FLOAT_EXPONENTS = 24, range(-126, 127 - _BITS)


def _words(value: Fraction) -> tuple[int, int]:
    """Rounds to a 64-bit two's complement integer, and returns its (low, high) words."""
    high, low = divmod(round(value) % 2**64, 2**32)
    return low, high


def plan_ramp(planner: Planner, result: Operand, first: Fraction, step: Fraction, exact: Sequence[Fraction]) -> None:
    """Plans `result[i] = first + i * step`, for a contiguous result that is not empty.

    `exact` lists the end points that must keep their precision. If one is too small for the fixed point, this raises
    `NoShader`.
    """
    last, exponent, noise = first + step * (result.numel - 1), 0, max(result.numel, _DOUBLE_NOISE)
    if result.dtype.is_floating_point:
        exponent = math.frexp(max(abs(first), abs(last)))[1] - _BITS
        unit = Fraction(2) ** exponent
        if exponent not in _FLOAT_EXPONENTS or any(0 < abs(end) / unit < max(noise, 2**_FLOAT_BITS) for end in exact):
            raise NoShader("its values are too small, too large or too far apart for 64-bit fixed point")
        first, last, step = first / unit, last / unit, step / unit
    planner.launch_each(
        "ramp",
        result.numel,
        TYPE=result.code,
        target=result,
        first=_words(first),
        last=_words(last),
        step=_words(step),
        middle=(result.numel + 1) // 2,
        exponent=exponent,
        noise=noise,
    )
