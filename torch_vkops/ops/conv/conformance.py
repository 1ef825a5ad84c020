"""Conformance cases for convolutions."""

import functools

import torch
import torch.nn.functional as F

from torch_vkops.execution import precision
from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.ops.conv import activation
from torch_vkops.ops.conv.conv1x1 import conv1x1
from torch_vkops.ops.conv.separable import separable
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.expression import Term, apply
from torch_vkops.plan.operand import FLOATS

_conv3d = functools.partial(F.conv3d, padding=1)


def _gated(image: torch.Tensor, weight: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Computes a 1x1 convolution of `image * gate` in one launch, as the compiler would."""
    product = apply("mul", image.dtype, epilogue.OWN, Term(gate.dtype, leaf=gate))
    return conv1x1(image, weight, None, *epilogue.arguments(product))


def _separable(image: torch.Tensor, taps: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Computes a depthwise layer, a ReLU and a 1x1 convolution in one launch, as the compiler would."""
    _, code, scalars = activation.as_epilogue("relu", image.dtype)
    return separable(image, taps, None, 1, 1, code, scalars, weight, None)


def cases() -> list[Case]:
    f32, f16 = CaseMaker(torch.float32), CaseMaker(torch.float16)
    volume = 2, 8, 3, 6, 5
    depthwise = f16.nhwc_with_nan(), (16, 1, 3, 3)
    return [
        f32("conv_transpose2d", lambda x, w: F.conv_transpose2d(x, w, stride=2), (2, 4, 9, 7), (4, 3, 2, 2)),
        f16("depthwise conv2d of NaN, channels last", lambda x, w: F.conv2d(x, w, None, 2, 1, groups=16), *depthwise),
        f16(
            "conv2d with a prologue",
            _gated,
            f16.nhwc_with_nan(),
            (24, 16, 1, 1),
            (2, 16, 1, 1),
            pytorch=lambda x, w, gate: F.conv2d(x * gate, w),
            feature="coopmat",
        ),
        f16("depthwise conv3d", functools.partial(_conv3d, groups=8), volume, (8, 1, 3, 3, 3)),
        f32("conv3d, high precision", precision.high()(_conv3d), volume, (12, 8, 3, 3, 3), feature="coopmat"),
        *(case("conv3d", _conv3d, volume, (12, 8, 3, 3, 3), feature=case.coopmat) for case in map(CaseMaker, FLOATS)),
        f16(
            "separable conv2d",
            _separable,
            *depthwise,
            (20, 16, 1, 1),
            pytorch=lambda x, taps, w: F.conv2d(F.conv2d(x, taps, padding=1, groups=16).relu(), w),
            feature="coopmat",
        ),
    ]
