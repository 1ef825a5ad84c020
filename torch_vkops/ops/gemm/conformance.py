"""Conformance cases for matmul."""

import torch
import torch.nn.functional as F

from torch_vkops.execution import precision
from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def cases() -> list[Case]:
    return [
        *(case("one row by a matrix", F.linear, (1, 300), (37, 300), (37,)) for case in map(CaseMaker, FLOATS)),
        CaseMaker(torch.float32)("a matmul that is split along k", torch.mm, (3, 16500), (16500, 5)),
        CaseMaker(torch.float16)("linear", F.linear, (67, 72), (40, 72), (40,), feature="coopmat"),
        CaseMaker(torch.float32)(
            "linear, high precision", precision.high()(F.linear), (67, 72), (40, 72), feature="coopmat"
        ),
    ]
