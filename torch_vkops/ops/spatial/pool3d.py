"""The 3-D max and adaptive pooling operators, for batches. Each takes the arguments of PyTorch's of the same name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import images
from torch_vkops.ops.spatial import pool, pool_plans
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, check_representable

aten = torch.ops.aten
Ints = Sequence[int]


def _check_input(name: str, input: torch.Tensor, integers: Sequence[torch.dtype] = ()) -> None:
    """Checks the input's rank and dtype, and that only its batch is empty."""
    if input.dim() != 5 or any(size == 0 for size in input.shape[1:]):
        raise RuntimeError(
            f"{name}: input must be a volume or a batch of them, with no empty dimension but the batch, "
            f"but is {tuple(input.shape)}"
        )
    images.check_dtype(name, input.dtype, integers)


def _check_max(
    input: torch.Tensor, sizes: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> torch.Tensor:
    window = pool.checked_window("max_pool3d", sizes, stride, padding, dilation, axes=3)
    _check_input("max_pool3d", input, pool.INTEGERS)
    return pool.pooled("max_pool3d", input, window, ceil_mode)


def _reference_max(input: torch.Tensor, *window: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Avoids the CPU's channels-last kernel, whose index for a window of only -inf is in the wrong plane."""
    return aten.max_pool3d_with_indices.default(input.contiguous(), *window)


def _plan_max(
    planner: Planner, result: Any, input: Operand, sizes: Ints, stride: Ints, padding: Ints, dilation: Ints, _: bool
) -> None:
    checks.needs_shader(input.dtype, integers=True)
    values, indices = (result, None) if isinstance(result, Operand) else result
    window = pool.checked_window("max_pool3d", sizes, stride, padding, dilation, axes=3)
    pool_plans.plan_fixed(planner, values, indices, input, window, maximum=True)


def _check_adaptive(name: str) -> Callable[..., torch.Tensor]:
    """Makes the check of an adaptive pooling. As in PyTorch, its result is contiguous whatever the input's layout."""

    def check(input: torch.Tensor, size: Ints) -> torch.Tensor:
        if len(size) != 3 or any(side < 0 for side in size):
            raise RuntimeError(f"{name}: output_size must be three sizes of at least 0, but is {tuple(size)}")
        _check_input(name, input)
        check_representable("a result of size", size)
        return input.new_empty((*input.shape[:2], *size))

    return check


_MAX = "Tensor input, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False"
max_pool3d = Operator(f"_max_pool3d({_MAX}) -> Tensor", _check_max, aten.max_pool3d.default, _plan_max)
max_pool3d_with_indices = Operator(
    f"_max_pool3d_with_indices({_MAX}) -> (Tensor, Tensor)",
    pool.with_indices(_check_max),
    _reference_max,
    _plan_max,
)
adaptive_avg_pool3d = Operator(
    "_adaptive_avg_pool3d(Tensor input, SymInt[3] output_size) -> Tensor",
    _check_adaptive("adaptive_avg_pool3d"),
    pool.in_float64(aten._adaptive_avg_pool3d.default),
    pool.plan_adaptive,
)
adaptive_max_pool3d = Operator(
    "_adaptive_max_pool3d(Tensor input, int[3] output_size) -> (Tensor, Tensor)",
    pool.with_indices(_check_adaptive("adaptive_max_pool3d")),
    aten.adaptive_max_pool3d.default,
    pool.plan_adaptive,
)
