"""Conformance cases for pooling, resizing, sampling and padding."""

import torch
import torch.nn.functional as F

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    f32, f16 = CaseMaker(torch.float32), CaseMaker(torch.float16)
    return [
        f32("bilinear resizing", lambda x: F.interpolate(x, (13, 10), mode="bilinear"), (2, 4, 9, 7)),
        f32("antialiased resizing", lambda x: F.interpolate(x, (4, 10), mode="bicubic", antialias=True), (2, 4, 9, 7)),
        CaseMaker(torch.uint8)("bilinear resizing", lambda x: F.interpolate(x, (13, 7), mode="bilinear"), (2, 3, 9, 7)),
        f16("trilinear resizing", lambda x: F.interpolate(x, (4, 7, 6), mode="trilinear"), (2, 3, 3, 9, 7)),
        f32("adaptive_max_pool3d", lambda x: F.adaptive_max_pool3d(x, (2, 3, 2)), (2, 3, 5, 9, 7)),
        f32("grid_sample", lambda x, grid: F.grid_sample(x, grid, align_corners=False), (2, 4, 9, 7), (2, 5, 6, 2)),
        f32("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, (4, 3)), (2, 4, 9, 7)),
        f16("max_pool2d of NaN, channels last", lambda x: F.max_pool2d(x, 3, 2, 1), f16.nhwc_with_nan()),
        CaseMaker(torch.bfloat16)("reflection padding", lambda x: F.pad(x, (2, 1, 0, 3), "reflect"), (2, 3, 9, 7)),
    ]
