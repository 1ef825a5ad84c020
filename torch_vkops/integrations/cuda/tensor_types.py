"""`torch.cuda.FloatTensor` and its relatives, which older programs use to create and move tensors."""

from typing import Any

import torch

from torch_vkops.torch_device import tensors
from torch_vkops.torch_device.patches.methods import TYPE_PREFIX
from torch_vkops.torch_device.patches.replacing import replace_builtin, replace_function
from torch_vkops.torch_device.registration import DEVICE

_CUDA_PREFIX = "torch.cuda."
_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _TensorType(type):
    """The class of each of those types."""

    dtype: torch.dtype
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=DEVICE).new(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return tensors.is_ours(value) and value.dtype == cls.dtype


def _our_name(kind: Any) -> str | None:
    """Returns our name for a CUDA tensor type, which may be given by its name, or None for any other value."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else ""
    return name.replace(_CUDA_PREFIX, TYPE_PREFIX) if name.startswith(_CUDA_PREFIX) else None


def _type(stock: Any, tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Implements `Tensor.type`. Programs look for "cuda" in the name that it returns."""
    result = stock(tensor, _our_name(dtype) or dtype, *args, **kwargs)
    return result.replace(TYPE_PREFIX, _CUDA_PREFIX) if isinstance(result, str) else result


def _set_default(stock: Any, kind: Any) -> None:
    name = _our_name(kind)
    stock(name.replace(TYPE_PREFIX, "torch.") if name else kind)
    torch.set_default_device(DEVICE if name else None)


def apply() -> None:
    for name in (f"{kind}Tensor" for kind in _KINDS):
        members = {"__module__": "torch.cuda", "dtype": getattr(torch, name).dtype}
        setattr(torch.cuda, name, _TensorType(name, (), members))
    replace_builtin(torch.Tensor, "type", _type)
    replace_function(torch, "set_default_tensor_type", _set_default)
