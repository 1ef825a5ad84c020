"""The window of a convolution or pooling, and the argument checks that convolutions share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_vkops.dispatch import checks
from torch_vkops.plan.operand import channels_last_order
from torch_vkops.plan.planner import check_indexable, check_representable

CHANNELS_LAST = (0, 2, 3, 1)
Sides = tuple[int, ...]


class Window(NamedTuple):
    """A sliding window. Each field is (height, width) or (depth, height, width). `size` is PyTorch's `kernel_size`."""

    size: Sides
    stride: Sides
    padding: Sides
    dilation: Sides

    @property
    def span(self) -> Sides:
        """The lengths that the window covers, dilation included."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True))

    def padded(self, image: Sequence[int]) -> Sides:
        """Returns the size of an image with this window's padding on both sides."""
        return tuple(side + 2 * padding for side, padding in zip(image, self.padding, strict=True))

    def constants(self, image: Sequence[int]) -> dict[str, int]:
        """Returns the specialization constants of include/window.glsl.

        A stride or dilation that is never applied may be too large for 32 bits, and is replaced by 1.
        """
        constants = {}
        for i, axis in enumerate("DHW"[-len(image) :]):
            padded = self.padded(image)[i]
            check_indexable("the padded height or width of the input", padded)
            constants[f"KERNEL_{axis}"], constants[f"PADDING_{axis}"] = self.size[i], self.padding[i]
            constants[f"STRIDE_{axis}"] = self.stride[i] if self.stride[i] < 1 << 31 else 1
            constants[f"DILATION_{axis}"] = self.dilation[i] if self.size[i] > 1 else 1
        return constants


def window(
    operator: str, size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Window:
    """Checks a user's stride, padding and dilation, each one integer or one for each axis, and returns the `Window`."""
    return Window(
        tuple(size),
        checks.per_axis(operator, "stride", stride, 1, len(size)),
        checks.per_axis(operator, "padding", padding, 0, len(size)),
        checks.per_axis(operator, "dilation", dilation, 1, len(size)),
    )


def check_rank(operator: str, rank: int = 4, **tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise RuntimeError(f"{operator}: {name} must have {rank} dimensions, but has shape {tuple(tensor.shape)}")


def suggests_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether PyTorch takes a layout for channels-last: its dimensions nest in that order, and not by accident."""
    if len(shape) not in (4, 5) or strides[1] == 0 or any(size == 0 for size in shape):
        return False
    span = 0
    for dim in reversed(channels_last_order(len(shape))):
        if strides[dim] < span or (dim == 0 and span == strides[1]):  # the second is a shape (N, 1, 1, 1)
            return False
        span = strides[dim] * shape[dim]
    return True


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether PyTorch suggests channels_last for a tensor of rank 4, or channels_last_3d for one of rank 5."""
    return suggests_last(tensor.shape, tensor.stride())


def empty(input: torch.Tensor, shape: Sequence[int], channels_last: bool) -> torch.Tensor:
    """Returns an empty tensor with the dtype and device of `input`."""
    if not channels_last:
        return input.new_empty(shape)
    order = channels_last_order(len(shape))  # unlike in `dense_strides`, PyTorch lets a size of 0 give strides of 0
    strides = [math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]
    return input.new_empty_strided(shape, strides)


def result(
    operator: str, input: torch.Tensor, bias: torch.Tensor | None, channels: int, window: Window, channels_last: bool
) -> torch.Tensor:
    """Checks a convolution's dtype, bias and sizes, and returns its empty result, which has `channels` channels."""
    checks.arithmetic(operator, "input", input.dtype)
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != channels):
        raise RuntimeError(f"{operator}: bias must have shape ({channels},), but has {tuple(bias.shape)}")
    if any(size < 1 for size in window.size):
        raise RuntimeError(f"{operator}: weight has an empty kernel, of size {window.size}")
    padded = window.padded(input.shape[2:])
    if any(side < span for side, span in zip(padded, window.span, strict=True)):
        raise RuntimeError(
            f"{operator}: weight's kernel spans {window.span} with its dilation, "
            f"which is more than the size of input with its padding, {padded}"
        )
    if input.numel() == 0 and input.shape[0] != 0 and input.shape[1] != 0:
        raise RuntimeError(f"{operator}: only input's batch or channels may be empty, but it is {tuple(input.shape)}")
    image = [(padded[i] - window.span[i]) // window.stride[i] + 1 for i in range(len(padded))]
    shape = (input.shape[0], channels if input.shape[1] != 0 else 0, *image)  # PyTorch's rule for no input channels
    check_representable(f"{operator}: with this padding, a result of shape", shape)
    return empty(input, shape, channels_last and input.numel() != 0)
