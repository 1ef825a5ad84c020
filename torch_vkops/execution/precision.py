"""Reads PyTorch's setting for the precision of fp32 matmuls. A cache of plans must have `current()` in its key."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from torch_vkops.runtime.adapters import Limits
from torch_vkops.torch_device import internals

# "tf32" after `set_float32_matmul_precision("high")` or its equivalents. Convolutions follow it too, and not cuDNN's
# setting, which gives up precision by default.
current = functools.partial(internals.fp32_precision, "cuda", "matmul")


@contextlib.contextmanager
def high() -> Iterator[None]:
    """Sets the precision to "high" inside the block, for our device and for CUDA's matmuls."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = current(), "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before


def applied_to(limits: Limits) -> Limits:
    """Returns the limits to plan with under the current setting."""
    return replace(limits, splits_float32=True) if limits.bfloat16_fragment and current() == "tf32" else limits
