"""A plan for evenly spaced values. They are worked out in 64-bit fixed point, so only the last step rounds."""

import math
from collections.abc import Sequence
from fractions import Fraction

from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Planner

_BITS = 62
_DOUBLE_NOISE = 2 ** (_BITS - 52)  # units by which the arguments, being doubles, may be off
_FLOAT_BITS, _FLOAT_EXPONENTS = 24, range(-126, 127 - _BITS)


def _words(value: Fraction) -> tuple[int, int]:
    high, low = divmod(round(value) % 2**64, 2**32)
    return low, high


def ramp(planner: Planner, result: Operand, first: Fraction, step: Fraction, exact: Sequence[Fraction]) -> None:
    """`result` is contiguous and not empty. The ends in `exact` keep their precision even if they are tiny."""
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
