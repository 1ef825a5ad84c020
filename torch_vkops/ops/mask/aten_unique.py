"""Kernels for `unique` and `unique_consecutive`, which mark where each run of equal elements starts."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.registry import implements
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten
Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _runs(flat: torch.Tensor, numbers: bool, lengths: bool) -> Results:
    """Returns each run's value, each element's run, and each run's length. What is not asked for is empty."""
    first = torch.ones_like(flat, dtype=torch.bool)
    first[1:] = flat[1:] != flat[:-1]
    starts = first.nonzero().squeeze(1)
    return (
        flat.index_select(0, starts),
        first.cumsum(0) - 1 if numbers else starts.new_empty(0),
        torch.constant_pad_nd(starts, [0, 1], len(flat)).diff() if lengths else starts.new_empty(0),
    )


@implements(aten.unique_consecutive.default, cached=False)
def unique_consecutive(
    input: torch.Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Results:
    if dim is not None and (input.dim() != 1 or dim not in (0, -1)):
        raise NoShader("its shaders compare elements, and not slices")
    checks.needs_shader(input.dtype, integers=True)
    values, inverse, counts = _runs(input.reshape(-1), return_inverse, return_counts)
    return values, inverse.view(input.shape) if return_inverse else inverse, counts


@implements(aten._unique2.default, cached=False)
def unique(
    input: torch.Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Results:
    """Sorts whether or not it is asked to, as PyTorch's kernels do."""
    checks.needs_shader(input.dtype, integers=True)
    ascending, order = input.reshape(-1).sort(stable=True)
    values, inverse, counts = _runs(ascending, return_inverse, return_counts)
    if return_inverse:
        inverse = torch.empty_like(inverse).scatter_(0, order, inverse).view(input.shape)
    return values, inverse, counts


@implements(aten._unique.default, cached=False)
def unique_without_counts(
    input: torch.Tensor, sorted: bool = True, return_inverse: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    return unique(input, sorted, return_inverse)[:2]
