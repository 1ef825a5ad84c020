"""Where the device is known to differ from the CPU. None is a wrong value: each is an error or a reported fallback."""

import re
from typing import NamedTuple

import torch


class Excuse(NamedTuple):
    entries: tuple[str, ...]
    pattern: str  # of the difference, as trials.py words it
    reason: str
    seen_in: torch.dtype | None = torch.float32  # None where that depends on the version of torch

    def covers(self, difference):
        return re.search(self.pattern, difference)


_FLOAT_ONLY = """mm bmm mv dot vdot matmul __rmatmul__ addmm addmm.decomposed addmv addbmm baddbmm einsum inner
    tensordot linalg.multi_dot linspace linspace.tensor_overload nn.functional.linear nn.functional.bilinear
    logspace logspace.tensor_overload
    nn.functional.conv1d nn.functional.conv2d nn.functional.conv_transpose1d nn.functional.conv_transpose2d
    nn.functional.conv3d nn.functional.conv_transpose3d
    nn.functional.avg_pool1d nn.functional.avg_pool2d nn.functional.avg_pool3d nn.functional.local_response_norm"""

EXCUSES = [
    Excuse(
        tuple(_FLOAT_ONLY.split()),
        "fell back: its shaders do not compute in torch.int64",
        "these shaders compute in floating point",
        seen_in=torch.int64,
    ),
    Excuse(
        ("to_sparse", "sparse.mm.reduce", "sparse.sampled_addmm"),
        "raised NotImplementedError.*(sparse_coo tensor|SparseCsr layout)",
        "torch has no sparse layouts for this device",
    ),
    Excuse(
        ("tensor_split",),
        "tensor_indices_or_sections to be on cpu",
        "torch wants that argument on the CPU for every device, and the trials move all tensors",
    ),
    Excuse(
        ("native_batch_norm", "_native_batch_norm_legit", "nn.functional.batch_norm"),
        "fell back.*eval mode",
        "training is not a goal",
    ),
    Excuse(
        ("scatter", "scatter_reduce.prod", "index_reduce.prod"),
        "fell back: no shader multiplies",
        "products through indices are rare, and PyTorch has deprecated `scatter`'s",
    ),
    Excuse(
        ("unique_consecutive",),
        "fell back: its shaders compare elements, and not slices",
        "with a dim it has no shader, like unique",
    ),
    Excuse(
        ("nn.functional.group_norm",),
        "gave a result where the CPU raises.*to be greater than 0",
        "torch takes an input with no channels or no pixels up to 2.13, and we still do",
        seen_in=None,
    ),
    Excuse(
        ("narrow_copy",),
        "gave IndexError.*where the CPU raises RuntimeError",
        "for a bad dim, torch raises IndexError on every device but the CPU",
    ),
]
