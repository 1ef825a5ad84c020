"""The 8-bit floating types, which shaders can cast but not compute in."""

import functools
import math

import torch

from torch_vkops.plan.operand import TYPE_CODES

# In the order of their codes in copy/copy_float8.comp, whose kinds follow those of the other types.
DTYPES = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu
CODES = TYPE_CODES | {dtype: kind << 8 | 1 for kind, dtype in enumerate(DTYPES, 5)}


@functools.cache
def _too_large(dtype: torch.dtype) -> int:
    """Asks the CPU for the bits of a value beyond a type's range: the largest value, infinity or NaN."""
    return int(torch.full((1,), math.inf, dtype=torch.float32, device="cpu").to(dtype).view(torch.uint8))


def constants(source: torch.dtype, target: torch.dtype) -> dict[str, int]:
    """Returns the specialization constants of a cast."""
    return {"FROM": CODES[source], "TO": CODES[target], "TOO_LARGE": _too_large(target) if target in DTYPES else 0}
