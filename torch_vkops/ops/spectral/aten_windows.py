"""Kernels for the window functions."""

import math
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.registry import implements
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals

aten = torch.ops.aten
_MAX_BETA = 100  # the error grows in proportion to it


def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> torch.Tensor:
    """Takes Bessel's I0(x) as the mean of exp(x cos t) over half a circle, for which a few even samples are enough."""
    dtype = torch.kaiser_window(min(length, 1), dtype=options.get("dtype"), device="cpu").dtype
    checks.needs_shader(dtype)
    if not abs(beta) <= _MAX_BETA:
        raise NoShader(f"its shaders take a beta of up to {_MAX_BETA}")
    if length <= 1:
        return torch.ones(length, **options)
    beta, span, samples = abs(beta), length if periodic else length - 1, 8 + 4 * math.isqrt(math.ceil(abs(beta)))
    single: dict[str, Any] = options | {"dtype": torch.float32}
    positions = torch.arange(length, **single)
    heights = (positions * (span - positions)).sqrt() * (2 * beta / span)
    cosines = (torch.arange(0.5, samples, **single) * (math.pi / samples)).cos()
    peak = sum(math.exp(beta * (math.cos((k + 0.5) * math.pi / samples) - 1)) for k in range(samples))
    return ((heights[:, None] * cosines - beta).exp().sum(1) / peak).to(dtype)


for _operator in (aten.kaiser_window.default, aten.kaiser_window.periodic, aten.kaiser_window.beta):
    implements(_operator)(kaiser_window)

# PyTorch composes these from several pointwise operators. Registering them caches each as a single call.
for _packet in (aten.hann_window, aten.hamming_window, aten.blackman_window, aten.bartlett_window):
    for _operator in (_packet.default, _packet.periodic):
        implements(_operator)(internals.generic_kernel(_operator))
