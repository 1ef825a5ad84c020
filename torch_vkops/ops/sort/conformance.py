"""Conformance cases for sorting."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    f16, f32 = CaseMaker(torch.float16), CaseMaker(torch.float32)
    return [
        f32("argsort with NaN", lambda x: x.argsort(stable=True), f32.non_finite()),
        f16("argsort of long rows", lambda x: x.argsort(stable=True, descending=True), (2, 20_011)),
        CaseMaker(torch.int64)("topk", lambda x: x.topk(50).values, (20_011,)),
    ]
