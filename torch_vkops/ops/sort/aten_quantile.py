"""The kernel for the usual call of `quantile`."""

import math

import torch

from torch_vkops.dispatch.registry import overrides
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten


@overrides(aten.quantile.scalar)
def quantile(
    input: torch.Tensor, q: float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> torch.Tensor:
    """Interpolates between two sorted values, whose rank it finds on the host. PyTorch 2.14 uses fp64 tensors for that.

    PyTorch's own kernel gets every other call, and so raises the errors.
    """
    if input.dtype != torch.float32 or interpolation != "linear" or not (0 <= q <= 1 and input.dim() and input.numel()):
        raise NoShader("it is not a linear quantile of some floats")
    rows = (input.reshape(-1) if dim is None else input.movedim(dim, -1)).sort().values
    rank = q * (int(rows.size(-1)) - 1)  # a compiled graph is specialized to this size
    result = torch.lerp(rows[..., math.floor(rank)], rows[..., math.ceil(rank)], rank - math.floor(rank))
    result = result.masked_fill(rows[..., -1].isnan(), math.nan)  # NaNs are sorted last
    if not keepdim:
        return result
    return result.view([1] * input.dim()) if dim is None else result.unsqueeze(dim)
