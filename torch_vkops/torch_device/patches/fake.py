"""Makes fake Vulkan tensors, on which Dynamo and export trace a model, behave like real ones."""

from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torch_vkops.torch_device.registration import DEVICE, NAME, ON_PRIVATEUSE1


def _add_device_index() -> None:
    """Makes FakeTensor turn "vulkan" into "vulkan:0", as it does for "cuda". The two would compare unequal."""
    original = FakeTensor.__new__

    def indexed(value: Any) -> Any:
        return DEVICE if isinstance(value, str | torch.device) and str(value) == NAME else value

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return original(cls, *map(indexed, args), **{name: indexed(value) for name, value in kwargs.items()})

    FakeTensor.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _fix_strides() -> None:
    """Keeps Dynamo and export from rejecting views that work in eager mode, because they guessed strides wrongly.

    Convolutions get their true strides. For other results any view is accepted, and the compiler's own trace checks it.
    """
    aten, stock = torch.ops.aten, dict(op_implementations_dict)

    def convolution(mode: FakeTensorMode, function: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock[function](mode, function, *args, **kwargs)
        with mode:
            if result.device == DEVICE and result.dim() in (4, 5):
                last = torch.channels_last if result.dim() == 4 else torch.channels_last_3d
                layout = last if last in map(suggest_memory_format, args[:2]) else torch.contiguous_format
                return torch.empty_like(result, memory_format=layout)
        return result

    def view(mode: FakeTensorMode, function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock[function](mode, function, tensor, *args, **kwargs)
        except ValueError:
            if tensor.device != DEVICE or mode.shape_env is None:  # the compiler's own trace has no shape_env
                raise
        with mode:
            return stock[function](mode, function, tensor.new_empty(tensor.shape), *args, **kwargs)

    op_implementations_dict.update({aten.convolution.default: convolution, aten.view.default: view})


def _fix_new_tensor() -> None:
    """Fixes `new_tensor`, which reads the device from dispatch keys that fake Vulkan tensors lack."""

    def new_tensor(tensor: FakeTensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> torch.Tensor:
        if tensor.device != DEVICE:
            return torch.Tensor.new_tensor(tensor, data, dtype=dtype, device=device, **kwargs)
        return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or DEVICE, **kwargs)

    FakeTensor.new_tensor = new_tensor  # type: ignore[method-assign, assignment]


def apply() -> None:
    _fix_strides()
    _fix_new_tensor()
    if not ON_PRIVATEUSE1:
        _add_device_index()
