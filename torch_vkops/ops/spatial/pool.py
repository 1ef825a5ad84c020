"""The 2-D pooling operators, batched or not. Each takes the arguments of the PyTorch operator of the same name.

`_max_pool2d` and `_avg_pool2d` also take an epilogue, and write results with any strides.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import images
from torch_vkops.ops.common import window as windows
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.spatial import pool_plans
from torch_vkops.plan.operand import MAX_INDEX, Operand
from torch_vkops.plan.planner import Planner

aten = torch.ops.aten
Ints = Sequence[int]
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _check_input(name: str, input: torch.Tensor, integers: Sequence[torch.dtype] = (), filled: int = 3) -> None:
    """Checks the input's rank and dtype, and that its last `filled` dimensions are not empty."""
    if input.dim() not in (3, 4) or any(size == 0 for size in input.shape[-filled:]):
        raise RuntimeError(
            f"{name}: input must have 3 or 4 dimensions, the last {filled} not empty, but is {tuple(input.shape)}"
        )
    images.check_dtype(name, input.dtype, integers)


def checked_window(
    name: str, sizes: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,), axes: int = 2
) -> windows.Window:
    """Checks a pooling's arguments and returns its window. An empty `stride` defaults to the window's size."""
    sizes = checks.per_axis(name, "kernel_size", sizes, 1, axes)
    window = windows.window(name, sizes, stride or sizes, padding, dilation)
    if max(map(max, window)) > MAX_INDEX:
        raise RuntimeError(f"{name}: every number in {window} must fit in 32 bits")
    if any(2 * pad > size for pad, size in zip(window.padding, sizes, strict=True)):
        raise RuntimeError(f"{name}: padding must be at most half of kernel_size, {sizes}, but is {window.padding}")
    return window


def pooled(name: str, input: torch.Tensor, window: windows.Window, ceil_mode: bool) -> torch.Tensor:
    """Returns the empty result of pooling `input` with `window`."""
    image, sides = input.shape[-len(window.size) :], []
    for size, span, stride, padding in zip(image, window.span, window.stride, window.padding, strict=True):
        last = (size + 2 * padding - span + (stride - 1 if ceil_mode else 0)) // stride
        sides.append(torch.sym_min(last, (size + padding - 1) // stride) + 1)  # no window starts in the end padding
    if any(side < 1 for side in sides):
        raise RuntimeError(f"{name}: input {tuple(input.shape)} with its padding is smaller than {window}")
    return images.result(input, sides)


def with_indices(check: Callable[..., torch.Tensor]) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    """Wraps a check so that it also returns an empty tensor of indices."""
    return lambda *arguments: (values := check(*arguments), torch.empty_like(values, dtype=torch.int64))


def in_float64(operator: Any) -> Callable[..., torch.Tensor]:
    """Wraps a CPU reference to compute in float64, because PyTorch adds a window sequentially, which drifts in fp32."""
    return lambda input, *rest: operator(input.double() if input.is_floating_point() else input, *rest)


def _with_epilogue(
    schema: str, check: Callable[..., torch.Tensor], reference: Callable[..., torch.Tensor], plan: Callable[..., None]
) -> Operator:
    """Defines a pooling that takes an epilogue. `schema` is left open for it, and `plan` gets it as `fused`."""

    def fused_check(*arguments: Any) -> torch.Tensor:
        return epilogue.check(schema.partition("(")[0], check(*arguments[:-3]), *arguments[-3:])

    def fused_reference(input: torch.Tensor, *arguments: Any) -> torch.Tensor:
        values, (operands, code, scalars) = reference(input, *arguments[:-3]), arguments[-3:]
        return epilogue.reference(values.float(), input.dtype, operands, code, scalars) if code else values

    def fused_plan(*arguments: Any) -> None:
        plan(*arguments[:-3], fused=arguments[-3:])

    return Operator(f"{schema}, {epilogue.PARAMETERS}) -> Tensor", fused_check, fused_reference, fused_plan)


def _check_max(
    input: torch.Tensor, sizes: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> torch.Tensor:
    window = checked_window("max_pool2d", sizes, stride, padding, dilation)
    _check_input("max_pool2d", input, INTEGERS)
    return pooled("max_pool2d", input, window, ceil_mode)


def _plan_max(planner: Planner, result: Any, input: Operand, *window: Any, fused: Sequence[Any] = ()) -> None:
    checks.needs_shader(input.dtype, integers=True)
    values, indices = (result, None) if isinstance(result, Operand) else result
    pool_plans.plan_fixed(
        planner, values, indices, input, checked_window("max_pool2d", *window[:-1]), maximum=True, fused=fused
    )


def _check_average(
    input: torch.Tensor, sizes: Ints, stride: Ints, padding: Ints, ceil_mode: bool, _: bool, divisor: int | None
) -> torch.Tensor:
    window = checked_window("avg_pool2d", sizes, stride, padding)
    if divisor == 0:
        raise RuntimeError("avg_pool2d: divisor_override must not be zero")
    _check_input("avg_pool2d", input, (torch.int64,))
    return pooled("avg_pool2d", input, window, ceil_mode)


def _plan_average(planner: Planner, result: Operand, input: Operand, *arguments: Any, fused: Sequence[Any]) -> None:
    checks.needs_shader(input.dtype)
    *window, _, count_padding, divisor = arguments
    pool_plans.plan_fixed(
        planner, result, None, input, checked_window("avg_pool2d", *window), False, count_padding, divisor, fused
    )


def _check_adaptive(name: str, filled: int) -> Callable[..., torch.Tensor]:
    """Makes the check of an adaptive pooling whose input must have its last `filled` dimensions not empty."""

    def check(input: torch.Tensor, size: Ints) -> torch.Tensor:
        if len(size) != 2 or size[0] < 0 or size[1] < 0:
            raise RuntimeError(f"{name}: output_size must be two sizes of at least 0, but is {tuple(size)}")
        _check_input(name, input, filled=filled)
        return images.result(input, size)

    return check


def plan_adaptive(planner: Planner, result: Any, input: Operand, size: Ints) -> None:
    checks.needs_shader(input.dtype)
    values, indices = (result, None) if isinstance(result, Operand) else result
    pool_plans.plan_adaptive(planner, values, indices, input)


_WINDOW = "Tensor input, int[2] kernel_size, int[2] stride=[], int[2] padding=0"
_MAX = f"{_WINDOW}, int[2] dilation=1, bool ceil_mode=False"
max_pool2d = _with_epilogue(f"_max_pool2d({_MAX}", _check_max, aten.max_pool2d.default, _plan_max)
max_pool2d_with_indices = Operator(
    f"_max_pool2d_with_indices({_MAX}) -> (Tensor, Tensor)",
    with_indices(_check_max),
    aten.max_pool2d_with_indices.default,
    _plan_max,
)
avg_pool2d = _with_epilogue(
    f"_avg_pool2d({_WINDOW}, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None",
    _check_average,
    in_float64(aten.avg_pool2d.default),
    _plan_average,
)
adaptive_avg_pool2d = Operator(
    "_adaptive_avg_pool2d(Tensor input, SymInt[2] output_size) -> Tensor",
    _check_adaptive("adaptive_avg_pool2d", filled=2),
    in_float64(aten._adaptive_avg_pool2d.default),
    plan_adaptive,
)
adaptive_max_pool2d = Operator(
    "_adaptive_max_pool2d(Tensor input, int[2] output_size) -> (Tensor, Tensor)",
    with_indices(_check_adaptive("adaptive_max_pool2d", filled=3)),
    aten.adaptive_max_pool2d.default,
    plan_adaptive,
)
