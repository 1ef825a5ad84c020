"""The parts of torch's tracing machinery that the compiler needs and that have no public name."""

from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from torch_vkops.backend.registration import DEVICE, KEY

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_map",
    "tree_unflatten",
]

SET_GRAD_ENABLED = torch._C._set_grad_enabled
# In Dynamo's graphs. Tracing ignores them, as it does grad mode.
INFERENCE_MODE_SWITCHES = (
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)


def is_module_state(placeholder: Node, example: Any) -> bool:
    """Whether an input of one of Dynamo's graphs is a parameter or a buffer."""
    if isinstance(example, torch.nn.Parameter):
        return True
    source = getattr(placeholder, "_dynamo_source", None)
    return isinstance(example, torch.Tensor) and source is not None and "._buffers[" in source.name


def has_own_kernel(operator: OpOverload) -> bool:
    """Whether it has one that was written for our device."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), KEY)


def version(tensor: torch.Tensor) -> int:
    """Counts in-place operators on a tensor and its views. Inference tensors have no count."""
    return 0 if tensor.is_inference() else tensor._version


def mend_fake_strides() -> None:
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


def mend_fake_new_tensor() -> None:
    """`new_tensor` reads the device from dispatch keys that fake tensors of our device lack."""

    def new_tensor(tensor: FakeTensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> torch.Tensor:
        if tensor.device != DEVICE:
            return torch.Tensor.new_tensor(tensor, data, dtype=dtype, device=device, **kwargs)
        return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or DEVICE, **kwargs)

    FakeTensor.new_tensor = new_tensor  # type: ignore[method-assign, assignment]
