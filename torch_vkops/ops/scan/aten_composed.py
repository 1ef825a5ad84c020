"""The kernel for `logcumsumexp`, which needs no shader of its own."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements

aten = torch.ops.aten


@implements(aten._logcumsumexp.default)
def logcumsumexp(input: torch.Tensor, dim: int) -> torch.Tensor:
    """Doubles the length of each element's sum at every step. A `cumsum` of exponentials would underflow."""
    checks.needs_shader(input.dtype)
    dim = checks.dimension("logcumsumexp", dim, input.dim())
    result = input.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    rows, span = torch.atleast_1d(result).movedim(dim, -1), 1
    while span < rows.size(-1):
        rows[..., span:].copy_(torch.logaddexp(rows[..., span:], rows[..., :-span]))
        span *= 2
    return result.to(input.dtype)


implements_out(aten._logcumsumexp.out, aten._logcumsumexp.default)
