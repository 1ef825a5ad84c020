"""The casts that the CPU's autocast makes. A CPU model is traced on tensors of our device, which it would not touch."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.torch_device import internals, tracing


def cpu_dtype() -> torch.dtype | None:
    """What the CPU's autocast casts to, if it is on."""
    return torch.get_autocast_dtype("cpu") if tracing.is_autocast_enabled("cpu") else None


class _Arrived(Exception):
    """With the dtypes that an operator's tensors have below autocast."""


class _CastRecorder(tracing.TorchDispatchMode):
    def __init__(self, operator: internals.Overload) -> None:
        super().__init__()
        self._operator = operator

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is self._operator:
            raise _Arrived(*(item.dtype for item in internals.leaves((args, kwargs)) if isinstance(item, torch.Tensor)))
        return function(*args, **kwargs or {})


def cast(operator: internals.Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[torch.dtype] | None:
    """The dtype that each tensor argument is cast to, or None if autocast has no rule for the operator.

    It finds out by calling that rule on fake CPU tensors, so a fake mode must be active.
    """
    rule = tracing.cpu_autocast_kernel(operator)
    if rule is None:
        return None
    args, kwargs = internals.map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="cpu"), (args, kwargs))
    try:
        with _CastRecorder(operator):
            rule(*args, **kwargs)
    except _Arrived as arrived:
        return arrived.args
    return None
