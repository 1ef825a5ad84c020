"""Conformance cases for joining, indexing, ranges and searching."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    f32, i32 = CaseMaker(torch.float32), CaseMaker(torch.int32)
    return [
        f32("bucketize", torch.bucketize, (1001,), f32.random(37).sort().values),
        CaseMaker(torch.float16)("cat", lambda x, y: torch.cat([x, y[:, 1:], x], 1), (5, 7), (5, 4)),
        CaseMaker(torch.int64)("arange", lambda x: torch.arange(2**40, 2**40 + 3003, 3, device=x.device), (1,)),
        i32("indexing", lambda x, i, j: x[i, j], (9, 7), i32.indices(9, 33), i32.indices(7, 33)),
        i32("scatter", lambda x, i, y: x.scatter(1, i, y), (9, 7), i32.indices(7, 9, 1), (9, 1)),
        f32("scatter_add", lambda x, i, y: x.scatter_add(0, i, y), (37,), f32.indices(37, 20_011), (20_011,)),
        f32("index_add", lambda x, i, y: x.index_add(0, i, y), (5, 24), f32.indices(5, 301), (301, 24)),
        i32("bincount", torch.bincount, i32.indices(37, 20_011)),
        CaseMaker(torch.int8)("tril", torch.tril, (9, 7)),
    ]
