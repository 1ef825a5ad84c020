"""Conformance cases for attention."""

import torch
import torch.nn.functional as F

from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def cases() -> list[Case]:
    heads, long_heads = [(2, 2, n, 16) for n in (19, 37, 37)], [(1, 1, n, 16) for n in (3, 2100, 2100)]
    attend = F.scaled_dot_product_attention
    return [
        *(case("attention", attend, *heads, feature=case.coopmat) for case in map(CaseMaker, FLOATS)),
        CaseMaker(torch.float32)("attention with split keys", attend, *long_heads),
    ]
