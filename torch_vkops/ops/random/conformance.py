"""Conformance cases for random numbers."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def _bernoulli(p: torch.Tensor) -> torch.Tensor:
    return torch.bernoulli(p.float(), generator=torch.Generator().manual_seed(0)).bool()


def cases() -> list[Case]:
    f32 = CaseMaker(torch.float32)
    return [f32("bernoulli", _bernoulli, f32.random(1001).sigmoid())]
