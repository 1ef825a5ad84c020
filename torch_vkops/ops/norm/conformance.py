"""Conformance cases for softmax and normalisation."""

import torch
import torch.nn.functional as F

from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def cases() -> list[Case]:
    return [
        *(c("softmax of NaN and infinities", lambda x: x.softmax(1), c.non_finite()) for c in map(CaseMaker, FLOATS)),
        CaseMaker(torch.float32)("layer_norm", lambda x, w, b: F.layer_norm(x, (77,), w, b), (5, 77), (77,), (77,)),
    ]
