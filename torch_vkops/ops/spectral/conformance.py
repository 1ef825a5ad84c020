"""Conformance cases for Fourier transforms."""

import torch

from torch_vkops.ops.common.conformance import Case, CaseMaker


def cases() -> list[Case]:
    f32 = CaseMaker(torch.float32)
    return [
        f32("rfft2", lambda x: torch.view_as_real(torch.fft.rfft2(x)), (3, 21, 400)),
        f32("irfft of a prime length", lambda x: torch.fft.irfft(torch.view_as_complex(x), 101), (37, 51, 2)),
    ]
