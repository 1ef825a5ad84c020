"""Templates: plans that hold for a class of sizes and scalars, and are bound to new ones by arithmetic.

Calls are *alike* if their signatures differ only in sizes, strides and scalars. When alike calls keep being captured
with one form (execution/calls.py), the kernel is traced again, with a symbol (plan/symbols.py) for each number that has
changed. That gives a function from a call's numbers to its plan's, whose guards accept only calls of that form.

A template is kept only if it gives exactly what was captured, so it never changes what a call launches. A kernel that
cannot be traced is captured for each signature.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_vkops.execution import calls, precision
from torch_vkops.execution.bound import BoundPlan, Layout
from torch_vkops.execution.calls import CapturedCall, EagerCall, Kernel
from torch_vkops.plan.operand import VECTOR_BYTES, extent
from torch_vkops.plan.planner import Plan
from torch_vkops.plan.symbols import Symbol, Tape
from torch_vkops.torch_device import module
from torch_vkops.torch_device.placeholders import PlaceholderBuffer
from torch_vkops.torch_device.symbolic_tensor import SymbolicTensor

_HISTORIES_KEPT = 4096
_TEMPLATES_KEPT = 1024
_TEMPLATES_TRIED = 128  # the most that are kept for alike calls, since a new signature may try them all
_Tensor = torch.Tensor


@dataclass(eq=False, slots=True)
class _History:
    """The alike calls that have been captured with one form."""

    first: list[str]  # the first one's numbers, by `repr`, which tells 0.0 from -0.0
    varying: list[bool]
    captures: int = 0  # since the first, or since a new template proved useful

    def is_due(self, least: int) -> bool:
        """Whether to trace now: after `least` repeats and then at each doubling, as a trace costs several captures."""
        return self.captures >= least and self.captures.bit_count() == 1 and any(self.varying)


@dataclass(eq=False, slots=True)
class _Template:
    """`arithmetic` gives a call's `CapturedCall.numbers`, or None. All else comes from `prototype`."""

    arithmetic: Callable[[Sequence[Any]], Any]
    prototype: EagerCall | CapturedCall  # the latter until its pipelines are needed
    untried: _History | None  # its history, until it is first used


_histories: dict[tuple[Any, ...], _History] = {}
_templates: dict[tuple[Any, ...], tuple[_Template, ...]] = {}  # for alike calls, the most recently used first


def forget(stale: Callable[[BoundPlan], bool] | None = None) -> None:
    """Drops the templates whose plans are `stale`, or by default everything."""
    if stale is None:
        _histories.clear()
        _templates.clear()
        return
    for key, templates in list(_templates.items()):
        _templates[key] = tuple(
            t for t in templates if not (type(t.prototype) is EagerCall and stale(t.prototype.bound))
        )


def _split(values: Any, key: list[Any], numbers: list[Any]) -> None:
    """Appends the sizes, strides and scalars in `values` to `numbers`, and the rest of their signature to `key`."""
    for value in values:
        kind = type(value)
        if kind is int or kind is float:
            key.append(kind)
            numbers.append(value)
        elif kind is list or kind is tuple:
            key.append(len(value))
            _split(value, key, numbers)
        elif kind is Layout:
            numbers += value.shape
            numbers += value.strides
            key.append((len(value.shape), value.dtype, False, value.misalignment))
        elif not isinstance(value, _Tensor):
            key.append(repr(value) if kind is bool or kind is complex else value)  # True equals 1, and 0j equals -0j
        elif value.is_cpu:
            key.append((value.dtype,))
            _split((value.item(),), key, numbers)
        else:
            numbers += value.shape
            numbers += (strides := value.stride())
            misalignment = (offset := value.storage_offset()) and offset * value.itemsize % VECTOR_BYTES
            key.append((len(strides), value.dtype, value.is_neg() or value.is_conj(), misalignment))


