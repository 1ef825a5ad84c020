"""Kernels that fill a tensor with random numbers: they draw on the host, and upload without waiting for the device.

PyTorch builds `rand`, `randn`, `randint`, dropout and the `_like` and `out=` forms from these.
"""

import functools
from typing import Any

import torch

from torch_vkops.dispatch.registry import implements
from torch_vkops.torch_device import internals, placeholders

aten = torch.ops.aten


def _on_host(target: torch.Tensor) -> torch.Tensor:
    """Returns an empty CPU tensor to draw into. It has the strides of `target`, on which the numbers depend.

    A capture ends here, before it can advance the generator.
    """
    placeholders.needs_host("it draws random numbers on the host")
    return torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="cpu")


def draw(operator: internals.Overload, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Fills `target` as an in-place random operator fills a CPU tensor of the same layout."""
    return target.copy_(operator(_on_host(target), *args, **kwargs))


for _operator in (
    aten.uniform_.default,
    aten.normal_.default,
    aten.random_.default,
    aten.random_.to,
    getattr(aten.random_, "from"),
    aten.exponential_.default,
    aten.bernoulli_.float,
    aten.cauchy_.default,
    aten.log_normal_.default,
    aten.geometric_.default,
):
    implements(_operator, cached=False)(functools.partial(draw, _operator))


@implements(aten.randperm.generator_out, cached=False)
def randperm(n: int, *, generator: torch.Generator | None, out: torch.Tensor) -> torch.Tensor:
    order = aten.randperm.generator_out(n, generator=generator, out=_on_host(out))
    return out.resize_(n).copy_(order)
