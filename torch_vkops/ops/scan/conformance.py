"""Conformance cases for prefix sums."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    return [
        CaseMaker(torch.float32)("cumsum down columns", lambda x: x.cumsum(0), (301, 7)),
        CaseMaker(torch.float32)("cumsum of one long row", lambda x: x.cumsum(0), (200_003,)),
        CaseMaker(torch.int64)("cumsum", lambda x: x.cumsum(1), (3, 1003)),
    ]
