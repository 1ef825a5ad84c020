"""Conformance cases for softmax and normalisation."""

import torch
import torch.nn.functional as F

from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def cases() -> list[Case]:
    f32 = CaseMaker(torch.float32)
    return [
        *(c("softmax of NaN and infinities", lambda x: x.softmax(1), c.non_finite()) for c in map(CaseMaker, FLOATS)),
        f32("log_softmax of NaN and infinities", lambda x: x.log_softmax(1), f32.non_finite()),
        f32("rms_norm of NaN and infinities", lambda x: F.rms_norm(x, (37,), eps=1e-5), f32.non_finite()),
        f32("layer_norm", lambda x, w, b: F.layer_norm(x, (77,), w, b), (5, 77), (77,), (77,)),
        f32("group_norm, channels-last", lambda x, w: F.group_norm(x, 8, w, w), f32.nhwc_with_nan(), (16,)),
    ]
