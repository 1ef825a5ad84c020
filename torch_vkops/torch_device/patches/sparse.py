"""Makes arithmetic between a sparse CPU tensor and a Vulkan tensor raise an error.

Sparse dispatch keys outrank ours, so such a call reaches PyTorch's sparse CPU kernels. Most of them check devices.
Those listed here would read the Vulkan tensor's data pointer as host memory, and crash the process.
"""

import functools
import warnings
from typing import Any

import torch

from torch_vkops.torch_device import tensors
from torch_vkops.torch_device.registration import DEVICE

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_TAKE_NUMBERS = (aten.add.Tensor, aten.add_.Tensor, aten.add.out, aten.sub.Tensor, aten.sub_.Tensor, aten.sub.out)
_UNCHECKED = {
    "SparseCPU": (
        *_TAKE_NUMBERS,
        *(aten.addmm.default, aten.addmm_.default, aten.addmm.out, aten.mm.default, aten.mm.out),
        *(aten.bmm.default, aten.bmm.out, aten.sspaddmm.out, aten.index_select.default),
    ),
    "SparseCsrCPU": (
        *(aten.addmm.out, aten.addmv.out, aten.triangular_solve.X, aten._sparse_mm_reduce_impl.default),
        *(aten.sparse_sampled_addmm.default, aten.sparse_sampled_addmm.out),
    ),
}


def _checked(operator: Any, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, torch.Tensor) and tensors.is_ours(value) for value in (*args, *kwargs.values())):
        raise RuntimeError(
            f"{operator.name()} expected all tensors on one device, but got a sparse CPU tensor and one on {DEVICE}. "
            "Sparse tensors work only on the CPU, so call .cpu() on the dense one, or .to_dense() on the sparse one."
        )
    if operator in _TAKE_NUMBERS:  # a Python kernel gets a number as it is, but the C++ one needs a tensor
        args = tuple(
            x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.result_type(*args), device="cpu")
            for x in args
        )
    return kernel.call_boxed(keys, *args, **kwargs)


def apply() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is being replaced
        for key, operators in _UNCHECKED.items():
            for operator in operators:
                checked = functools.partial(_checked, operator, torch.library.get_kernel(operator, key))
                _library.impl(operator, checked, key, with_keyset=True)
