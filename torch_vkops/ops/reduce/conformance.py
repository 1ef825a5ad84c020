"""Conformance cases for reductions."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def cases() -> list[Case]:
    return [
        *(c("amax of NaN and infinities", lambda x: x.amax(1), c.non_finite()) for c in map(CaseMaker, FLOATS)),
        CaseMaker(torch.int64)("argmax", lambda x: x.argmax(0), (301, 7)),
        CaseMaker(torch.int8)("sum", lambda x: x.sum(0), (301, 7)),
    ]
