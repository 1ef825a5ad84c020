"""Gives `nn.TransformerEncoder` the zeros at padded positions that its nested-tensor path gives on the CPU and CUDA.

torch takes that path on no other device, and not while it compiles.
"""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from torch_vkops.torch_device import tensors

_stock = torch.nn.TransformerEncoder.forward
_thread = threading.local()


@contextlib.contextmanager
def for_our_compiler() -> Iterator[None]:
    """Inside, this thread traces a model that will run on our device, wherever its tensors are."""
    before, _thread.tracing = _is_for_our_compiler(), True
    try:
        yield
    finally:
        _thread.tracing = before


def _is_for_our_compiler() -> bool:
    return getattr(_thread, "tracing", False)


# As `torch.compiler.assume_constant_result`, which would import Dynamo.
_is_for_our_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _would_nest(encoder: Any, src: torch.Tensor) -> bool:
    """torch's conditions, other than those on the device and the masks."""
    first = encoder.layers[0]
    if not (torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)):
        return False
    if first.training or src.dim() != 3 or src.is_nested or torch.is_autocast_enabled():
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *first.parameters())))


def _vkops_encoder(encoder: Any, src: torch.Tensor, mask: Any, padding: Any, is_causal: Any) -> torch.Tensor:
    padded = padding is not None and mask is None
    if not (padded and (tensors.is_ours(src) or _is_for_our_compiler()) and _would_nest(encoder, src)):
        return _stock(encoder, src, mask, padding, is_causal)
    padding = F._canonical_mask(padding, "src_key_padding_mask", None, "mask", src.dtype)
    marked = padding != 0
    positions = torch.arange(src.shape[1], device=src.device)
    dropped = positions >= (~marked).sum(1, keepdim=True)  # a nested tensor takes the padding to be at the end
    if getattr(encoder, "mask_check", True):  # one gap in the batch, and torch keeps to its ordinary path
        dropped = dropped & (dropped == marked).all()
    else:
        padding = torch.zeros_like(padding)
    padding = padding.masked_fill(dropped, -torch.inf)
    for layer in encoder.layers:
        src = layer(src, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=padding)
    src = src.masked_fill(dropped.unsqueeze(2), 0)
    return src if encoder.norm is None else encoder.norm(src)


def forward(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
    """This code runs among the globals of torch's module, where TorchScript looks up the names in the original."""
    return _vkops_encoder(self, src, mask, src_key_padding_mask, is_causal)


def apply() -> None:
    names = vars(sys.modules[_stock.__module__])
    names[_vkops_encoder.__name__] = _vkops_encoder
    method = types.FunctionType(forward.__code__, names, argdefs=forward.__defaults__)
    torch.nn.TransformerEncoder.forward = functools.wraps(_stock)(method)  # type: ignore[method-assign]