def _symbolic(value: Any, numbers: Iterator[Any]) -> Any:
    """Undoes `_split`: returns `value` with its numbers taken from `numbers`, and with symbolic tensors."""
    kind = type(value)
    if kind is int or kind is float:
        return next(numbers)
    if kind is list or kind is tuple:
        return kind([_symbolic(item, numbers) for item in value])
    if not isinstance(value, _Tensor):
        return value
    if value.is_cpu:
        item = _symbolic(value.item(), numbers)
        if type(item) is not Symbol:
            return value
        return SymbolicTensor(PlaceholderBuffer(0), (), (), value.dtype, 0, value.device, item)
    shape, strides = [next(numbers) for _ in value.shape], [next(numbers) for _ in value.shape]
    offset = int(value.storage_offset()) % max(VECTOR_BYTES // value.itemsize, 1)
    buffer = PlaceholderBuffer((offset + extent(shape, strides)) * value.itemsize)
    return SymbolicTensor(buffer, shape, strides, value.dtype, offset)


def _trace(
    kernel: Kernel, args: Any, kwargs: dict[str, Any], numbers: list[Any], varying: list[bool], expected: CapturedCall
) -> Callable[[Sequence[Any]], Any] | None:
    """Returns a template's arithmetic, or None if the trace fails or differs from the `expected` capture."""
    tape = Tape()
    try:
        args, values = _symbolic((args, tuple(kwargs.values())), iter(tape.inputs(numbers, varying)))
        traced = calls.on_placeholders(kernel, args, dict(zip(kwargs, values, strict=True)), symbolic=True)
        if traced is None or traced.form() != expected.form():
            return None
        arithmetic = tape.compile(traced.numbers())
        return arithmetic if arithmetic(numbers) == expected.numbers() else None
    except Exception:  # the same call has just been captured, so only the symbols can be the cause
        return None


def _describe(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """Returns the key that alike calls share, and this call's numbers."""
    parts: list[Any] = [kernel, torch.get_default_dtype(), precision.current()]
    numbers: list[Any] = []
    _split(args, parts, numbers)
    if kwargs:
        parts += kwargs
        _split(kwargs.values(), parts, numbers)
    return tuple(parts), numbers


def _match(key: tuple[Any, ...], numbers: list[Any]) -> tuple[_Template, Any] | None:
    """Returns the template that accepts a call, if any, and the result of its arithmetic."""
    for template in (templates := _templates.get(key, ())):
        try:
            found = template.arithmetic(numbers)
        except Exception:  # such as a scalar that overflows. The kernel will raise its own error
            break
        if found:
            if template is not templates[0]:
                _templates[key] = template, *[other for other in templates if other is not template]
            return template, found
    return None


def _keep(key: tuple[Any, ...], template: _Template) -> None:
    if sum(map(len, list(_templates.values()))) >= _TEMPLATES_KEPT:
        forget()
    _templates[key] = template, *_templates.get(key, ())[: _TEMPLATES_TRIED - 1]


def bind(
    kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], traceable: bool = True, overlap: bool = False
) -> EagerCall | None:
    """Binds a call by a template, or else captures it. Returns None if it cannot be captured.

    The arguments must have a signature (`eager.describe`), and a `Layout` in `args` stands for a tensor. No template is
    used under autotuning, for a kernel that is not `traceable`, or if arguments `overlap` one that it writes.
    """
    if module.benchmark or overlap or not traceable:
        captured = calls.capture_call(kernel, calls.with_tensors(args), kwargs, overlap)
        return captured.bind() if captured else None
    key, numbers = _describe(kernel, args, kwargs)
    if match := _match(key, numbers):
        template, (plan, sizes, fresh, outputs) = match
        if history := template.untried:
            history.captures, template.untried = 0, None
        if type(prototype := template.prototype) is not EagerCall:
            prototype = template.prototype = prototype.bind()  # type: ignore[union-attr]
        return EagerCall(prototype.bound.rebound(plan), prototype.container, prototype.in_place, sizes, fresh, outputs)
    captured = calls.capture_call(kernel, args := calls.with_tensors(args), kwargs, overlap=False)
    if captured is None:
        return None
    call = captured.bind()
    history = _record((key, captured.form()), numbers)
    if history.is_due(2) and (arithmetic := _trace(kernel, args, kwargs, numbers, history.varying, captured)):
        _keep(key, _Template(arithmetic, call, history))
    return call


def anticipate(kernel: Kernel, args: tuple[Any, ...], traceable: bool, plans: list[Plan]) -> list[Any] | None:
    """Makes a template for a call that may come later, and returns its outputs, or None if it cannot be captured.

    The kernel must return a list. If no template accepts the call yet, its plan is appended to `plans`. No pipeline is
    created until `bind` uses the template.
    """
    key, numbers = _describe(kernel, args, {})
    if match := _match(key, numbers):
        return match[1][-1]
    captured = calls.capture_call(kernel, args := calls.with_tensors(args), {}, overlap=False)
    if captured is None:
        return None
    plans.append(captured.captured.plan)
    history = _record((key,), numbers)  # of any form, so that a form's first call already knows what varies
    if traceable and history.is_due(1) and (arithmetic := _trace(kernel, args, {}, numbers, history.varying, captured)):
        history.captures = 0
        _keep(key, _Template(arithmetic, captured, None))
    return captured.captured.outputs


def _record(key: tuple[Any, ...], numbers: list[Any]) -> _History:
    """Adds a capture to its history, and returns the history."""
    shown = list(map(repr, numbers))
    if (history := _histories.get(key)) is None:
        if len(_histories) >= _HISTORIES_KEPT:
            forget()
        return _histories.setdefault(key, _History(shown, [False] * len(numbers)))
    history.varying = [varied or a != b for varied, a, b in zip(history.varying, history.first, shown, strict=True)]
    history.captures += 1
    return history
