"""Rounds a matrix to 8-bit or 4-bit levels and their scales, in the layout of docs/quantization.md.

It computes on the CPU, a block of rows at a time, so the result is the same for any device and takes little memory.
"""

import torch
import torch.nn.functional as F

_BLOCK = 1 << 18  # weights, few enough to stay in the CPU's cache
_SPANS = 15.0, 14.2, 14.6, 15.4, 15.8, 16.2  # steps that a group's range is tried at. Plain rounding has the first


def blocks(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Cuts a matrix into blocks of whole rows."""
    return matrix.split(max(_BLOCK // matrix.shape[1], 1))


def _ratio(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns a / b, or 0 where b is 0."""
    return a / b.masked_fill(b == 0, torch.inf)


def _to_8_bits(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    scales = (groups.abs().amax(-1, keepdim=True) / 127).to(dtype)
    return _ratio(groups, scales.float()).round_().clamp_(-127, 127).to(torch.int8), scales.squeeze(-1)


def _best_line(groups: torch.Tensor) -> torch.Tensor:
    """Returns a scale and a minimum for each group, whose magnitudes must be at most 1.

    Each of `_SPANS` assigns levels, and least squares fits a line to them. The line with the least error wins. Errors
    in large weights count for more, since a model suffers more from those.
    """

    def total(values: torch.Tensor) -> torch.Tensor:
        return values.sum(-1, keepdim=True)

    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    position = _ratio(groups - (low + high) / 2, high - low)
    importance = groups.square()
    importance += importance.mean(-1, keepdim=True)
    importance = _ratio(importance, total(importance))
    mean = total(importance * groups)
    deviations = importance * (groups - mean)
    best, most = torch.cat((torch.zeros_like(low), low), -1), torch.zeros_like(low)
    for span in _SPANS:
        levels = (position * span).add_(7.5).round_().clamp_(0, 15)
        levels -= (centre := total(importance * levels))
        covariance = total(deviations * levels)
        scale = _ratio(covariance, total(levels.square_().mul_(importance)))
        explained = (scale * covariance).masked_fill_(low == high, 0)  # the more, the less error is left
        best = torch.where(explained > most, torch.cat((scale, mean - scale * centre), -1), best)
        most = torch.maximum(most, explained)
    return best


def _to_4_bits(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    largest, limit = groups.abs().amax(-1, keepdim=True), torch.finfo(dtype).max
    scales = (_best_line(_ratio(groups, largest)) * largest).clamp_(-limit, limit).to(dtype)
    scale, minimum = scales.float().split(1, -1)
    return _ratio(groups - minimum, scale).round_().clamp_(0, 15).to(torch.uint8), scales


def _rounded_block(block: torch.Tensor, bits: int, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows, k = block.cpu().float().contiguous(), block.shape[1]
    whole, rounded = k - k % group_size, _to_8_bits if bits == 8 else _to_4_bits
    parts = rows[:, :whole].unflatten(1, (-1, group_size)), rows[:, None, whole:]  # the last group may be short
    results = [rounded(part, block.dtype) for part in parts if part.numel()]
    levels = torch.cat([part.flatten(1) for part, _ in results], 1)
    if bits == 4:
        levels = F.pad(levels, (0, k % 2))
        levels = levels[:, 0::2] | levels[:, 1::2] << 4
    return levels, torch.cat([part for _, part in results], 1)


def rounded(matrix: torch.Tensor, bits: int, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the levels and scales of a finite matrix, on its device. `group_size` is at most the length of a row."""
    (n, k), device = matrix.shape, "meta" if matrix.is_meta else "cpu"
    levels = torch.empty(n, (k * bits + 7) // 8, dtype=torch.int8 if bits == 8 else torch.uint8, device=device)
    scales = torch.empty(n, -(-k // group_size), *[2] * (bits == 4), dtype=matrix.dtype, device=device)
    start = 0
    for block in () if matrix.is_meta else blocks(matrix):
        rows = slice(start, start := start + len(block))
        levels[rows], scales[rows] = _rounded_block(block, bits, group_size)
    return levels.to(matrix.device), scales.to(matrix.device)
