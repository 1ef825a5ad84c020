"""Captures one call of an eager kernel, and describes it by its form and its numbers.

The form is all that a new size or scalar leaves unchanged, such as the shaders and their constants. The numbers are the
rest: grids, push constants, and the sizes of buffers and results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch_vkops import runtime
from torch_vkops.execution import bound, capture
from torch_vkops.execution.bound import BoundPlan, Layout
from torch_vkops.execution.capture import Captured, Output
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import module, tensors
from torch_vkops.torch_device.placeholders import PlaceholderBuffer

Kernel = Callable[..., Any]


class EagerCall(NamedTuple):
    """A call that is ready to run on any tensors with its signature."""

    bound: BoundPlan
    container: type | None  # list or tuple, or None if the kernel returns a single tensor
    in_place: bool  # whether the only result is the first argument
    sizes: list[int]  # of the new buffers, in bytes
    fresh: tuple[Any, ...]  # if the only result is a new tensor, the arguments of `tensors.wrap` after the buffer
    outputs: list[Output | None]  # otherwise, where each result is


class CapturedCall(NamedTuple):
    """What a kernel launched and returned."""

    captured: Captured
    container: type | None
    in_place: bool

    def form(self) -> tuple[Any, ...]:
        results = tuple(o and (o.owner, o.layout and (len(o.layout[0]), o.layout[2])) for o in self.captured.outputs)
        return bound.plan_form(self.captured.plan), results, self.container, self.in_place

    def numbers(self) -> tuple[Any, ...]:
        """Returns the plan's numbers, followed by the last three fields of `EagerCall`."""
        return bound.plan_numbers(self.captured.plan, runtime.context().limits), *self._results()

    def bind(self) -> EagerCall:
        return EagerCall(BoundPlan(self.captured.plan), self.container, self.in_place, *self._results())

    def _results(self) -> tuple[list[int], tuple[Any, ...], list[Output | None]]:
        _, sizes, outputs = self.captured
        if self.container is None and sizes and (output := outputs[0]) and output.layout:
            return sizes, (*sizes, *output.layout, output.offset // output.layout[2].itemsize), []
        return sizes, (), outputs


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """Yields the Vulkan tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif tensors.is_ours(value):
            yield value


def _placeholders(value: Any, shared: dict[Buffer, PlaceholderBuffer] | None) -> Any:
    """Replaces the Vulkan tensors in `value` with placeholder tensors.

    With `shared`, tensors that share a buffer get placeholder tensors that overlap in the same way.
    """
    if isinstance(value, list | tuple):
        return type(value)(_placeholders(item, shared) for item in value)
    if not tensors.is_ours(value):
        return value
    if shared is None:
        return capture.placeholder_for(value)
    buffer = tensors.locate(value)[0]
    placeholder = shared.setdefault(buffer, PlaceholderBuffer(buffer.nbytes))
    layout = value.shape, value.stride(), value.dtype, int(value.storage_offset())
    return tensors.wrap(placeholder, buffer.nbytes, *layout)


def with_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replaces each `Layout` among `args` with a placeholder tensor."""
    return tuple([capture.placeholder_tensor(item) if type(item) is Layout else item for item in args])


def on_placeholders(kernel: Kernel, args: Any, kwargs: dict[str, Any], symbolic: bool = False) -> CapturedCall | None:
    """Captures a call on placeholder tensors, or on `symbolic` ones. Returns None if it cannot be captured."""
    given, container = list(_tensors_in(arguments := (*args, *kwargs.values()))), None

    def call() -> list[Any]:
        nonlocal container
        result = kernel(*args, **kwargs)
        container = None if isinstance(result, torch.Tensor) else list if isinstance(result, list) else tuple
        return list(result) if container else [result]

    captured = capture.capture(call, arguments, given, len(given), bool(module.benchmark), symbolic)
    if captured is None:
        return None
    in_place = container is None and bool(args) and captured.outputs == [Output(0, None, 0)]
    return CapturedCall(captured, container, in_place)


def capture_call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], overlap: bool) -> CapturedCall | None:
    """Captures a call on real tensors, or returns None if it cannot. With `overlap`, the kernel sees shared memory."""
    if torch.jit.is_tracing():  # the tracer must see the kernel's calls. Its sizes are tensors, so it never gets a hit
        return None
    if not all(map(capture.has_placeholder, _tensors_in((args, tuple(kwargs.values()))))):
        return None
    shared: dict[Buffer, PlaceholderBuffer] | None = {} if overlap else None
    args, kwargs = _placeholders(args, shared), {name: _placeholders(value, shared) for name, value in kwargs.items()}
    return on_placeholders(kernel, args, kwargs)
