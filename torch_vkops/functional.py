"""Drop-in, autograd-free replacements for PyTorch functions.

Tensors on `vulkan` stay there. Tensors on another device are uploaded, and the result comes back to that device.
Where there is no usable Vulkan device, the CPU reference runs, with one warning.
"""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
import torch.nn.functional as F

from torch_vkops import runtime
from torch_vkops.dispatch import fallback
from torch_vkops.dispatch.library import Operator, refuse_derivatives, warn_no_gradient
from torch_vkops.dispatch.out import write_out
from torch_vkops.errors import NoDeviceError
from torch_vkops.execution import uploaded
from torch_vkops.ops.common import window
from torch_vkops.ops.conv import depthwise
from torch_vkops.ops.conv.conv2d import conv2d as conv2d_operator
from torch_vkops.ops.gemm.quantized_linear import quantized_linear as quantized_linear_operator
from torch_vkops.ops.norm.local_response_norm import local_response_norm as lrn_operator
from torch_vkops.ops.reduce.sum import sum as sum_operator
from torch_vkops.ops.scan.cumulative import cumsum as cumsum_operator
from torch_vkops.torch_device import internals, transfer
from torch_vkops.torch_device.registration import DEVICE

__all__ = [
    "conv2d",
    "cumsum",
    "depthwise_conv2d",
    "local_response_norm",
    "prepack_depthwise_weight",
    "quantized_linear",
    "sum",
]

_Size = int | Sequence[int]
_CHECKS_KEPT = 1024
_checks: dict[tuple[Any, ...], torch.Tensor] = {}  # the cache of `_checked`, which is cleared when it is full


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _without_gradient(values: Sequence[Any]) -> Sequence[Any]:
    """Detaches the tensors that need a gradient, with a warning. Raises for forward-mode AD and `torch.func`."""
    refuse_derivatives("torch_vkops.functional", values)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(values)):
        warn_no_gradient()
        return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
    return values


