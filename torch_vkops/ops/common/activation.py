"""The activations that convolutions and matmuls can fuse."""

from collections.abc import Collection
from typing import Any

import torch

aten = torch.ops.aten

# The PyTorch calls that compute each activation, as (operator, *arguments after the input).
# include/activation.glsl has a specialization constant for each activation, with its name in capitals.
SPELLINGS: dict[str, list[tuple[Any, ...]]] = {
    "relu": [(aten.relu.default,), (aten.clamp_min.default, 0), (aten.clamp.default, 0, None)],
    "relu1": [(aten.clamp.default, -1, 1), (aten.hardtanh.default, -1, 1)],
    "relu6": [(aten.hardtanh.default, 0, 6), (aten.clamp.default, 0, 6)],
    "silu": [(aten.silu.default,)],
    "gelu": [(aten.gelu.default, "none")],
    "gelu_tanh": [(aten.gelu.default, "tanh")],
    "hardswish": [(aten.hardswish.default,)],
    "sigmoid": [(aten.sigmoid.default,)],
}
NAMES = ("none", *SPELLINGS)
PUBLIC = NAMES[:4]  # the activations that the public operators accept


def check(operator: str, name: str, dtype: torch.dtype, allowed: Collection[str]) -> None:
    if name not in allowed:
        raise ValueError(f"{operator}: activation must be one of {', '.join(map(repr, allowed))}, but got {name!r}")
    if name != "none" and not dtype.is_floating_point:
        raise RuntimeError(f"{operator}: activation {name!r} needs a floating-point input, but got {dtype}")


def reference(name: str, sums: torch.Tensor) -> torch.Tensor:
    """Applies an activation on the CPU, using its first entry in `SPELLINGS`."""
    if name == "none":
        return sums
    operator, *more = SPELLINGS[name][0]
    return operator(sums, approximate=more[0]) if operator is aten.gelu.default else operator(sums, *more)


def constants(name: str) -> dict[str, bool]:
    """Returns the specialization constants that turn an activation on."""
    return {} if name == "none" else {name.upper(): True}
