"""Conformance cases for reductions."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def cases() -> list[Case]:
    f32 = CaseMaker(torch.float32)
    return [
        *(c("amax of NaN and infinities", lambda x: x.amax(1), c.non_finite()) for c in map(CaseMaker, FLOATS)),
        f32("logsumexp of NaN and infinities", lambda x: x.logsumexp(1), f32.non_finite()),
        f32("vector_norm of NaN and infinities", lambda x: torch.linalg.vector_norm(x, dim=1), f32.non_finite()),
        f32("std of NaN and infinities", lambda x: x.std(1), f32.non_finite()),
        CaseMaker(torch.int64)("argmax", lambda x: x.argmax(0), (301, 7)),
        CaseMaker(torch.int8)("sum", lambda x: x.sum(0), (301, 7)),
    ]
