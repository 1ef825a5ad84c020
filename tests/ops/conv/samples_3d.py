"""Samples for the 3-D convolutions, transposed or not."""

import torch
import torch.nn.functional as F
from support import assert_within_bound

from ops.epilogues import fused
from ops.oracles import JUDGES, ORACLES
from ops.samples import FIRST, FP16, FP32, LAST, T, large, samples_of, transposed
from torch_vkops.ops.common.window import is_channels_last


def assert_convolved(result, oracle, input, weight, *args, **kwargs):
    """The layout follows the input's and the weight's, as on CUDA. On the CPU it depends on which kernel is chosen."""

    def evaluate(convert, **changes):
        def converted(value):
            if isinstance(value, list):
                return list(map(converted, value))
            return convert(value.double()) if isinstance(value, torch.Tensor) else value

        named = {name: converted(value) for name, value in kwargs.items()} | changes
        return oracle(*map(converted, (input, weight, *args)), **named)

    last = is_channels_last(input) or is_channels_last(weight)
    assert result.dtype == input.dtype
    assert result.is_contiguous(memory_format=torch.channels_last_3d if last else torch.contiguous_format)
    assert_within_bound(
        result, evaluate(lambda x: x), evaluate(torch.abs, **{"linear": True} if "code" in kwargs else {})
    )


JUDGES["_conv3d"] = JUDGES["_conv_transpose3d"] = assert_convolved
conv = samples_of("_conv3d")
conv("typical", T(2, 32, 3, 4, 5), T(8, 32, 3, 3, 3), T(8), padding=1, **fused(None, T(2, 8, 3, 4, 5), "relu"))
conv("stem", T(2, 3, 4, 11, 9), T(8, 3, 3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3))
conv("anisotropic", T(2, 4, 9, 8, 7), T(6, 4, 2, 3, 1), T(6), stride=(3, 1, 2), padding=(2, 0, 1), dilation=(3, 2, 1))
conv("padded_in_depth", T(2, 8, 4, 3, 3), T(8, 8, 3, 1, 1), padding=(1, 0, 0), dtypes=FP32)
conv("pointwise", T(2, 16, 3, 4, 2), T(12, 16, 1, 1, 1), T(12))
conv("grouped", T(2, 6, 4, 4, 5), T(4, 3, 2, 2, 2), T(4), groups=2, dtypes=FP32)
conv("kernel_of_11", T(2, 4, 12, 3, 4), T(4, 4, 11, 2, 2), padding=(5, 1, 1), dtypes=FP32)
conv("deep", T(1, 128, 2, 3, 3), T(8, 128, 3, 3, 3), T(8), padding=1, dtypes=FP32)
conv("views", T(2, 7, 4, 5, 9, view=lambda x: x[:, 2:, :, 1:, ::2]), T(4, 5, 2, 3, 2, view=transposed), dtypes=FP16)
conv(
    "depthwise", T(2, 8, 4, 5, 6), T(8, 1, 3, 3, 3), T(8), padding=1, groups=8, **fused(None, T(2, 8, 1, 1, 1), "silu")
)
conv("depthwise_odd", T(2, 3, 7, 5, 6, offset=1), T(3, 1, 2, 1, 3), stride=2, padding=2, dilation=2, groups=3)
conv("multiplier", T(2, 2, 4, 5, 6), T(6, 1, 2, 2, 2), groups=2, dtypes=FP32, layouts=FIRST)
conv("empty_batch", T(0, 4, 3, 3, 3), T(6, 4, 2, 2, 2), dtypes=FP32)

ORACLES["_conv_transpose3d"] = F.conv_transpose3d
up = samples_of("_conv_transpose3d")
up("typical", T(2, 8, 2, 3, 4), T(8, 4, 2, 2, 2), T(4), 2)
up("eight_kinds", T(2, 4, 2, 3, 4), T(4, 4, 3, 3, 3), T(4), 2, 1, 1, dtypes=FP32, layouts=LAST)
up("stride_1", T(2, 4, 2, 3, 4), T(4, 3, 3, 2, 3), None, 1, (1, 0, 1), dtypes=FP16, layouts=FIRST)
up("gaps", T(2, 4, 2, 3, 4), T(4, 3, 2, 1, 2), T(6, offset=1), (3, 2, 2), 0, (2, 1, 0), 2, dtypes=FP32)
up("dilated", T(1, 4, 3, 1, 4), T(4, 2, 3, 2, 2), None, (4, 3, 1), (3, 0, 1), (1, 0, 0), 1, (6, 2, 2), dtypes=FP32)
up("empty_batch", T(0, 4, 3, 3, 3), T(4, 2, 2, 2, 2), dtypes=FP32)

large("_conv3d", T(8, 64, 64, 256, 255), T(64, 64, 3, 3, 3), None, 1, 1)
large("_conv3d", T(8, 64, 64, 256, 255), T(64, 1, 3, 3, 3), None, 1, 1, 1, 64)
large("_conv_transpose3d", T(8, 64, 32, 128, 127), T(64, 64, 2, 2, 2), T(64), 2)
