"""Samples for detection, with oracles that take one pair of boxes, or one sample, at a time."""

import itertools
import math

import numpy as np
import torch
from support import assert_same_layout

from ops import oracles
from ops.samples import FIRST, FP16, FP32, T, large, samples_of


def nms_oracle(boxes, threshold):
    """Compares each box with those kept so far, in fp32."""
    boxes, kept = boxes.float().numpy(), np.zeros(len(boxes), bool)
    with np.errstate(all="ignore"):
        areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        for index, box in enumerate(boxes):
            sides = np.fmax(np.fmin(boxes[kept, 2:], box[2:]) - np.fmax(boxes[kept, :2], box[:2]), 0)
            common = sides[:, 0] * sides[:, 1]
            kept[index] = not ((common / (areas[kept] + areas[index] - common)).astype(float) > threshold).any()
    return torch.from_numpy(kept)


def boxes(count, spread=3, change=lambda x: x, offset=0):
    def corners(x):
        x[:, :2] *= spread
        x[:, 2:].abs_().add_(1).add_(x[:, :2])
        return change(x)

    return T(count, 4, view=corners, offset=offset)


def troubled(x):
    """Makes some boxes empty, inverted, infinite or NaN."""
    special = torch.tensor([math.nan, math.inf, -math.inf, 0, 0, 1], dtype=x.dtype)[torch.randint(6, x.shape)]
    return torch.where(torch.rand(x.shape) < 0.15, special, x.round())


nms = samples_of("_nms", FIRST, exactly=nms_oracle)
nms("typical", boxes(301), 0.3)
for _threshold in (0.5, 1 / 3, float(np.float32(1 / 3)), 0.2, 0.0, -1.0, 1.0, math.nan):
    nms(f"ties_at_{_threshold}", boxes(203, 1, torch.round), _threshold, dtypes=FP32)
for _threshold in (0.4, 0.0, -1.0):
    nms(f"troubled_at_{_threshold}", boxes(203, 1, troubled), _threshold, dtypes=FP32)
nms("long_bands", boxes(2 * 4096 + 37, 9), 0.3, dtypes=FP32)
nms("whole_band", boxes(4096), 0.5, dtypes=FP16)
nms("views", boxes(40, 1, lambda x: x[::2], offset=1), 0.3)
nms("one", boxes(1), 0.5, dtypes=FP32)
nms("empty", boxes(0), 0.5, dtypes=FP32)


def _neighbours(at, pixels):
    """Returns the pixels around a coordinate, each with its weight."""
    if not -1 <= at <= pixels or not pixels:
        return []
    at = min(max(float(at), 0), pixels - 1)
    return [(math.floor(at), 1 - at % 1), (math.ceil(at), at % 1)]


def roi_align_oracle(input, rois, scale, height, width, sampling_ratio, aligned):
    """Computes coordinates in fp32, and adds in fp64."""
    result, f32 = torch.zeros(len(rois), input.size(1), height, width, dtype=torch.float64), np.float32

    def taps(low, high, bins, bin, pixels):
        size = (high - low if aligned else max(high - low, f32(1))) / f32(bins)
        count = sampling_ratio if sampling_ratio > 0 else math.ceil(size)
        places = (low + f32(bin) * size + f32(i + 0.5) * size / f32(count) for i in range(count))
        return [(pixel, weight / count) for at in places for pixel, weight in _neighbours(at, pixels)]

    for k, roi in enumerate(rois.float().numpy()):
        left, top, right, bottom = roi[1:] * f32(scale) - f32(0.5 * aligned)
        for row, column in itertools.product(range(height), range(width)):
            down, across = (
                taps(top, bottom, height, row, input.size(2)),
                taps(left, right, width, column, input.size(3)),
            )
            for (y, a), (x, b) in itertools.product(down, across):
                result[k, :, row, column] += a * b * input[int(roi[0]), :, y, x].double()
    return result


def _judge(result, oracle, *args):
    assert result.dtype == args[0].dtype
    assert_same_layout(result, expected := oracle(*args))
    oracles.assert_rounded(result, expected, atol=1e-5)


def regions(count, images, change=lambda x: x, dtype=None):
    """Some reach past an image of about 10 pixels a side, and some are inverted."""

    def placed(x):
        x[:, 0] = torch.arange(count) % images
        x[:, 1:3].mul_(3).add_(2)
        x[:, 3:].mul_(5).add_(5).add_(x[:, 1:3])
        return change(x)

    return T(count, 5, view=placed, dtype=dtype)


oracles.ORACLES["_roi_align"], oracles.JUDGES["_roi_align"] = roi_align_oracle, _judge
roi_align = samples_of("_roi_align")
roi_align("typical", T(2, 16, 9, 11), regions(5, 2), 0.75, 3, 2, 2, False)
roi_align("adaptive", T(3, 11, 9, 11), regions(9, 3), 1.0, 2, 3, -1, True)
roi_align("whole_pixels", T(1, 3, 9, 11), regions(12, 1, torch.round), 1.0, 3, 2, 0, False, dtypes=FP32)
roi_align("far_reaching", T(1, 2, 5, 4), regions(4, 1, lambda x: x * 30 - 0.5), 1.0, 2, 1, 0, True, dtypes=FP32)
roi_align("regions_in_fp32", T(2, 8, 9, 11), regions(5, 2, dtype=torch.float32), 0.5, 2, 2, 1, True, dtypes=FP16)
roi_align("views", T(2, 8, 9, 11, offset=1, view=lambda x: x.mT), regions(6, 2, lambda x: x[::2]), 1.0, 2, 2, 2, True)
roi_align("one_pixel", T(1, 3, 1, 1), regions(4, 1), 0.1, 2, 2, 2, False, dtypes=FP32, layouts=FIRST)
roi_align("no_pixels", T(1, 3, 0, 4), regions(4, 1), 1.0, 2, 2, 2, False, dtypes=FP32, layouts=FIRST)
roi_align("no_regions", T(1, 3, 4, 4), regions(0, 1), 1.0, 2, 2, 2, False, dtypes=FP32, layouts=FIRST)

large("_nms", T(2**18 + 1, 4), 0.5)
large("_roi_align", T(16, 32, 1024, 2047), T(2**20, 5), 0.25, 7, 9, 2, True)
