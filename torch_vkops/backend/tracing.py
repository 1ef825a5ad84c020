"""The parts of torch's tracing machinery that the compiler needs and that have no public name."""

from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from torch_vkops.backend.registration import KEY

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


def alone() -> Any:
    """The lock that Dynamo holds while it traces. `torch.export` patches the whole process too, but takes none."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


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