def _checked(operator: Operator, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    """Checks a call, and returns its result as a meta tensor and its signature.

    Only a call on ordinary CPU tensors has a signature, and is checked just once. Its other arguments count by their
    `repr`, since 1, 1.0 and True are equal but are not equally valid.
    """
    if not transfer.are_ordinary(_tensors(args)):
        return operator.check_via_dispatcher(*args, **kwargs), None
    described = [(a.shape, a.stride(), a.dtype) if isinstance(a, torch.Tensor) else repr(a) for a in args]
    result = _checks.get(key := (operator, repr(kwargs), *described))
    if result is None:
        if len(_checks) >= _CHECKS_KEPT:
            _checks.clear()
        result = _checks[key] = operator.check_via_dispatcher(*args, **kwargs)
    return result, key


def _call(operator: Operator, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Calls an operator directly, or through `_round_trip` if its input is not on the Vulkan or meta device."""
    if not isinstance(args[0], torch.Tensor) or args[0].device == DEVICE or args[0].is_meta:
        return operator.overload(*args, **kwargs)
    return _round_trip(operator, args, kwargs)


@internals.untraced
def _round_trip(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Uploads the tensors, runs the operator, and returns the result on the input's device."""
    internals.break_graph()
    if args[0].is_cpu and torch.compiler.is_exporting() and internals.is_traced(args[0]):
        return operator.overload(*args, **kwargs)  # `torch_vkops.compile` moves the whole graph to the device
    home, args = args[0].device, _without_gradient(args)
    layout, signature = _checked(operator, *args, **kwargs)
    together = signature and transfer.can_upload_together(_tensors(args)) and runtime.is_available()
    queued = uploaded.run(operator.overload, args, kwargs, signature) if together else None  # reading submits it all
    result = _on_moved(operator, args, kwargs) if queued is None else queued
    if result.stride() == layout.stride():
        return result.to(home) if queued is None else transfer.to_host(result)
    # Uploading makes a view dense, which can change the result's memory format. Restore the one that PyTorch gives.
    return torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=home).copy_(result)


def _on_moved(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Moves each tensor with `to` and runs the operator. With no Vulkan device it runs on the CPU, and reports that."""
    try:
        runtime.adapter()
        device = DEVICE
    except NoDeviceError as reason:
        fallback.report_no_device(f"vkops::{operator.name}", str(reason))
        device = torch.device("cpu")
    return operator.overload(*(a.to(device) if isinstance(a, torch.Tensor) else a for a in args), **kwargs)


def _pair(value: _Size) -> list[int]:
    return list(value) if isinstance(value, Sequence) else [value, value]


def _convolve(
    operator: Operator,
    window_dims: slice,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: _Size,
    padding: _Size | str,
    dilation: _Size,
    *more: Any,
) -> torch.Tensor:
    """Calls a convolution operator, adding what the operators lack: unbatched input and "same" or "valid" padding.

    `window_dims` selects the height and width in the weight's shape.
    """
    for name, tensor in (("input", input), ("weight", weight)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{operator.name}: {name} must be a tensor, but got {type(tensor).__name__}")
    (input,) = _without_gradient((input,))
    unbatched = input.dim() == 3
    if unbatched:
        input = input.unsqueeze(0)
    stride, dilation = _pair(stride), _pair(dilation)
    if padding == "valid":
        padding = 0
    elif padding == "same":
        if any(step != 1 for step in stride):
            raise RuntimeError(f"{operator.name}: padding='same' needs a stride of 1, but got {tuple(stride)}")
        window.check_rank(operator.name, input=input, weight=weight)
        span = window.window(operator.name, weight.shape[window_dims], stride, [0], dilation).span
        padding, extra = [max(size - 1, 0) // 2 for size in span], [1 - size % 2 for size in span]
        if any(extra):  # as in PyTorch, the extra row and column go at the end
            if not torch.compiler.is_compiling():  # the check's meta tensors would end up in the graph
                _checked(operator, input, weight, bias, stride, [size // 2 for size in span], dilation, *more)
            input = F.pad(input, (0, extra[1], 0, extra[0]))
    elif isinstance(padding, str):
        raise RuntimeError(f"{operator.name}: padding must be 'same', 'valid' or integers, but got {padding!r}")
    result = _call(operator, input, weight, bias, stride, _pair(padding), dilation, *more)
    return result.squeeze(0) if unbatched else result


def quantized_linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None = None,
    group_size: int | None = None,
) -> torch.Tensor:
    """Like `torch.nn.functional.linear`, for 8-bit or 4-bit weights in the layout of docs/quantization.md."""
    return _call(quantized_linear_operator, input, weight, scales, bias, group_size)


def local_response_norm(
    input: torch.Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> torch.Tensor:
    """Like `torch.nn.functional.local_response_norm`."""
    return _call(lrn_operator, input, size, alpha, beta, k)


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
    *,
    activation: str = "none",
) -> torch.Tensor:
    """Like `torch.nn.functional.conv2d`, with an optional "relu", "relu1" (clamp to [-1, 1]) or "relu6" after it."""
    return _convolve(conv2d_operator, slice(2, 4), input, weight, bias, stride, padding, dilation, groups, activation)


def prepack_depthwise_weight(weight: torch.Tensor) -> torch.Tensor:
    """Rearranges an (O, 1, KH, KW) weight into the (ceil(O / 4), KH, KW, 4) that `depthwise_conv2d` takes."""
    return _call(depthwise.prepack_depthwise_weight, weight)


def depthwise_conv2d(
    input: torch.Tensor,
    packed_weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    multiplier: int = 1,
    activation: str = "none",
) -> torch.Tensor:
    """Like `conv2d` with one group per input channel, and `multiplier` output channels per group.

    `packed_weight` comes from `prepack_depthwise_weight`.
    """
    operator = depthwise.depthwise_conv2d
    return _convolve(
        operator, slice(1, 3), input, packed_weight, bias, stride, padding, dilation, multiplier, activation
    )


def _reduce(
    operator: Operator, input: torch.Tensor, *args: Any, dtype: torch.dtype | None, out: torch.Tensor | None
) -> torch.Tensor:
    """Calls `sum` or `cumsum`, handling `dtype` and `out` as PyTorch does."""
    if isinstance(dtype, type):  # such as `float`
        dtype = torch.empty((), dtype=dtype, device="meta").dtype
    if out is None:
        return _call(operator, input, *args, dtype=dtype)
    return write_out(out, _call(operator, input, *args, dtype=dtype or out.dtype))


def _either(name: str, value: Any, alias: str, other: Any) -> Any:
    """Returns an argument that was passed under its own name or under its NumPy alias, as PyTorch allows."""
    if value is not None and other is not None:
        raise TypeError(f"got both {name} and its alias {alias}")
    return other if value is None else value


def cumsum(
    input: torch.Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    axis: int | None = None,
) -> torch.Tensor:
    """Like `torch.cumsum`."""
    dim = _either("dim", dim, "axis", axis)
    if dim is None:
        raise TypeError("cumsum: the argument dim is missing")
    return _reduce(cumsum_operator, input, index(dim), dtype=dtype, out=out)


def sum(
    input: torch.Tensor,
    dim: _Size | None = None,
    keepdim: bool | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    axis: _Size | None = None,
    keepdims: bool | None = None,
) -> torch.Tensor:
    """Like `torch.sum`."""
    dim, keepdim = _either("dim", dim, "axis", axis), _either("keepdim", keepdim, "keepdims", keepdims)
    dims = dim if dim is None or isinstance(dim, Sequence) else [dim]
    dims = dims and [index(item) if isinstance(item, torch.Tensor) else item for item in dims]
    return _reduce(sum_operator, input, dims, keepdim or False, dtype=dtype, out=out)
