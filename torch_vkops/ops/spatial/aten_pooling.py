"""Kernels for 2-D and 3-D max, average and adaptive pooling, and `max_pool1d`.

PyTorch decomposes the other 1-D forms into the 2-D ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.ops.common import images
from torch_vkops.ops.spatial import pool, pool3d
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals

aten = torch.ops.aten


def _batched(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a 3-D pooling operator also take a single volume."""

    def kernel(input: torch.Tensor, *options: Any) -> Any:
        if input.dim() != 4:
            return operator(input, *options)
        return internals.map_tensors(lambda result: result.squeeze(0), operator(input.unsqueeze(0), *options))

    return kernel


for _packet, _operator in (
    (aten.max_pool2d_with_indices, pool.max_pool2d_with_indices),
    (aten.avg_pool2d, pool.avg_pool2d),
    (aten.adaptive_max_pool2d, pool.adaptive_max_pool2d),
    (aten._adaptive_avg_pool2d, pool.adaptive_avg_pool2d),
    (aten.max_pool3d_with_indices, _batched(pool3d.max_pool3d_with_indices)),
    (aten.adaptive_max_pool3d, _batched(pool3d.adaptive_max_pool3d)),
    (aten._adaptive_avg_pool3d, _batched(pool3d.adaptive_avg_pool3d)),
):
    implements(_packet.default)(_operator)
    implements_out(_packet.out, _packet.default)
implements_out(aten.adaptive_avg_pool2d.out, aten._adaptive_avg_pool2d.default)
implements_out(aten.adaptive_avg_pool3d.out, aten._adaptive_avg_pool3d.default)


@overrides(aten.max_pool2d.default)
def max_pool2d(*arguments: Any) -> torch.Tensor:
    """Pools without indices. PyTorch's decomposition would also write the indices, which are larger than the values."""
    return pool.max_pool2d(*arguments)


overrides(aten.max_pool3d.default)(_batched(pool3d.max_pool3d))


@overrides(aten.max_pool1d.default)
def max_pool1d(
    input: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> torch.Tensor:
    window = kernel_size, stride or kernel_size, padding, dilation
    if input.dim() not in (2, 3) or any(len(sizes) != 1 for sizes in window):
        raise NoShader("its arguments are invalid, and PyTorch's kernel raises the error")
    images.check_dtype("max_pool1d", input.dtype, integers=())
    flat = [(first, *sizes) for first, sizes in zip((1, 1, 0, 1), window, strict=True)]
    return pool.max_pool2d(input.unsqueeze(-2), *flat, ceil_mode).squeeze(-2).contiguous()


@overrides(aten.adaptive_avg_pool2d.default)
def adaptive_avg_pool2d(input: torch.Tensor, output_size: Sequence[int]) -> torch.Tensor:
    """Pools adaptively, or takes a mean if the result is 1 x 1.

    For 1 x 1, PyTorch's decomposition changes the mean's strides in place, which must be kept out of compiled graphs.
    """
    if list(output_size) != [1, 1]:
        return pool.adaptive_avg_pool2d(input, output_size)
    if images.memory_format(input) == torch.channels_last:
        return input.mean((-2, -1)).view(input.shape[0], 1, 1, input.shape[1]).permute(0, 3, 1, 2)
    return input.mean((-2, -1), keepdim=True)


@overrides(aten.adaptive_avg_pool3d.default)
@_batched
def adaptive_avg_pool3d(input: torch.Tensor, output_size: Sequence[int]) -> torch.Tensor:
    """Like `adaptive_avg_pool2d`."""
    if list(output_size) != [1, 1, 1] or input.dim() != 5:
        return pool3d.adaptive_avg_pool3d(input, output_size)
    if images.memory_format(input) == torch.channels_last_3d:
        return input.mean((2, 3, 4)).view(input.shape[0], 1, 1, 1, input.shape[1]).movedim(-1, 1)
    return input.mean((2, 3, 4), keepdim=True)


@implements(aten.avg_pool3d.default)
def avg_pool3d(
    input: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    """Pools within each plane, and then across the planes.

    PyTorch decomposes local response norm into this operator whenever grad mode is on, as it is for a plain `model(x)`.
    """
    checks.needs_shader(input.dtype)
    window, options = (kernel_size, stride or kernel_size, padding), (ceil_mode, count_include_pad)
    shape = aten.avg_pool3d(torch.empty_like(input, device="meta"), *window, *options, divisor_override).shape
    within, across = [[*sizes[-2:]] for sizes in window], [[s[0], w] for s, w in zip(window, (1, 1, 0), strict=True)]
    planes = pool.avg_pool2d(input.flatten(0, -4).float(), *within, *options, divisor_override and 1)
    result = pool.avg_pool2d(planes.flatten(2).unsqueeze(1), *across, *options, divisor_override)
    return result.view(shape).to(input.dtype)


implements_out(aten.avg_pool3d.out, aten.avg_pool3d.default)
