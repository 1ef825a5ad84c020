"""Finds the casts that autocast would make, so that tracing can add them to the graph.

Autocast does not reach the operators that a trace decomposes. Nor does the CPU's reach a CPU model at all, since that
is traced on fake tensors of our device.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.torch_device import autocast, internals, tracing
from torch_vkops.torch_device.registration import NAME


class AutocastState(NamedTuple):
    """A thread's autocast settings. A dtype counts even while it is off, since an inner block may inherit it."""

    on_cpu: bool
    cpu_dtype: torch.dtype
    on_device: bool
    device_dtype: torch.dtype


def state() -> AutocastState:
    enabled, dtype = tracing.is_autocast_enabled, tracing.autocast_dtype
    return AutocastState(enabled("cpu"), dtype("cpu"), enabled(autocast.STATE), dtype(autocast.STATE))


@contextlib.contextmanager
def restored(to: AutocastState) -> Iterator[None]:
    with torch.autocast("cpu", to.cpu_dtype, to.on_cpu), torch.autocast(NAME, to.device_dtype, to.on_device):
        yield


def rule(operator: internals.Overload, on_cpu: bool, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """Returns a function that calls `operator` as autocast would for a CPU model or one on our device, or None."""
    if not on_cpu:
        return autocast.RULES.get(operator.name())
    if not (dtypes := _cpu_dtypes(operator, args, kwargs)):
        return None

    def call(operator: internals.Overload, *args: Any, **kwargs: Any) -> Any:
        remaining = iter(dtypes)
        args, kwargs = internals.map_tensors(lambda tensor: tensor.to(next(remaining)), (args, kwargs))
        return operator(*args, **kwargs)

    return call


class _Casts(Exception):
    """Aborts an operator call just below autocast. Its `args` are the dtypes of the tensor arguments there."""


class _CastRecorder(tracing.TorchDispatchMode):
    """A dispatch mode that lets casts run, and raises `_Casts` when it sees the given operator."""

    def __init__(self, operator: internals.Overload) -> None:
        super().__init__()
        self._operator = operator

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is self._operator:
            raise _Casts(*(item.dtype for item in internals.leaves((args, kwargs)) if isinstance(item, torch.Tensor)))
        return function(*args, **kwargs or {})


def _cpu_dtypes(operator: internals.Overload, args: Any, kwargs: Any) -> Sequence[torch.dtype] | None:
    """Returns the dtype that CPU autocast gives each tensor argument, or None if it has no rule for `operator`.

    It calls the operator's autocast kernel on empty CPU tensors, so a `FakeTensorMode` must be active.
    """
    kernel = tracing.cpu_autocast_kernel(operator)
    if kernel is None:
        return None
    args, kwargs = internals.map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="cpu"), (args, kwargs))
    try:
        with _CastRecorder(operator):
            kernel(*args, **kwargs)
    except _Casts as casts:
        return casts.args
    return None
