"""The activations that shaders can fuse, in the order of include/activation.glsl."""

import functools
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F

REFERENCES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu1": lambda x: x.clamp(-1, 1),
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
}
CODES = {name: code for code, name in enumerate(REFERENCES)}
PUBLIC = ("none", "relu", "relu1", "relu6")


def check(operator: str, name: str, dtype: torch.dtype, allowed: Collection[str]) -> None:
    if name not in allowed:
        raise ValueError(f"{operator}: activation must be one of {', '.join(map(repr, allowed))}, but got {name!r}")
    if name != "none" and not dtype.is_floating_point:
        raise RuntimeError(f"{operator}: activation {name!r} needs a floating-point input, but got {dtype}")


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """References compute 16-bit types in fp32 and round once, as the shaders do."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
