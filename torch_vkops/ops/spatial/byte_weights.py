"""Computes the fixed-point weights with which PyTorch's CPU kernels resize uint8 images.

Those kernels round float64 weights to 16 bits, and some fall on a tie, where the last bit of the float64 decides.
So the weights come from PyTorch's own float64 kernel, by resizing a comb of ones, rather than from a formula.

A table is int32, with a column for each pixel of the result. Its first row has the first input pixel to read, and the
other rows have the weights of that pixel and the next ones, in units of 2 ** -FRACTION_BITS.
"""

import functools
import math
from typing import Any

import numpy as np
import torch

from torch_vkops.ops.spatial.resize import MODES
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals, placeholders, transfer

FRACTION_BITS = 22  # as in spatial/resample.comp, and the most that the CPU uses
_MAX_COMB = 1 << 23  # elements, which is the input's length times the window's
_TABLES_KEPT = 64


def _computed(old: int, new: int, scale: float, mode: str, align_corners: bool, antialias: bool) -> np.ndarray:
    """Returns the table that resizes one axis from `old` pixels to `new`. A `scale` of 0 means their ratio."""
    step = 1 / scale if scale > 0 else old / new
    if align_corners:
        step = (old - 1) / (new - 1) if new > 1 else 0.0
    support = MODES[mode].taps / 2 * (max(step, 1) if antialias else 1)
    taps = math.ceil(min(2 * support, old))
    if taps * max(old, new) > _MAX_COMB:
        raise NoShader(f"its weights from {old:,} pixels to {new:,} would take too much memory")
    pixels = np.arange(new)
    centres = step * pixels + 0.5 if align_corners and not antialias else step * (pixels + 0.5)
    firsts = np.clip(np.floor(centres - support + 0.5), 0, old - taps).astype(np.int64)
    comb = np.zeros((taps, 1, 1, old))  # each image has a one in each window
    comb[np.arange(old) % taps, 0, 0, np.arange(old)] = 1
    operator = MODES[mode].antialiased if antialias else MODES[mode].operators[2]
    with internals.without_dispatch_modes():
        resized = operator.default(torch.from_numpy(comb), (1, new), align_corners, None, scale or None).numpy()
    weights = resized[(firsts + np.arange(taps)[:, None]) % taps, 0, 0, pixels]
    largest = weights.max()
    bits = next(bits for bits in range(FRACTION_BITS, -1, -1) if largest * 2**bits + 0.5 < 2**15)
    rounded = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    return np.vstack((firsts, rounded * 2 ** (FRACTION_BITS - bits))).astype(np.int32)


@functools.lru_cache(_TABLES_KEPT)
def _uploaded(*axis: Any) -> torch.Tensor:
    return transfer.to_device(torch.from_numpy(_computed(*axis)))


def table(input: torch.Tensor, dim: int, new: int, scale: float, *options: Any) -> torch.Tensor | None:
    """Returns the table that resizes `input` along `dim`, on its device, or None if that size stays the same.

    `options` are the mode, `align_corners` and `antialias`. In a compiled graph, the table becomes a constant.
    """
    if input.shape[dim] == new:
        return None
    axis: tuple[Any, ...] = int(input.shape[dim]), int(new), float(scale), *options
    if internals.is_traced(input):
        return torch.from_numpy(_computed(*axis)).to(input.device)
    placeholders.needs_host("its weights are computed on the host")
    return _uploaded(*axis)
