"""Kernels for PyTorch's 1-D, 2-D and 3-D convolutions, transposed or not."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import fallback
from torch_vkops.dispatch.registry import implements, implements_directly, overrides
from torch_vkops.ops.common.window import is_channels_last
from torch_vkops.ops.conv.conv2d import conv2d
from torch_vkops.ops.conv.conv3d import conv3d
from torch_vkops.ops.conv.conv_transpose import conv_transpose2d, conv_transpose3d
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals

aten = torch.ops.aten


@overrides(aten.convolution.default, internals.autograd_kernel(aten.convolution.default))
def convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> torch.Tensor:
    """Routes a convolution to our operators. One of any other rank goes to the CPU, whose kernel raises the error.

    This overrides the autograd key so that tracing sees our operator: PyTorch's fake kernel would report a
    channels_last result as contiguous.
    """
    if weight.dim() == 4 and transposed:
        return conv_transpose2d.overload(input, weight, bias, stride, padding, output_padding, groups, dilation)
    if weight.dim() == 4:
        return conv2d.overload(input, weight, bias, stride, padding, dilation, groups)
    if weight.dim() == 5 and transposed:
        return conv_transpose3d.overload(input, weight, bias, stride, padding, output_padding, groups, dilation)
    if weight.dim() == 5:
        return conv3d.overload(input, weight, bias, stride, padding, dilation, groups)
    if weight.dim() == input.dim() == 3:
        window = (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *output_padding)
        weight = weight.unsqueeze(2)
        result = convolution(input.unsqueeze(2), weight, bias, *window, groups).squeeze(2)
        return result if is_channels_last(weight) else result.contiguous()  # in 1-D the weight sets the layout
    arguments = (input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    if internals.is_traced(input):
        with internals.below_autograd():
            return aten.convolution.default(*arguments)
    return fallback.run(aten.convolution.default, *arguments)


@overrides(aten.conv2d.default)
def _conv2d(input: torch.Tensor, weight: torch.Tensor, *options: Any) -> torch.Tensor:
    """Takes the usual case of `conv2d`, which has fewer arguments to convert to Python than `convolution`."""
    if input.dim() != 4 or weight.dim() != 4 or input.is_complex():
        raise NoShader("PyTorch's kernel reshapes, splits or refuses these tensors")
    return conv2d.overload(input, weight, *options)


# PyTorch's default kernels for these two end in an error, so the general fallback would never see them.
implements(aten.convolution_overrideable.default)(convolution)
implements_directly(
    aten.convolution_backward.default, functools.partial(fallback.run, aten.convolution_backward.default)
)
