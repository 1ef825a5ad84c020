"""Makes what only CUDA can do raise an error that says so."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_vkops.integrations.cuda import modules
from torch_vkops.integrations.importing import after_import
from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import DEVICE

_CLASSES = ("CUDAGraph", "CUDAPluggableAllocator", "ExternalStream", "MemPool")
_USE_COMPILE = "torch.compile records and replays a model's launches as a CUDA graph does"
_PLAIN_PYTORCH = "Use the program's or the library's plain PyTorch path"


def _refusal(what: str, advice: str = _PLAIN_PYTORCH) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{what} needs CUDA itself, which torch_vkops has replaced with {DEVICE}. {advice}.")

    return refuse


def _refuse_triton(jit: Any) -> None:
    if launcher := getattr(jit, "KernelInterface", None):
        launcher.__getitem__ = _refusal("A Triton kernel")


def _refuse_building(cpp_extension: Any) -> None:
    cpp_extension._join_cuda_home = _refusal("A CUDA extension")  # every build with CUDA asks it for a path


def _refuse_nccl(stock: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    if "nccl" in str(backend):
        _refusal("NCCL", 'Use the backend "gloo", with tensors on the CPU')()
    return stock(backend or "gloo", *args, **kwargs)


def _no_array_interface(tensor: torch.Tensor) -> NoReturn:
    """CuPy and Numba would take the address for a CUDA pointer. They test for this attribute with `hasattr`."""
    raise AttributeError(f"a {tensor.device} tensor has no __cuda_array_interface__")


def apply() -> None:
    cuda: Any = torch.cuda
    others = {name for name in cuda.__all__ if inspect.isfunction(getattr(cuda, name, None))}
    modules.replace_all({name: _refusal(f"torch.cuda.{name}") for name in others}, cuda, cuda.memory)
    for name in _CLASSES:
        advice = _USE_COMPILE if name == "CUDAGraph" else _PLAIN_PYTORCH
        getattr(cuda, name).__new__ = _refusal(f"torch.cuda.{name}", advice)
    cuda._lazy_init = _refusal("This call")  # torch calls it for any CUDA device that reaches C++
    torch.Tensor.__cuda_array_interface__ = property(_no_array_interface)  # type: ignore[assignment]
    if torch.distributed.is_available():
        replace_function(torch.distributed, "init_process_group", _refuse_nccl)
    after_import("triton.runtime.jit", _refuse_triton)
    after_import("torch.utils.cpp_extension", _refuse_building)
