"""Conformance cases for attention."""

import math

import torch
import torch.nn.functional as F

from torch_vkops.ops.attention.rotary import rotary
from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def _heads(case: CaseMaker) -> tuple[torch.Tensor, ...]:
    """Returns queries, keys and values. One key is NaN, which must reach all the results of its head and no others."""
    query, key, value = (case.random(2, 2, n, 16) for n in (19, 37, 37))
    key[1, 0, 20, 3] = math.nan
    return query, key, value


def _rotated(*tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat(rotary(*tensors), 1)


def cases() -> list[Case]:
    long_heads = [(1, 1, n, 16) for n in (3, 2100, 2100)]
    attend = F.scaled_dot_product_attention
    return [
        *(case("attention", attend, *_heads(case), feature=case.coopmat) for case in map(CaseMaker, FLOATS)),
        CaseMaker(torch.float32)("attention with split keys", attend, *long_heads),
        CaseMaker(torch.float16)("rotary embedding", _rotated, (2, 4, 5, 16), (2, 2, 5, 16), (5, 16), (5, 16)),
    ]
