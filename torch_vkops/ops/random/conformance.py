"""Conformance cases for random numbers."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def _bernoulli(p: torch.Tensor) -> torch.Tensor:
    return torch.bernoulli(p.float(), generator=torch.Generator().manual_seed(0)).bool()


def _multinomial(p: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(p, 20, True, generator=torch.Generator().manual_seed(0))


def _tokens(p: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(p.float(), 5, generator=torch.Generator().manual_seed(0))


def cases() -> list[Case]:
    f32 = CaseMaker(torch.float32)
    return [
        f32("bernoulli", _bernoulli, f32.random(1001).sigmoid()),
        f32("multinomial", _multinomial, f32.random(3, 37).relu()),
        f32("multinomial of a vocabulary", _tokens, f32.random(2, 9001).exp()),
    ]
