"""Conformance cases for transfers, copies and fills."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    i8, large = (
        CaseMaker(torch.int8),
        torch.arange((10 << 20) + 3, dtype=torch.int32),
    )  # more than the staging buffers hold
    return [
        CaseMaker(torch.int32)("a large transfer there and back", lambda x: x[1:], large, feature="unified_memory"),
        i8("a transfer of a view", lambda x: x[1:, 3::2], (8, 41), feature="unified_memory"),
        CaseMaker(torch.float16)("a cast to fp8 and back", lambda x: x.to(torch.float8_e4m3fn).to(x.dtype), (7, 40)),
        i8("fill of a view", lambda x: x[:, 1:-2].fill_(-3).as_strided((7, 13), (13, 1), 0), (7, 13)),
    ]
