"""Every process-wide patch that this package applies to torch. None changes a call that works without it."""

import functools
from typing import Any

import torch

from torch_vkops.torch_device import internals, module, tensors
from torch_vkops.torch_device.patches import (
    autocast,
    autograd,
    encoder,
    fake,
    generator,
    local_response_norm,
    methods,
    privateuse1,
    sparse,
    storage,
    streams,
    swapping,
    torchscript,
)
from torch_vkops.torch_device.registration import AUTOGRAD_KEY, DEVICE, KEY, NAME, ON_PRIVATEUSE1

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter, torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer
_library = torch.library.Library("aten", "IMPL")


def _print_from_the_cpu() -> None:
    """Makes printing copy a Vulkan tensor to the CPU first.

    The formatter does arithmetic on the tensor, which would otherwise cause a series of fallbacks.
    """
    printing: Any = torch._tensor_str
    original = printing._tensor_str

    @functools.wraps(original)
    def format_values(tensor: torch.Tensor, indent: int) -> str:
        return original(tensor.detach().cpu() if tensors.is_ours(tensor) else tensor, indent)

    printing._tensor_str = format_values


def _keep_parameters_when_modules_move() -> None:
    """Allows `parameter.data = moved` between the Vulkan device and the CPU or CUDA.

    It also tells a tensor's watchers of that change. On the PrivateUse1 device, `Module.to` would otherwise create new
    Parameters, which unties shared ones.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    original = internals.composite_kernel(operator)

    def plain(tensor: torch.Tensor) -> bool:
        dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
        return dense and tensor.device.type in (NAME, "cpu", "cuda") and type(tensor) in _PLAIN_TYPES

    def compatible(a: torch.Tensor, b: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            if plain(a) and a.device == DEVICE:  # this call is the only sign of `a.data = b`
                tensors.notify_watchers(a.untyped_storage())
            return (plain(a) and plain(b)) or original(a, b)

    # The operator is composite, so it runs at an autograd key, and AutogradCPU and AutogradCUDA outrank AutogradOther.
    for key in [KEY, AUTOGRAD_KEY] + ([] if ON_PRIVATEUSE1 else ["AutogradCPU", "AutogradCUDA"]):
        _library.impl(operator, compatible, key)
    # In inference mode a dispatch mode gets the operator first, and may decompose it, as `FlopCounterMode` does.
    operator.py_impl(torch._C.DispatchKey.CompositeImplicitAutograd)(compatible)


def _explain_dlpack() -> None:
    """Makes DLPack export of a Vulkan tensor raise an error that says what to do, which torch's does not."""

    def explained(original: Any) -> Any:
        @functools.wraps(original)
        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensors.is_ours(tensor):
                raise BufferError(f"DLPack cannot describe a {DEVICE} tensor. Pass tensor.cpu() instead.")
            return original(tensor, *args, **kwargs)

        return method

    for name in ("__dlpack__", "__dlpack_device__"):
        setattr(torch.Tensor, name, explained(getattr(torch.Tensor, name)))


def apply() -> None:
    """Applies all the patches. It is called once, when the package is imported."""
    if ON_PRIVATEUSE1:
        privateuse1.apply()
    if not hasattr(torch, "vulkan"):
        torch._register_device_module("vulkan", module)
    _print_from_the_cpu()
    _keep_parameters_when_modules_move()
    _explain_dlpack()
    autocast.apply()
    generator.apply()
    methods.apply()
    torchscript.apply()
    sparse.apply()
    storage.apply()
    streams.apply()
    swapping.apply()
    local_response_norm.apply()
    encoder.apply()
    fake.apply()
    if not ON_PRIVATEUSE1:
        autograd.apply()
