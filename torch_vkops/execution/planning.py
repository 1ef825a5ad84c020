"""Calls an operator's plan function on tensors, and runs or captures the resulting plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch

from torch_vkops import runtime
from torch_vkops.execution import autotune, fragments, precision
from torch_vkops.execution.bound import layout_at, recipe, shared_binding
from torch_vkops.plan.operand import VECTOR_BYTES, Operand, extent
from torch_vkops.plan.planner import Plan, Planner, Series
from torch_vkops.runtime.adapters import Limits, Recipe
from torch_vkops.torch_device import module, placeholders, tensors

_SERIES_KEPT = 4096
_first_lengths: dict[Hashable, int | None] = {}  # for each series, or None once its pipelines have been asked for


def current_limits() -> Limits:
    """Returns the limits to plan with on this device, under the current settings."""
    return precision.applied_to(fragments.confirmed(runtime.context().limits))


def _operands(arguments: Sequence[Any], found: list[tuple[torch.Tensor, Operand]]) -> tuple[Any, ...]:
    """Replaces tensors with operands and lists with tuples, and appends each (tensor, operand) pair to `found`."""
    converted = []
    for value in arguments:
        if isinstance(value, torch.Tensor):
            operand = layout_at(value, cast(int, value.storage_offset()) * value.itemsize).operand(len(found))
            found.append((value, operand))
            value = operand
        converted.append(_operands(value, found) if isinstance(value, list | tuple) else value)
    return tuple(converted)


def plans(
    function: Callable[..., None], arguments: Sequence[Any], limits: Limits, candidates: bool = False
) -> list[Plan]:
    """Returns the default plan, followed by the other autotuning candidates if `candidates` is set.

    `function(planner, *arguments)` gets an `Operand` for each tensor, which may be on any device, and a tuple for each
    list. The plans' operands are the tensors in order.
    """
    found: list[tuple[torch.Tensor, Operand]] = []
    converted = _operands(arguments, found)
    made: list[Plan] = []
    while True:
        planner = Planner(limits, [operand for _, operand in found], len(made) if candidates else None)
        function(planner, *converted)
        made.append(planner.finish())
        if not candidates or len(made) == planner.candidates:
            return made


def _fastest(candidates: Sequence[Plan], operands: Sequence[Operand]) -> Plan:
    """Returns the fastest candidate. They are timed on scratch memory, since placeholder tensors have none."""
    sizes = (VECTOR_BYTES + extent(operand.shape, operand.strides) * operand.itemsize for operand in operands)
    places = [(tensors.allocate(size), o.misalignment) for size, o in zip(sizes, operands, strict=True)]
    for (buffer, _), operand in zip(places, operands, strict=True):
        if not operand.dtype.is_floating_point:  # it may hold indices, which must be in range
            tensors.wrap(buffer, size := buffer.nbytes, (size,), (1,), torch.uint8).zero_()
    return autotune.fastest(f"{candidates[0].launches[-1].shader} {operands[0].shape}", candidates, places)


def _prepares_early(limits: Limits) -> bool:
    """False for a software driver, which compiles at the first launch, on the cores that run the work."""
    return not limits.software


def _prepare_series(series: Series, limits: Limits) -> None:
    """Creates a series' pipelines in the background once it has had two lengths, since more are likely to follow."""
    if len(_first_lengths) >= _SERIES_KEPT:
        _first_lengths.clear()
    if _first_lengths.setdefault(series.key, series.length) not in (series.length, None):
        _first_lengths[series.key] = None
        wanted: dict[Recipe, int] = {}
        for length, launch in series.launches():
            wanted.setdefault(recipe(launch, limits), length)
        runtime.context().pipelines.prepare_in_background(wanted)


def run_plan(function: Callable[..., None], *arguments: Any) -> None:
    """Plans a call on Vulkan tensors with `function`, and runs the plan or adds it to the current capture.

    It plans again on every call: caching is the job of `eager.cached`.
    """
    found: list[tuple[torch.Tensor, Operand]] = []
    _operands(arguments, found)
    places = [tensors.locate(tensor) for tensor, _ in found]
    capture = placeholders.state.capture
    tuned = bool(module.benchmark) if capture is None else capture.tuned
    limits = current_limits()
    plan, *others = plans(function, arguments, limits, candidates=tuned)
    if plan.series and not tuned and _prepares_early(limits):
        _prepare_series(plan.series, limits)
    if others:
        plan = placeholders.with_capture(None, _fastest, [plan, *others], [operand for _, operand in found])
    if capture is None:
        shared_binding(plan).run(places)
    else:
        capture.add_call(function, arguments, plan, places)
