"""The `activation` argument of the public convolutions, which stands for an epilogue."""

from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.expression import Lowered, apply
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner

_BOUNDS = {"none": (), "relu": (0.0,), "relu1": (-1.0, 1.0), "relu6": (0.0, 6.0)}
_NONE = Lowered([], [], [])


def as_epilogue(name: str, dtype: torch.dtype) -> Lowered:
    """Returns the epilogue arguments that apply an activation to a result of `dtype`."""
    if name == "none":
        return _NONE
    own = epilogue.OWN
    return epilogue.arguments(
        apply("clamp", dtype, own, *_BOUNDS[name]) if name == "relu1" else apply(name, dtype, own)
    )


def in_place_of_epilogue(
    operator: str, check: Callable[..., Any], reference: Callable[..., Any], plan: Callable[..., None]
) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., None]]:
    """Returns the three functions of an operator that ends with `activation`, given those for an epilogue."""

    def check_named(input: torch.Tensor, *arguments: Any) -> torch.Tensor:
        result, name = check(input, *arguments[:-1], *_NONE), arguments[-1]
        if name not in _BOUNDS:
            raise ValueError(f"{operator}: activation must be one of {', '.join(map(repr, _BOUNDS))}, but got {name!r}")
        if name != "none" and not input.is_floating_point():
            raise RuntimeError(f"{operator}: activation {name!r} needs a floating-point input, but got {input.dtype}")
        return result

    def reference_named(*arguments: Any) -> torch.Tensor:
        sums, bounds = reference(*arguments[:-1], *_NONE), _BOUNDS[arguments[-1]]  # also for float64, unlike bytecode
        return sums.clamp(*bounds) if bounds else sums

    def plan_named(planner: Planner, result: Operand, *arguments: Any) -> None:
        checks.needs_shader(result.dtype)
        plan(planner, result, *arguments[:-1], *as_epilogue(arguments[-1], result.dtype))

    return check_named, reference_named, plan_named
