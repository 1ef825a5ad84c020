"""Kernels for `arange`, `linspace` and `eye`. PyTorch's factories allocate a tensor and call these `out=` forms."""

import math
from fractions import Fraction
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import resize_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution.planning import run_plan
from torch_vkops.ops.data import arange
from torch_vkops.plan.planner import NoShader, check_indexable
from torch_vkops.torch_device import internals

aten = torch.ops.aten


def _length(operator: internals.Overload, dtype: torch.dtype, *args: Any) -> int:
    """Returns the length of a range, or raises PyTorch's error for bad arguments.

    Given a meta tensor as `out`, the CPU kernel checks its arguments and resizes `out`, but computes nothing.
    """
    return internals.cpu_kernel(operator)(*args, out=torch.empty(0, dtype=dtype, device="meta")).numel()


def _write_ramp(out: torch.Tensor, length: int, first: Fraction, step: Fraction, *exact: Fraction) -> torch.Tensor:
    """Fills `out` with `length` evenly spaced values. As on the CPU, an `out` of that many elements keeps its shape."""
    checks.needs_shader(out.dtype, integers=True)
    check_indexable("the range", length)
    if out.numel() != length:
        resize_out(out, (length,))
    if length:
        dense = out if out.is_contiguous() else out.new_empty(out.shape)
        run_plan(arange.plan_ramp, dense, first, step, (first, *exact))
        if dense is not out:
            out.copy_(dense)
    return out


@implements(aten.arange.start_out, cached=False)
def arange_out(start: Any, end: Any, step: Any = 1, *, out: torch.Tensor) -> torch.Tensor:
    length = _length(aten.arange.start_out, out.dtype, start, end, step)
    first, step = (Fraction(value.real if out.is_floating_point() else int(value.real)) for value in (start, step))
    return _write_ramp(out, length, first, step)


@implements(aten.linspace.out, cached=False)
def linspace_out(start: Any, end: Any, steps: int, *, out: torch.Tensor) -> torch.Tensor:
    checks.needs_shader(out.dtype)
    length = _length(aten.linspace.out, out.dtype, start, end, steps)
    if not all(not isinstance(value, complex) and math.isfinite(value) for value in (start, end)):
        raise NoShader("start or end is not a finite real number")
    first, last = Fraction(start), Fraction(end)
    return _write_ramp(out, length, first, (last - first) / max(steps - 1, 1), last)


@implements(aten.eye.m_out, cached=False)
def eye_out(n: int, m: int, *, out: torch.Tensor) -> torch.Tensor:
    for name, size in (("n", n), ("m", m)):
        if size < 0:
            raise RuntimeError(f"eye: {name} must be greater or equal to 0, got {size}")
    check_indexable(f"eye: a matrix of {n} by {m}", n * m)
    out.resize_(n, m).zero_().diagonal().fill_(1)
    return out


implements(aten.eye.out, cached=False)(lambda n, *, out: eye_out(n, n, out=out))

# PyTorch's factories make several calls into Python. Registering them caches each as a single call.
for _operator in (
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.linspace.default,
    aten.eye.default,
    aten.eye.m,
):
    implements(_operator)(internals.cpu_kernel(_operator))
