"""Kernels for random operators that also take tensors. The host draws plain numbers, and shaders do the arithmetic.

Each takes the steps of PyTorch's CPU kernel in the same order, and so gives the same values.
"""

import math

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import resize_out
from torch_vkops.dispatch.overlap import refuse_expanded
from torch_vkops.dispatch.registry import implements
from torch_vkops.ops.common.layout import broadcast
from torch_vkops.ops.random.aten_draws import draw
from torch_vkops.ops.random.parameter import parameter
from torch_vkops.plan.operand import dense_strides
from torch_vkops.torch_device import tensors

aten = torch.ops.aten
Generator = torch.Generator | None
Parameter = torch.Tensor | float


@implements(aten.bernoulli_.Tensor, cached=False)
def bernoulli_(target: torch.Tensor, p: torch.Tensor, *, generator: Generator = None) -> torch.Tensor:
    """Compares each probability with a uniform fp32 number. These are drawn in the target's memory order."""
    if not tensors.is_ours(target):
        checks.same_device("bernoulli", target=target, p=p)
    if not tensors.is_ours(p):
        return draw(aten.bernoulli_.Tensor, target, p.cpu(), generator=generator)
    if not target.numel():
        return target
    checks.needs_shader(p.dtype)
    checks.arithmetic("bernoulli", "the result", target.dtype, allow_bool=True)
    checks.needs_shader(target.dtype, integers=True)
    refuse_expanded(target)
    p = parameter(p, 1.0).expand(target.shape)
    return target.copy_(torch.empty_like(target, dtype=torch.float32).uniform_(generator=generator) < p)


@implements(aten.bernoulli.out, cached=False)
def bernoulli_out(p: torch.Tensor, *, generator: Generator = None, out: torch.Tensor) -> torch.Tensor:
    return out.resize_(p.shape).bernoulli_(p, generator=generator)


def normal(
    mean: Parameter, std: Parameter = 1.0, *, generator: Generator = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Scales and shifts standard normal numbers. At least one of `mean` and `std` is a tensor."""
    given = {name: value for name, value in (("mean", mean), ("std", std)) if isinstance(value, torch.Tensor)}
    placed = {name: value for name, value in given.items() if value.dim() or not value.is_cpu}
    checks.same_device("normal", out=out, **placed)
    shape, dtypes = broadcast("normal", [value.shape for value in given.values()]), [v.dtype for v in given.values()]
    checks.needs_shader(*dtypes, *([] if out is None else [out.dtype]))
    if out is None:
        out = tensors.empty(shape, dense_strides(shape), dtypes[0])
    resize_out(out, shape)
    if isinstance(std, torch.Tensor):
        std = parameter(std, math.inf)
        out.normal_(generator=generator).mul_(std)
    else:
        out.normal_(0, std, generator=generator)
    return out.add_(mean if isinstance(mean, torch.Tensor) else torch.tensor(mean, dtype=out.dtype, device="cpu"))


for _name in ("Tensor_float", "float_Tensor", "Tensor_Tensor"):
    implements(getattr(aten.normal, _name), cached=False)(normal)
    implements(getattr(aten.normal, f"{_name}_out"), cached=False)(normal)


@implements(aten.native_dropout.default, cached=False)
def native_dropout(input: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if not input.numel():
        return input.clone(), torch.empty_like(input)
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    kept = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * kept.to(input.dtype).mul_(0.0 if p == 1 else 1 / (1 - p)), kept
