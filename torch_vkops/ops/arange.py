"""A plan for evenly spaced values. They are worked out in 64-bit fixed point, so only the last step rounds."""

import math
from fractions import Fraction

from torch_vkops.kernels.operand import Operand
from torch_vkops.kernels.plan import NoShader, Planner
from torch_vkops.ops import checks

_BITS = 62
_DOUBLE_NOISE = 2 ** (_BITS - 52)  # units by which the arguments, being doubles, may be off
_FLOAT_BITS, _FLOAT_EXPONENTS = 24, range(-126, 127 - _BITS)


def _words(value: Fraction) -> tuple[int, int]:
    high, low = divmod(round(value) % 2**64, 2**32)
    return low, high


def ramp(planner: Planner, result: Operand, first: Fraction, step: Fraction) -> None:
    """`result` is a contiguous vector that is not empty. If it is of integers, so are the other two."""
    checks.needs_shader(result.dtype, integers=True)
    last, exponent, noise = first + step * (result.numel - 1), 0, max(result.numel, _DOUBLE_NOISE)
    if result.dtype.is_floating_point:
        exponent = math.frexp(max(abs(first), abs(last)))[1] - _BITS
        first, last, step = (value / Fraction(2) ** exponent for value in (first, last, step))
        if exponent not in _FLOAT_EXPONENTS or any(
            0 < abs(end) < (noise if end.denominator == 1 else max(noise, 2**_FLOAT_BITS)) for end in (first, last)
        ):
            raise NoShader("its values are too small, too large or too far apart for 64-bit fixed point")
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
