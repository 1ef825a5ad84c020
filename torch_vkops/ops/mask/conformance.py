"""Conformance cases for masks."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    flags = CaseMaker(torch.bool)
    return [
        flags("nonzero", torch.nonzero, (67, 101)),
        CaseMaker(torch.float16)("masked_scatter", torch.masked_scatter, (67, 101), flags.random(67, 101), (6767,)),
    ]
