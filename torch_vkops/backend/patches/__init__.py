"""Every change that we make to torch for the whole process. Each leaves other devices' tensors alone."""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from torch_vkops.backend import dispatch, tensors
from torch_vkops.backend.patches import local_response_norm
from torch_vkops.backend.registration import AUTOGRAD_KEY, DEVICE, KEY, NAME, STAND_BY, check_device

_library = torch.library.Library("aten", "IMPL")


def _print_from_the_cpu() -> None:
    """The formatter does arithmetic on the tensor, which would otherwise be a row of fallbacks."""
    printing: Any = torch._tensor_str
    original = printing._tensor_str

    @functools.wraps(original)
    def format_values(tensor: torch.Tensor, indent: int) -> str:
        return original(tensor.detach().cpu() if tensors.is_ours(tensor) else tensor, indent)

    printing._tensor_str = format_values


def _keep_parameters_when_modules_move() -> None:
    """`Module.to` makes new Parameters, which unties shared ones, unless torch allows `parameter.data = moved`."""
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    original = dispatch.composite_kernel(operator)

    def plain(tensor: torch.Tensor) -> bool:
        dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
        return (
            dense and tensor.device.type in (NAME, "cpu", "cuda") and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        )

    def compatible(a: torch.Tensor, b: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return (plain(a) and plain(b)) or original(a, b)

    # The operator is composite, so it runs at the autograd key, and the CPU's and CUDA's outrank AutogradOther.
    for key in [KEY, AUTOGRAD_KEY] + ([] if STAND_BY else ["AutogradCPU", "AutogradCUDA"]):
        _library.impl(operator, compatible, key)


def _give_fake_tensors_an_index() -> None:
    """FakeTensor turns "cuda" into "cuda:0", but would keep "vulkan" as a device that differs from "vulkan:0"."""
    original = FakeTensor.__new__

    def indexed(value: Any) -> Any:
        return DEVICE if isinstance(value, str | torch.device) and str(value) == NAME else value

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return original(cls, *map(indexed, args), **{name: indexed(value) for name, value in kwargs.items()})

    FakeTensor.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _save_and_load() -> None:
    """Checkpoints say "vulkan:0" on the stand-by too, so that they open wherever this package runs."""

    def tag(storage: Any) -> str | None:
        return "vulkan:0" if storage.device.type == NAME else None

    def restore(storage: Any, location: str) -> Any:
        if location.partition(":")[0] not in ("vulkan", NAME):
            return None
        check_device(location)
        return tensors.new_storage(tensors.allocate(storage.nbytes()), storage.nbytes()).copy_(storage)

    torch.serialization.register_package(15, tag, restore)


def apply() -> None:
    _print_from_the_cpu()
    _keep_parameters_when_modules_move()
    _save_and_load()
    local_response_norm.apply()
    if not STAND_BY:
        _give_fake_tensors_an_index()
