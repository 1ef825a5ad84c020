"""`arange`, `linspace` and `eye`. Each factory allocates a tensor and calls its `out=` form.

The shader computes evenly spaced values in 64-bit fixed point, so that a float is not rounded until the end.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import resize_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution.planning import run_plan
from torch_vkops.ops.copy.aten_memory import empty
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Planner, check_indexable
from torch_vkops.plan.symbols import computed
from torch_vkops.torch_device import internals

aten = torch.ops.aten
_BITS = 62  # of a fixed-point magnitude
_DOUBLE_NOISE = 2 ** (_BITS - 52)  # fixed-point units by which the arguments, which are doubles, may be off
_FLOAT_BITS, _FLOAT_EXPONENTS = 24, range(-126, 127 - _BITS)


@computed
def _words(value: Fraction) -> tuple[int, int]:
    """Rounds to a 64-bit two's complement integer, and returns its (low, high) words."""
    high, low = divmod(round(value) % 2**64, 2**32)
    return low, high


@computed
def _in_fixed_point(first: Fraction, last: Fraction, step: Fraction, noise: int, *exact: Fraction) -> tuple[Any, ...]:
    """Returns `first`, `last` and `step` in units of a power of two, and its exponent.

    `exact` lists the end points that must keep their precision. If one is too small for that unit, this raises
    `NoShader`.
    """
    exponent = math.frexp(max(abs(first), abs(last)))[1] - _BITS
    unit = Fraction(2) ** exponent
    if exponent not in _FLOAT_EXPONENTS or any(0 < abs(end) / unit < max(noise, 2**_FLOAT_BITS) for end in exact):
        raise NoShader("its values are too small, too large or too far apart for 64-bit fixed point")
    return first / unit, last / unit, step / unit, exponent


@computed
def _last(first: Fraction, step: Fraction, length: int) -> Fraction:
    return first + step * (length - 1)


def plan_ramp(planner: Planner, result: Operand, first: Fraction, step: Fraction, exact: Sequence[Fraction]) -> None:
    """Plans `result[i] = first + i * step`, for a contiguous result that is not empty."""
    last, exponent, noise = _last(first, step, result.numel), 0, max(result.numel, _DOUBLE_NOISE)
    if result.dtype.is_floating_point:
        first, last, step, exponent = _in_fixed_point(first, last, step, noise, *exact)
    planner.launch_each(
        "ramp",
        result.numel,
        TYPE=result.code,
        target=result,
        first=_words(first),
        last=_words(last),
        step=_words(step),
        middle=(result.numel + 1) // 2,
        exponent=exponent,
        noise=noise,
    )


@computed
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
        run_plan(plan_ramp, dense, first, step, (first, *exact))
        if dense is not out:
            out.copy_(dense)
    return out


@computed
def _exactly(value: Any, floating: bool) -> Any:
    """Returns a scalar as a number whose arithmetic does not round. Unless `floating`, it is truncated."""
    return Fraction(value.real) if floating else int(value.real)


@implements(aten.arange.start_out, cached=False)
def arange_out(start: Any, end: Any, step: Any = 1, *, out: torch.Tensor) -> torch.Tensor:
    length = _length(aten.arange.start_out, out.dtype, start, end, step)
    return _write_ramp(out, length, *(_exactly(value, out.is_floating_point()) for value in (start, step)))


@implements(aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, **options: Any) -> torch.Tensor:
    if options.get("dtype") is None:
        integers = all(isinstance(value, int) for value in (start, end, step))
        options["dtype"] = torch.int64 if integers else torch.get_default_dtype()
    length = _length(aten.arange.start_out, options["dtype"], start, end, step)
    check_indexable("the range", length)
    return aten.arange.start_out(start, end, step, out=empty((length,), **options))


implements(aten.arange.start)(arange)
implements(aten.arange.default)(functools.partial(arange, 0))


@implements(aten.linspace.out, cached=False)
def linspace_out(start: Any, end: Any, steps: int, *, out: torch.Tensor) -> torch.Tensor:
    checks.needs_shader(out.dtype)
    length = _length(aten.linspace.out, out.dtype, start, end, steps)
    if not all(not isinstance(value, complex) and math.isfinite(value) for value in (start, end)):
        raise NoShader("start or end is not a finite real number")
    first, last = Fraction(start), Fraction(end)
    return _write_ramp(out, length, first, (last - first) / max(steps - 1, 1), last)


@implements(aten.logspace.out, cached=False)
def logspace_out(start: Any, end: Any, steps: int, base: float = 10.0, *, out: torch.Tensor) -> torch.Tensor:
    checks.needs_shader(out.dtype)
    powers = base ** linspace_out(start, end, steps, out=out.new_empty(0, dtype=torch.float32))
    if out.numel() != steps:
        resize_out(out, (steps,))
    return out.copy_(powers.view(out.shape))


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
for _operator in (aten.linspace.default, aten.logspace.default, aten.eye.default, aten.eye.m):
    implements(_operator)(internals.cpu_kernel(_operator))
