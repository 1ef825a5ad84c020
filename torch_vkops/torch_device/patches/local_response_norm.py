"""Routes `F.local_response_norm` on Vulkan tensors to `vkops::local_response_norm`.

torch's version is plain Python, so there is no operator to register a kernel for. The function object stays and only
its code is replaced. That way earlier imports of it are patched too, and torch's function tables for
`__torch_function__`, fx and Dynamo stay valid.
"""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import has_torch_function_unary

from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.registration import NAME

_public: Any = F.local_response_norm
_stock = functools.wraps(_public)(types.FunctionType(_public.__code__, vars(F), argdefs=_public.__defaults__))
del _stock.__wrapped__


def _vkops_local_response_norm(input: torch.Tensor, size: int, alpha: float, beta: float, k: float) -> torch.Tensor:
    if has_torch_function_unary(input) or not tensors.is_ours(input):
        return _stock(input, size, alpha, beta, k)
    if internals.differentiated((input,), {}):
        return _stock(input, size, alpha, beta, k)
    if torch.is_autocast_enabled(NAME) and input.dtype in (torch.float16, torch.bfloat16):
        input = input.float()  # as on CUDA, where `pow` does this
    return torch.ops.vkops.local_response_norm.default(input, size, alpha, beta, k)


def local_response_norm(input: torch.Tensor, size: int, alpha: float, beta: float, k: float) -> torch.Tensor:
    """Supplies the new code of `F.local_response_norm`, which runs with `torch.nn.functional`'s globals."""
    return _vkops_local_response_norm(input, size, alpha, beta, k)


def apply() -> None:
    vars(F)[_vkops_local_response_norm.__name__] = _vkops_local_response_norm
    _public.__code__ = local_response_norm.__code__
    _public.__prepare_scriptable__ = lambda: _stock
