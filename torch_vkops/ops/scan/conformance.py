"""Conformance cases for prefix sums and products."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    return [
        CaseMaker(torch.float32)("cumsum down columns", lambda x: x.cumsum(0), (301, 7)),
        CaseMaker(torch.float32)("cumsum of one long row", lambda x: x.cumsum(0), (200_003,)),
        CaseMaker(torch.int64)("cumsum", lambda x: x.cumsum(1), (3, 1003)),
        CaseMaker(torch.float32)("cumprod down columns", lambda x: (1 + x / 8).cumprod(0), (31, 7)),
        CaseMaker(torch.int64)("cumprod of one long row", lambda x: (x | 1).cumprod(0), (50_003,)),
    ]
