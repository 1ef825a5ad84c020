"""Kernels for `F.grid_sample` and `F.affine_grid`."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.spatial.grid_sample import grid_sample

aten = torch.ops.aten


def _register(packet: Any, rank: int) -> None:
    @implements(packet.default)
    def kernel(input: torch.Tensor, grid: torch.Tensor, *options: Any) -> torch.Tensor:
        windows.check_rank("grid_sample", rank, input=input)
        return grid_sample(input, grid, *options)

    implements_out(packet.out, packet.default)


_register(aten.grid_sampler_2d, 4)
_register(aten.grid_sampler_3d, 5)


@implements(aten.affine_grid_generator.default)
def affine_grid(theta: torch.Tensor, size: Sequence[int], align_corners: bool) -> torch.Tensor:
    """Adds each axis's positions times its column of `theta` to the last column, in fp32 or wider.

    PyTorch's kernel builds a grid of all the points and multiplies it by `theta`, a poor shape for a GEMM.
    """
    sides = len(size) - 2
    if sides not in (2, 3) or theta.shape != (size[0], sides, sides + 1):
        raise RuntimeError(
            "affine_grid: theta must be (N, 2, 3) for a size (N, C, H, W), or (N, 3, 4) for (N, C, D, H, W), "
            f"but is {tuple(theta.shape)} for {tuple(size)}"
        )
    dtype = torch.promote_types(theta.dtype, torch.float32)
    *columns, grid = theta.to(dtype)[(slice(None), *[None] * sides)].unbind(-1)
    for axis, column in enumerate(columns):
        length = size[-1 - axis]
        end = 0 if length < 2 else 1 if align_corners else (length - 1) / length
        positions = torch.linspace(-end, end, length, dtype=dtype, device=theta.device)
        grid = torch.addcmul(grid, positions.view(length, *[1] * (axis + 1)), column)
    return grid.to(theta.dtype).contiguous()


implements_out(aten.affine_grid_generator.out, aten.affine_grid_generator.default)
