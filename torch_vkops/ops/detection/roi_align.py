"""The `roi_align` operator, which resamples regions of images to one size."""

import math
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.errors import OutOfRangeError
from torch_vkops.ops.common import walk
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import FAULT, NoShader, Planner, ceil_div, divisor

_CHANNELS, _RUN = 8, 64  # as in detection/roi_align.comp
_MOST_SAMPLES = 128  # along a side of a bin
_USUAL_SAMPLES = 4  # where the regions' sizes decide that
_MOST_ALONE = 1 << 13  # samples of a bin that one invocation loops over. A workgroup shares those of a larger one
_MOST_SHARED = 40_000  # and of those, the most that may fall to one of its invocations


def check(
    input: torch.Tensor, rois: torch.Tensor, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> torch.Tensor:
    if input.dim() != 4:
        raise RuntimeError(f"roi_align: input must have 4 dimensions, but has shape {tuple(input.shape)}")
    if rois.dim() != 2 or rois.size(1) != 5:
        raise RuntimeError(f"roi_align: rois must have shape as Tensor[K, 5], but has {tuple(rois.shape)}")
    if not (input.is_floating_point() and rois.is_floating_point()):
        raise NotImplementedError(f"roi_align: input and rois must be floating, but are {input.dtype} and {rois.dtype}")
    if height < 0 or width < 0:
        raise RuntimeError(f"roi_align: the output size must not be negative, but is {(height, width)}")
    return input.new_empty(rois.size(0), input.size(1), height, width)


def _taps(
    low: torch.Tensor, high: torch.Tensor, bins: int, pixels: int, sampling_ratio: int, aligned: bool
) -> torch.Tensor:
    """Returns the weight of each pixel in each bin along one axis of a region, as a (bins, pixels) matrix."""
    width = (high - low if aligned else (high - low).clamp(min=1)) / bins
    samples = sampling_ratio if sampling_ratio > 0 else max(math.ceil(width.nan_to_num(0, 0, 0)), 0)
    bin, sample, pixel = (torch.arange(count, dtype=low.dtype, device="cpu") for count in (bins, samples, pixels))
    at = ((low + bin * width)[:, None] + (sample + 0.5) * width / samples)[..., None]
    weights = (1 - (at.clamp(0, pixels - 1) - pixel).abs()).clamp(min=0)
    return weights.where((at >= -1) & (at <= pixels), 0).sum(1) / max(samples, 1)


def reference(
    input: torch.Tensor, rois: torch.Tensor, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> torch.Tensor:
    input = widened(input)
    result = input.new_empty(len(rois), input.size(1), height, width)
    for region, roi in zip(result, rois.to(input.dtype), strict=True):
        if not -1 < roi[0] < len(input):
            raise OutOfRangeError(f"roi_align: index {roi[0]:.0f} is out of range for {len(input)} images")
        left, top, right, bottom = roi[1:] * scale - 0.5 * aligned
        down = _taps(top, bottom, height, input.size(2), sampling_ratio, aligned)
        across = _taps(left, right, width, input.size(3), sampling_ratio, aligned)
        # Sparse products, so that an infinite pixel reaches only the bins that sample it.
        rows = down.to_sparse() @ input[int(roi[0])].transpose(0, 1).flatten(1)
        columns = across.to_sparse() @ rows.view(height * input.size(1), input.size(3)).t()
        region.copy_(columns.view(width, height, input.size(1)).permute(2, 1, 0))
    return result


def _team(planner: Planner, rows: int, columns: int) -> int:
    """Returns the size of a workgroup that shares large bins. It is small if it can be, since most have no work."""
    samples = (rows + 2 * _RUN) * (columns + 2 * _RUN)  # the most that a run of bins has near the image
    if samples > planner.threads * _MOST_SHARED:
        raise NoShader(f"its shader needs a positive sampling_ratio for images as large as {rows}x{columns}")
    return 64 if samples <= 64 * _MOST_ALONE else planner.threads


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    rois: Operand,
    scale: float,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> None:
    checks.needs_shader(input.dtype, rois.dtype)
    if sampling_ratio > _MOST_SAMPLES:
        raise NoShader(f"its shader takes a sampling_ratio of up to {_MOST_SAMPLES}")
    images, channels, rows, columns = input.shape
    image_step, channel_step, row_step, column_step = walk.used_strides(input)
    adjacent = channel_step == 1 and channels % _CHANNELS == 0
    parts, samples = ceil_div(channels, _CHANNELS), sampling_ratio if sampling_ratio > 0 else _USUAL_SAMPLES
    # Only the device knows the regions' sizes, but a bin takes at most 8 more samples along a side than the image has.
    shared = sampling_ratio <= 0 and (rows + 8) * (columns + 8) > _MOST_ALONE
    named: dict[str, Any] = {
        "TYPE": input.code,
        "REGION_TYPE": rois.code,
        "VECTOR": input.vector(image_step, row_step, column_step) if adjacent else 1,
        "source": input if input.numel else None,
        "regions": strided.dense(planner, rois),
        "target": result,
        "fault": FAULT,
        "strides": (column_step, row_step, channel_step, image_step),
        "out_width": divisor(width),
        "out_height": divisor(height),
        "parts": divisor(parts),
        "size": (columns, rows),
        "images": images,
        "channels": channels,
        "sampling_ratio": max(sampling_ratio, 0),
        "scale": scale,
        "most_alone": float(_MOST_ALONE) if shared else math.inf,
        "aligned": int(aligned),
    }
    accessed = result.numel * result.itemsize * (1 + 4 * samples * samples)
    planner.launch_each("roi_align", rois.shape[0] * parts * height * width, accessed=accessed, **named)
    if shared:
        groups, threads = rois.shape[0] * parts * ceil_div(height * width, _RUN), _team(planner, rows, columns)
        accessed = 4 * channels * rows * columns * input.itemsize  # as for one region. Most have no such bins
        planner.launch("roi_align", groups, accessed=accessed, THREADS=threads, TOGETHER=True, count=groups, **named)


# As torchvision's, except that `rois` may have another floating dtype than `input`, as it does under autocast.
roi_align = Operator(
    "_roi_align(Tensor input, Tensor rois, float scale, int height, int width, int sampling_ratio, bool aligned)"
    " -> Tensor",
    check,
    reference,
    plan,
)
