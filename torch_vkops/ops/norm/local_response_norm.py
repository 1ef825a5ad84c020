"""The `local_response_norm` operator, computed in one pass over memory."""

import math

import torch
import torch.nn.functional as F

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import FLOATS, Operand
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, divisor

_MAX_WINDOW_IN_REGISTERS = 32
_MAX_WINDOW = 16384  # one invocation adds a whole window, and lavapipe ends its loops after 65,535 iterations
_FLOAT32 = torch.finfo(torch.float32)


def check(input: torch.Tensor, size: int, alpha: float, beta: float, k: float) -> torch.Tensor:
    if input.dim() < 3:
        raise ValueError(f"local_response_norm: input must have 3 or more dimensions, but has {input.dim()}")
    if input.numel() == 0:  # PyTorch checks nothing else for an empty input
        return torch.empty_like(input)
    if size < 1:
        raise RuntimeError(f"local_response_norm: size must be at least 1, but got {size}")
    if input.dtype == torch.int64:  # the one integer type that PyTorch's pooling takes
        return torch.empty_like(input, dtype=torch.get_default_dtype())
    if input.dtype not in (*FLOATS, torch.float64):
        raise NotImplementedError(f"local_response_norm: input must be of a real floating type, but is {input.dtype}")
    return torch.empty_like(input)


def _reach(size: int, channels: int) -> tuple[int, int]:
    """Returns how many channels a window covers before and after the channel that it normalises."""
    return min(size // 2, channels - 1), min((size - 1) // 2, channels - 1)


def reference(input: torch.Tensor, size: int, alpha: float, beta: float, k: float) -> torch.Tensor:
    if input.numel() == 0:
        return torch.empty_like(input)
    if input.dtype == torch.int64:  # PyTorch truncates the mean of the squares
        return F.local_response_norm(input.contiguous(), size, alpha, beta, k)
    x = widened(input)
    before, after = _reach(size, x.shape[1])
    squares = F.pad(x.square().movedim(1, -1), (before, after)).unfold(-1, before + 1 + after, 1).sum(-1)
    return x / (k + alpha / size * squares.movedim(-1, 1)) ** beta


def _chunk(channels: int, vector: int, interleaved: bool) -> int:
    """Returns the number of channels per invocation.

    With planar channels, a larger chunk saves reading neighbours twice. With interleaved ones, the cache saves that.
    """
    return max(vector, 4) if interleaved else ceil_div(channels, ceil_div(channels, 12))


def plan(planner: Planner, result: Operand, input: Operand, size: int, alpha: float, beta: float, k: float) -> None:
    checks.needs_shader(input.dtype)
    order = result.order
    source = strided.dense(planner, input, order)
    channels = input.shape[1]
    inner = math.prod(input.shape[dim] for dim in order[order.index(1) + 1 :])
    before, after = _reach(size, channels)
    if min(before + 1 + after, channels) > _MAX_WINDOW:
        raise NoShader(f"its shader takes windows of at most {_MAX_WINDOW:,} channels")
    wide = before + after >= _MAX_WINDOW_IN_REGISTERS
    vector = source.vector(channels) if inner == 1 and not wide else 1
    chunk = 1 if wide else _chunk(channels, vector, inner == 1)
    planner.launch_each(
        "lrn",
        input.numel // channels * ceil_div(channels, chunk),
        accessed=input.numel * min(before + 1 + after, channels) * input.itemsize,
        TYPE=input.code,
        CHANNELS=channels,
        BEFORE=before,
        AFTER=after,
        CHUNK=chunk,
        VECTOR=vector,
        INTERLEAVED=inner == 1,
        WIDE=wide,
        ORDINARY=alpha >= 0 and all(_FLOAT32.tiny <= value <= _FLOAT32.max for value in (k, beta)),
        source=source,
        target=result,
        inner=divisor(inner),
        scale=alpha / size,
        beta=beta,
        k=k,
    )


local_response_norm = Operator(
    "local_response_norm(Tensor input, int size, float alpha=1e-4, float beta=0.75, float k=1.0) -> Tensor",
    check,
    reference,
    plan,
)
