"""Joining and rearranging tensors: cat, stack, repeat, roll, flip, tril and triu."""

from collections.abc import Sequence

import torch

from torch_vkops.aten.out import implements_out, write_apart
from torch_vkops.aten.registry import implements
from torch_vkops.backend import dispatch
from torch_vkops.ops.cat import cat
from torch_vkops.ops.flip import flip
from torch_vkops.ops.triangle import band

aten = torch.ops.aten

implements(aten.cat.default)(cat)
implements(aten.flip.default)(flip)

# torch builds these from views, cat and copy_. Registered, they are cached whole.
for _operator in (aten.stack.default, aten.repeat.default, aten.roll.default):
    implements(_operator)(dispatch.cpu_kernel(_operator))


@implements(aten.cat.out, cached=False)
def cat_out(tensors: Sequence[torch.Tensor], dim: int = 0, *, out: torch.Tensor) -> torch.Tensor:
    if not torch.can_cast(dtype := cat.check(tensors, dim).dtype, out.dtype):
        raise TypeError(f"cat: the tensors are {dtype}, which cannot be cast to out's {out.dtype}")
    return write_apart(out, torch.cat([tensor.to(out.dtype) for tensor in tensors], dim), tensors)


@implements(aten.tril.default)
def tril(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return band(input, None, diagonal)


@implements(aten.triu.default)
def triu(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return band(input, diagonal, None)


@implements(aten.tril_.default)
def tril_(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return input.copy_(tril(input, diagonal))


@implements(aten.triu_.default)
def triu_(input: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return input.copy_(triu(input, diagonal))


implements_out(aten.tril.out, aten.tril.default)
implements_out(aten.triu.out, aten.triu.default)
