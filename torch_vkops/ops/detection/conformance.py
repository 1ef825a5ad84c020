"""Conformance cases for detection. They run the operators' references on the CPU, since torchvision may be absent."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.ops.detection.nms import nms
from torch_vkops.ops.detection.roi_align import roi_align


def cases() -> list[Case]:
    f32 = CaseMaker(torch.float32)
    corners = f32.indices(64, 4201, 2)
    boxes = torch.cat([corners, corners + 9 + f32.indices(9, 4201, 2)], 1).float()
    rois = torch.tensor([[1, 0.5, 1.5, 12.25, 9], [0, -3, 2, 7, 21]])
    return [
        f32("nms", lambda x: nms(x, 0.25), boxes),
        f32("roi_align", lambda x, r: roi_align(x, r, 0.5, 3, 2, 0, True), (2, 11, 9, 7), rois),
        f32("roi_align of large bins", lambda x, r: roi_align(x, r, 30.0, 2, 1, 0, True), (2, 3, 150, 130), rois),
    ]
