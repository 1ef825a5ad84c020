"""`torch.sum` and `torch.cumsum`."""

from collections.abc import Sequence

import torch

from torch_vkops.aten.registry import implements, write_out
from torch_vkops.ops.cumsum import cumsum
from torch_vkops.ops.sum import sum

aten = torch.ops.aten

implements(aten.sum.default)(sum)
implements(aten.sum.dim_IntList)(sum)
implements(aten.cumsum.default)(cumsum)


@implements(aten.sum.IntList_out, cached=False)
def sum_out(
    input: torch.Tensor,
    dim: Sequence[int] | None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: torch.Tensor,
) -> torch.Tensor:
    return write_out(out, sum.overload(input, dim, keepdim, dtype=dtype or out.dtype))


@implements(aten.cumsum.out, cached=False)
def cumsum_out(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None, out: torch.Tensor) -> torch.Tensor:
    return write_out(out, cumsum.overload(input, dim, dtype=dtype or out.dtype))


@implements(aten.cumsum_.default)
def cumsum_(input: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return cumsum_out(input, dim, dtype=dtype, out=input)
