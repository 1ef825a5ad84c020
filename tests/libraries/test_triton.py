"""Triton, which comes with torch's CUDA builds."""

import pytest
import torch
import triton


@triton.jit
def nothing(pointer):
    pass


def test_a_kernel_raises_and_after_replace_cuda_says_why(device):
    with pytest.raises(Exception, match="A Triton kernel needs CUDA itself" if device == "cuda" else None):
        nothing[(1,)](torch.ones(1, device=device))
