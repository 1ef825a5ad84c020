"""Makes fake tensors of our device, on which Dynamo and export run a model, behave as real ones do."""

from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torch_vkops.torch_device.registration import DEVICE, NAME, ON_PRIVATEUSE1


def _give_an_index() -> None:
    """FakeTensor turns "cuda" into "cuda:0", but would keep "vulkan" as a device that differs from "vulkan:0"."""
    original = FakeTensor.__new__

    def indexed(value: Any) -> Any:
        return DEVICE if isinstance(value, str | torch.device) and str(value) == NAME else value

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return original(cls, *map(indexed, args), **{name: indexed(value) for name, value in kwargs.items()})

    FakeTensor.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _mend_strides() -> None:
    """Dynamo and export guess the strides of results on our device, and would refuse views that eager mode takes.

    A convolution gets the right ones. For the rest they may take any view, and the compiler's own trace is the judge.
    """
    aten, stock = torch.ops.aten, dict(op_implementations_dict)

    def convolution(mode: FakeTensorMode, function: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock[function](mode, function, *args, **kwargs)
        with mode:
            if result.device == DEVICE and torch.channels_last in map(suggest_memory_format, args[:2]):
                return torch.empty_like(result, memory_format=torch.channels_last)
        return result

    def view(mode: FakeTensorMode, function: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock[function](mode, function, tensor, *args, **kwargs)
        except ValueError:
            if tensor.device != DEVICE or mode.shape_env is None:  # the compiler's own trace has none
                raise
        with mode:
            return stock[function](mode, function, tensor.new_empty(tensor.shape), *args, **kwargs)

    op_implementations_dict.update({aten.convolution.default: convolution, aten.view.default: view})


def _mend_new_tensor() -> None:
    """`new_tensor` reads the device from dispatch keys that fake tensors of our device lack."""

    def new_tensor(tensor: FakeTensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> torch.Tensor:
        if tensor.device != DEVICE:
            return torch.Tensor.new_tensor(tensor, data, dtype=dtype, device=device, **kwargs)
        return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or DEVICE, **kwargs)

    FakeTensor.new_tensor = new_tensor  # type: ignore[method-assign, assignment]


def apply() -> None:
    _mend_strides()
    _mend_new_tensor()
    if not ON_PRIVATEUSE1:
        _give_an_index()
