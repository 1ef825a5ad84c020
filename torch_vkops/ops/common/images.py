"""Helpers for pooling, resizing and padding, which process each channel of a (batch, channels, *spatial) alone."""

from collections.abc import Sequence

import torch

from torch_vkops.ops.common.window import empty, is_channels_last
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import FLOATS, Operand, channels_last_order
from torch_vkops.plan.planner import Planner, check_representable


def check_dtype(operator: str, dtype: torch.dtype, integers: Sequence[torch.dtype]) -> None:
    """Raises unless `dtype` is a real floating dtype or one of `integers`."""
    if dtype not in (*FLOATS, torch.float64, *integers):
        raise NotImplementedError(f"{operator}: input cannot be {dtype}")


def memory_format(input: torch.Tensor) -> torch.memory_format:
    """Returns the memory format that PyTorch suggests for a result computed from `input`."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return formats[input.dim()] if is_channels_last(input) else torch.contiguous_format


def result(input: torch.Tensor, sides: Sequence[int]) -> torch.Tensor:
    """Returns an empty tensor like `input`, with `sides` as the sizes of its last dimensions."""
    shape = (*input.shape[: input.dim() - len(sides)], *sides)
    check_representable("a result of shape", shape)
    return empty(input, shape, is_channels_last(input))


def dense(planner: Planner, result: Operand, input: Operand) -> tuple[Operand, int]:
    """Returns `input` as a dense (outer, *spatial, inner) in the memory format of `result`, and `inner`.

    `inner` is the number of channels for channels_last, and otherwise 1. A copy is planned if one is needed.
    """
    last = channels_last_order(len(input.shape))
    if len(last) >= 4 and result.is_dense(last) and not (result.is_dense() and input.is_dense()):
        return strided.dense(planner, input, last), input.shape[1]
    return strided.dense(planner, input), 1
