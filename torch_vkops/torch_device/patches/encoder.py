"""Makes `nn.TransformerEncoder` output zeros at padded positions, as its nested-tensor path does on the CPU and CUDA.

torch does not take that path on other devices, or while it compiles.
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
from torch_vkops.torch_device.registration import NAME

_stock = torch.nn.TransformerEncoder.forward
_thread = threading.local()


@contextlib.contextmanager
def for_our_compiler() -> Iterator[None]:
    """Marks this thread as tracing a model for the Vulkan device, so the patch applies to any tensors."""
    before, _thread.tracing = _is_for_our_compiler(), True
    try:
        yield
    finally:
        _thread.tracing = before


def _is_for_our_compiler() -> bool:
    return getattr(_thread, "tracing", False)


# Does what `torch.compiler.assume_constant_result` does, without importing Dynamo.
_is_for_our_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _would_nest(encoder: Any, src: torch.Tensor) -> bool:
    """Whether torch would take the nested-tensor path, apart from its conditions on the device and the masks."""
    first = encoder.layers[0]
    if not (torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)):
        return False
    if first.training or src.dim() != 3 or src.is_nested:
        return False
    if torch.is_autocast_enabled() or torch.is_autocast_enabled(NAME):
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *first.parameters())))


def _vkops_encoder(encoder: Any, src: torch.Tensor, mask: Any, padding: Any, is_causal: Any) -> torch.Tensor:
    """Runs the encoder, reproducing the nested-tensor path's results with ordinary tensors where it applies."""
    padded = padding is not None and mask is None
    if not (padded and (tensors.is_ours(src) or _is_for_our_compiler()) and _would_nest(encoder, src)):
        return _stock(encoder, src, mask, padding, is_causal)
    padding = F._canonical_mask(padding, "src_key_padding_mask", None, "mask", src.dtype)
    marked = padding != 0
    positions = torch.arange(src.shape[1], device=src.device)
    dropped = positions >= (~marked).sum(1, keepdim=True)  # nested tensors assume that padding is at the end
    if getattr(encoder, "mask_check", True):  # torch takes its ordinary path if any padding is not at the end
        dropped = dropped & (dropped == marked).all()
    else:
        padding = torch.zeros_like(padding)
    padding = padding.masked_fill(dropped, -torch.inf)
    for layer in encoder.layers:
        src = layer(src, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=padding)
    src = src.masked_fill(dropped.unsqueeze(2), 0)
    return src if encoder.norm is None else encoder.norm(src)


def forward(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
    """Replaces `TransformerEncoder.forward`.

    `apply` gives this code the globals of torch's module, because TorchScript looks up the original's names there.
    """
    return _vkops_encoder(self, src, mask, src_key_padding_mask, is_causal)


def apply() -> None:
    names = vars(sys.modules[_stock.__module__])
    names[_vkops_encoder.__name__] = _vkops_encoder
    method = types.FunctionType(forward.__code__, names, argdefs=forward.__defaults__)
    torch.nn.TransformerEncoder.forward = functools.wraps(_stock)(method)  # type: ignore[method-assign]
