"""Sends `F.local_response_norm` of our tensors to our operator. torch's is plain Python, with no kernel to replace.

The function keeps its identity and gets new code. So names that were imported earlier reach us too, and torch's
tables of functions, for `__torch_function__`, fx and Dynamo, stay right.
"""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import has_torch_function_unary

from torch_vkops.torch_device import internals, tensors

_public: Any = F.local_response_norm
_stock = functools.wraps(_public)(types.FunctionType(_public.__code__, vars(F), argdefs=_public.__defaults__))
del _stock.__wrapped__


def _vkops_local_response_norm(input: torch.Tensor, size: int, alpha: float, beta: float, k: float) -> torch.Tensor:
    if has_torch_function_unary(input) or not tensors.is_ours(input):
        return _stock(input, size, alpha, beta, k)
    if internals.differentiated((input,), {}):
        return _stock(input, size, alpha, beta, k)
    return torch.ops.vkops.local_response_norm.default(input, size, alpha, beta, k)


def local_response_norm(input: torch.Tensor, size: int, alpha: float, beta: float, k: float) -> torch.Tensor:
    """This code runs among the globals of `torch.nn.functional`."""
    return _vkops_local_response_norm(input, size, alpha, beta, k)


def apply() -> None:
    vars(F)[_vkops_local_response_norm.__name__] = _vkops_local_response_norm
    _public.__code__ = local_response_norm.__code__
    _public.__prepare_scriptable__ = lambda: _stock
