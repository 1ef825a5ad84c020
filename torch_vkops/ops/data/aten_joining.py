"""Kernels that join and rearrange tensors: `cat`, `stack`, `repeat`, `roll` and `flip`."""

from collections.abc import Sequence

import torch

from torch_vkops.dispatch.out import write_apart
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.copy.flip import flip
from torch_vkops.ops.data.cat import cat
from torch_vkops.torch_device import internals

aten = torch.ops.aten

implements(aten.cat.default)(cat)
implements(aten.flip.default)(flip)

# PyTorch builds these from views, `cat` and `copy_`. Registering its kernels caches each as a single call.
for _operator in (aten.stack.default, aten.repeat.default, aten.roll.default):
    implements(_operator)(internals.cpu_kernel(_operator))


@implements(aten.cat.out, cached=False)
def cat_out(tensors: Sequence[torch.Tensor], dim: int = 0, *, out: torch.Tensor) -> torch.Tensor:
    if not torch.can_cast(dtype := cat.check(tensors, dim).dtype, out.dtype):
        raise TypeError(f"cat: the tensors are {dtype}, which cannot be cast to out's {out.dtype}")
    return write_apart(out, torch.cat([tensor.to(out.dtype) for tensor in tensors], dim), tensors)
