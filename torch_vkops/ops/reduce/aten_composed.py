"""Reductions that are composed of a few other operators: `nansum`, `cdist`, `mse_loss` and `nll_loss`."""

import math

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out, in_dtype_of_out
from torch_vkops.dispatch.registry import implements, implements_composite
from torch_vkops.dispatch.widening import widened
from torch_vkops.plan.planner import NoShader

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # PyTorch's numbers for a loss's `reduction`
_MAX_DIFFERENCES = 1 << 27  # that `cdist` holds on the device


@implements_composite(aten.nansum.default)
def nansum(
    input: torch.Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    checks.needs_shader(input.dtype, dtype or input.dtype, integers=True)
    return input.nan_to_num(0, math.inf, -math.inf).sum(dim, keepdim, dtype=dtype)


implements(aten.nansum.out, cached=False)(in_dtype_of_out(aten.nansum.default))


@implements(aten._cdist_forward.default)
def cdist(x1: torch.Tensor, x2: torch.Tensor, p: float, compute_mode: int | None) -> torch.Tensor:
    """Takes the norm of each pair's difference. PyTorch sends most Euclidean distances to a matmul before this."""
    shape = aten._cdist_forward(x1.to("meta"), x2.to("meta"), p, compute_mode).shape
    checks.same_device("cdist", x1=x1, x2=x2)
    checks.same_dtype("cdist", x1=x1, x2=x2)
    checks.needs_shader(x1.dtype)
    if x1.size(-1) == 0:
        return x1.new_zeros(shape)
    if math.prod(shape) * x1.size(-1) > _MAX_DIFFERENCES:
        raise NoShader("it holds the difference of every pair, and here there are too many")
    differences = widened(x1).unsqueeze(-2) - widened(x2).unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1).to(x1.dtype)


@implements(aten.mse_loss.default)
def mse_loss(input: torch.Tensor, target: torch.Tensor, reduction: int = _MEAN) -> torch.Tensor:
    checks.needs_shader(dtype := torch.result_type(input, target))
    squares = (widened(input) - widened(target)).square()
    return (squares if reduction == _NONE else squares.mean() if reduction == _MEAN else squares.sum()).to(dtype)


implements_out(aten.mse_loss.out, aten.mse_loss.default, cast=True)


def _check_nll_loss(input: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None) -> None:
    """Checks a batch, whose classes are along dimension 1."""
    checks.same_device("nll_loss", input=input, target=target, weight=weight)
    checks.same_dtype("nll_loss", input=input, weight=weight)
    checks.needs_shader(input.dtype)
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"nll_loss: target must be torch.int64 or torch.uint8, but is {target.dtype}")
    if target.shape != (shape := (input.size(0), *input.shape[2:])):
        raise RuntimeError(f"nll_loss: size mismatch: target must have shape {shape}, but has {tuple(target.shape)}")
    if weight is not None and weight.shape != (input.size(1),):
        raise RuntimeError(
            f"nll_loss: weight tensor should be defined either for all {input.size(1)} classes or no classes, "
            f"but has shape {tuple(weight.shape)}"
        )


def _nll_loss(
    input: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a batch's loss, and the sum of the weights, which is 0 if nothing is reduced. It adds in fp32."""
    _check_nll_loss(input, target, weight)
    ignored = target.long() == ignore_index
    classes = target.long().masked_fill(ignored, 0)
    losses = -input.gather(1, classes.unsqueeze(1)).squeeze(1).float()
    weights = None if weight is None else weight[classes].float().masked_fill(ignored, 0)
    losses = (losses if weights is None else losses * weights).masked_fill(ignored, 0)
    if reduction == _NONE:
        return losses.to(input.dtype), input.new_zeros(())
    total = (~ignored if weights is None else weights).sum(dtype=torch.float32)
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(input.dtype), total.to(input.dtype)


@implements(aten.nll_loss_forward.default)
def nll_loss(
    input: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if input.dim() not in (1, 2) or target.dim() > 1:
        raise RuntimeError(
            "nll_loss: input must have 1 or 2 dimensions and target at most 1, "
            f"but their shapes are {tuple(input.shape)} and {tuple(target.shape)}"
        )
    if input.dim() == 2:
        return _nll_loss(input, target, weight, reduction, ignore_index)
    if target.numel() != 1:
        raise ValueError(f"nll_loss: For 1D input, 1D target must have size 1, but has {target.numel()}")
    alone = _SUM if reduction == _NONE else reduction  # a sum of one, since PyTorch then gives the weight too
    return _nll_loss(input.unsqueeze(0), target.view(1), weight, alone, ignore_index)


@implements(aten.nll_loss2d_forward.default)
def nll_loss2d(
    input: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if input.dim() != 4:
        raise RuntimeError(f"nll_loss2d: input must have 4 dimensions, but has shape {tuple(input.shape)}")
    return _nll_loss(input, target, weight, reduction, ignore_index)


implements_out(aten.nll_loss_forward.output, aten.nll_loss_forward.default)
implements_out(aten.nll_loss2d_forward.output, aten.nll_loss2d_forward.default)
