"""Finds the casts that CPU autocast would make, so that tracing can add them to the graph.

A CPU model is traced on fake tensors of our device, which CPU autocast itself would leave alone.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.torch_device import internals, tracing


def cpu_dtype() -> torch.dtype | None:
    """Returns the dtype of CPU autocast, or None if it is off."""
    return torch.get_autocast_dtype("cpu") if tracing.is_autocast_enabled("cpu") else None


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


def cast(operator: internals.Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[torch.dtype] | None:
    """Returns the dtype that CPU autocast gives each tensor argument, or None if it has no rule for `operator`.

    It calls the operator's autocast kernel on empty CPU tensors, so a `FakeTensorMode` must be active.
    """
    rule = tracing.cpu_autocast_kernel(operator)
    if rule is None:
        return None
    args, kwargs = internals.map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="cpu"), (args, kwargs))
    try:
        with _CastRecorder(operator):
            rule(*args, **kwargs)
    except _Casts as casts:
        return casts.args
    return None
