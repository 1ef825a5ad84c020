"""Samples for the dense, depthwise and transposed convolutions."""

import functools

import torch
import torch.nn.functional as F

from ops import epilogues
from ops.oracles import ORACLES
from ops.samples import (
    FIRST,
    FP16,
    FP32,
    HUGE_DEPTH,
    HUGE_IMAGE,
    HUGE_PLANE,
    LAST,
    T,
    channels_last,
    large,
    samples_of,
    transposed,
)

conv = samples_of("conv2d")
conv("typical", T(2, 16, 9, 10), T(24, 16, 3, 3), T(24), padding=1, activation="relu")
conv("groups_of_4", T(2, 16, 9, 10), T(16, 4, 3, 3), T(16), padding=1, groups=4, activation="relu6")
conv("groups_of_4_large", T(2, 32, 30, 29), T(32, 4, 3, 3), padding=1, groups=8, dtypes=FP16, layouts=LAST)
conv("groups_3_to_2", T(2, 15, 9, 8), T(10, 3, 2, 3), T(10), stride=2, dilation=(2, 1), groups=5, layouts=LAST)
conv("groups_2_to_1", T(1, 8, 12, 11), T(4, 2, 9, 9, view=transposed), padding=2, groups=4, layouts=LAST)
conv("pointwise", T(2, 32, 4, 6), T(40, 32, 1, 1), T(40))
conv("pointwise_7x7", T(2, 24, 7, 7), T(12, 24, 1, 1), activation="relu6")
conv("pointwise_strided", T(1, 16, 9, 8), T(16, 16, 1, 1), stride=2, dtypes=FP16)
conv("pointwise_padded", T(1, 8, 3, 4), T(8, 8, 1, 1), T(8), padding=2, dtypes=FP32)
conv("stem", T(2, 3, 23, 21), T(16, 3, 7, 7), T(16), stride=2, padding=3)
conv("12_outputs_7x7", T(1, 8, 9, 9), T(12, 8, 3, 3), activation="relu1")
conv("one_pixel_out", T(3, 5, 3, 3), T(7, 5, 3, 3), T(7))
conv("one_output_channel", T(2, 6, 5, 5), T(1, 6, 2, 2), T(1), dtypes=FP32)
conv("anisotropic", T(2, 4, 13, 12), T(6, 4, 2, 3), stride=(3, 1), padding=(0, 4), dilation=(1, 2))
conv("grouped", T(2, 12, 6, 7), T(15, 4, 3, 3), T(15), padding=1, groups=3)
conv("grouped_odd", T(2, 6, 6, 7), T(4, 3, 3, 3), T(4), groups=2)
conv("grouped_pointwise", T(2, 16, 4, 4), T(16, 8, 1, 1), groups=2)
conv("deep", T(1, 256, 7, 7), T(16, 256, 3, 3), T(16), padding=1, activation="relu")
conv("kernel_of_17", T(1, 4, 6, 20), T(4, 4, 2, 17), padding=(1, 5))
conv("channel_slice", T(2, 10, 7, 9, view=lambda x: x[:, 3:8]), T(4, 5, 3, 3))
conv("cropped", T(2, 8, 9, 9, view=lambda x: x[:, :, 1:-1, ::2]), T(4, 8, 3, 3), dtypes=FP32)
conv("broadcast", T(1, 8, 7, 5, view=lambda x: x.expand(2, -1, -1, -1)), T(4, 8, 3, 3), dtypes=FP32)
conv("strided_weight", T(1, 6, 10, 11), T(5, 6, 3, 3, 4, view=lambda w: w[..., 2]), T(10, view=lambda b: b[::2]))
conv("channels_last_weight", T(2, 16, 9, 10), T(24, 16, 3, 3, view=channels_last), T(24), padding=1, activation="relu")
conv("odd_offsets", T(2, 8, 4, 4, offset=1), T(8, 8, 1, 1, offset=3), T(8, offset=1))
conv("depthwise", T(2, 8, 9, 10), T(8, 1, 3, 3), T(8), padding=1, groups=8)
conv("depthwise_multiplier", T(2, 3, 6, 5), T(6, 1, 3, 3), T(6), groups=3, dtypes=FP32)
conv("depthwise_1x1", T(1, 6, 5, 9), T(6, 1, 1, 1), T(6), groups=6, dtypes=FP32)
conv("depthwise_1x7", T(1, 6, 5, 9), T(6, 1, 1, 7), T(6), groups=6, dtypes=FP32)
for _stride, _dilation in ((2, 1), (1, 2), (2, 3)):
    _window = {"stride": _stride, "padding": 2, "dilation": _dilation, "groups": 6}
    conv(f"stride_{_stride}_dilation_{_dilation}", T(1, 6, 13, 11), T(6, 1, 3, 3), **_window, dtypes=FP32)
conv("one_input_channel", T(2, 1, 9, 9), T(8, 1, 3, 3), T(8), dtypes=FP32)
conv("empty_batch", T(0, 4, 5, 5), T(6, 4, 3, 3), T(6))

fused, then = samples_of("_conv2d_fused"), functools.partial(epilogues.fused, None)
fused("typical", T(2, 8, 4, 6), T(16, 8, 3, 3), T(16), padding=1, **then(T(2, 16, 4, 6), "silu"))
fused("deep", T(1, 512, 3, 3), T(6, 512, 3, 3), T(6), padding=1, **then(T(1, 6, 3, 3, view=channels_last)))
fused("depthwise", T(2, 8, 4, 6), T(8, 1, 3, 3), padding=1, groups=8, **then(None, "hardswish"), dtypes=FP32)
fused("depthwise_residual", T(2, 4, 4, 6), T(4, 1, 3, 3), groups=4, **then(T(2, 4, 2, 4, offset=1)), dtypes=FP16)
fused("per_image", T(2, 8, 3, 3), T(8, 8, 1, 1), T(8), **then(T(2, 8, 1, 1), scale=T(8, 1, 1)), dtypes=FP16)
fused("per_pixel", T(2, 8, 4, 6), T(8, 4, 1, 1), groups=2, **then(T(4, 6), scale=T(2, 1, 1, 1)), dtypes=FP16)

prepack = samples_of("prepack_depthwise_weight", FIRST)
prepack("typical", T(6, 1, 3, 5))
prepack("whole_blocks", T(8, 1, 3, 3))
prepack("one_tap", T(1, 1, 1, 1))
prepack("strided", T(11, 1, 3, 4, view=lambda w: w[1::2].mT))
prepack("odd_offset", T(133, 1, 7, 7, offset=1))
prepack("other_dtypes", T(5, 1, 2, 3), dtypes=(torch.float64, torch.int8, torch.bool))
prepack("empty", T(0, 1, 3, 3))

depthwise = samples_of("depthwise_conv2d")
depthwise("typical", T(2, 16, 15, 9), T(4, 3, 3, 4), T(16), padding=1, activation="relu6")
depthwise("stride_2", T(2, 8, 15, 14), T(2, 3, 3, 4), stride=2, padding=1, activation="relu")
depthwise("5x5", T(1, 6, 9, 11), T(2, 5, 5, 4), T(6), padding=2, activation="relu1")
depthwise("7x7", T(1, 8, 7, 7), T(2, 7, 7, 4), T(8), padding=3, dtypes=FP16)
depthwise("13x13", T(1, 4, 9, 9), T(1, 13, 13, 4), padding=6, dtypes=FP32)
depthwise("odd_channels", T(2, 5, 6, 7), T(2, 3, 3, 4), T(5))
depthwise("multiplier_2", T(2, 3, 6, 7), T(2, 3, 3, 4), T(6), multiplier=2, dtypes=FP16)
depthwise("multiplier_3", T(2, 3, 6, 7), T(3, 2, 2, 4), T(9), multiplier=3, dtypes=FP32)
depthwise("multiplier_8", T(1, 2, 6, 7), T(4, 3, 3, 4), T(16), multiplier=8, dtypes=FP32)
depthwise("anisotropic", T(1, 4, 14, 17), T(1, 2, 3, 4), stride=(1, 3), padding=(3, 0), dilation=(4, 2), dtypes=FP32)
depthwise("all_padding", T(1, 4, 1, 1), T(1, 3, 3, 4), T(4), padding=4, dtypes=FP32)
depthwise("odd_offsets", T(1, 8, 5, 5, offset=1), T(2, 3, 3, 4, offset=1), T(8, offset=1), dtypes=FP16)
depthwise("views", T(2, 7, 6, 7, view=lambda x: x[:, 1:6]), T(2, 3, 3, 8, view=lambda w: w[..., ::2]), dtypes=FP32)
depthwise("empty_batch", T(0, 4, 5, 5), T(1, 3, 3, 4))


ORACLES["_conv_transpose2d"] = F.conv_transpose2d
up = samples_of("_conv_transpose2d")
up("typical", T(2, 16, 5, 6), T(16, 8, 2, 2), T(8), 2)
up("four_kinds", T(2, 8, 5, 4), T(8, 8, 3, 3), T(8), 2, 1, 1, dtypes=FP32)
up("two_kinds", T(2, 8, 5, 4), T(8, 8, 1, 3), None, (1, 2), dtypes=FP16, layouts=FIRST)
up("overlapping", T(1, 6, 5, 4), T(6, 3, 4, 4), None, 2, 1, dtypes=FP32)
up("stride_1", T(1, 8, 5, 4), T(8, 4, 3, 3), T(4), 1, 1, dtypes=FP32, layouts=LAST)
up("gaps", T(2, 4, 3, 4), T(4, 3, 2, 1), T(6, offset=1), (3, 2), 0, (2, 1), 2, dtypes=FP32)
up(
    "dilated",
    T(1, 4, 4, 5),
    T(4, 5, 5, 3, view=transposed),
    T(5),
    (4, 3),
    (7, 2),
    (5, 0),
    1,
    (6, 2),
    dtypes=FP32,
    layouts=FIRST,
)
up("depthwise", T(2, 8, 5, 4), T(8, 1, 4, 4), T(8), 2, 1, groups=8, dtypes=FP32, layouts=LAST)
up("empty_batch", T(0, 4, 3, 3), T(4, 2, 2, 2), dtypes=FP32)


large("conv2d", T(1, 1, 30000, 30000), T(2, 1, 1, 1))
large("conv2d", T(256, 3, 1024, 1024), T(4, 3, 3, 3))
large("conv2d", T(1, 2048, 7, 7), T(2048, 2048, 3, 3))
large("conv2d", HUGE_IMAGE, T(32, 1, 7, 7), None, 1, 3, 1, 32)


def with_prologue(name, *args, scale, activation="none", residual=None, **options):
    """The scales are powers of two, so that the prologue's result needs no rounding."""
    prologue = {f"input_{key}": item for key, item in then(None, activation, scale).items()}
    samples_of("_conv1x1")(name, *args, **prologue, **then(residual), **options)


def powers(*shape, **options):
    return T(*shape, view=lambda x: (x.sign() + 1.5).floor().exp2(), **options)


with_prologue("typical", T(2, 40, 3, 5), T(12, 40, 1, 1), T(12), scale=powers(40, 1, 1), activation="relu")
with_prologue("gate", T(3, 12, 5, 5), T(8, 12, 1, 1), None, scale=powers(3, 12, 1, 1), layouts=LAST)
with_prologue(
    "residual", T(2, 8, 3, 3), T(8, 8, 1, 1), T(8), scale=2.0, residual=T(2, 8, 3, 3), layouts=LAST, dtypes=FP16
)
with_prologue("deep", T(1, 20000, 1, 2), T(4, 20000, 1, 1), T(4), scale=powers(20000, 1, 1), layouts=LAST)
with_prologue("odd", T(2, 7, 3, 3), T(5, 7, 1, 1), None, scale=powers(7, 1, 1), layouts=LAST, dtypes=FP32)
large("_conv1x1", HUGE_IMAGE, T(32, 32, 1, 1), T(32), *then(T(32, 1, 1), "relu").values())
large("_conv2d_fused", HUGE_IMAGE, T(32, 32, 3, 3), T(32), 1, 1, 1, 1, *then(HUGE_IMAGE, "gelu").values())
large("prepack_depthwise_weight", T(2**26, 1, 3, 3))


def separable_conv2d(input, taps, first_bias, stride, padding, *, depthwise_code, depthwise_scalars, **second):
    image = F.conv2d(input, taps, first_bias, stride, padding, groups=len(taps))
    first = {"input_operands": (), "input_code": depthwise_code, "input_scalars": depthwise_scalars}
    return ORACLES["_conv1x1"](image, **first, **second)


def whole(*shape, **options):
    return T(*shape, view=torch.Tensor.round_, **options)


def separable(name, image, outputs, size=3, stride=1, bias=None, residual=None, dtypes=FP16, layouts=LAST):
    """The depthwise layer takes small integers, so that its result needs no rounding."""
    window = whole(image.shape[1], 1, size, size), bias, stride, size // 2
    first = {f"depthwise_{key}": then(None, "relu6", 2.0)[key] for key in ("code", "scalars")}
    second = {"weight": T(outputs, image.shape[1], 1, 1), "bias": T(outputs), **then(residual)}
    samples_of("_separable_conv2d")(name, image, *window, **first, **second, dtypes=dtypes, layouts=layouts)


ORACLES["_separable_conv2d"] = separable_conv2d
separable("typical", whole(2, 20, 5, 3), 12, bias=whole(20), residual=T(2, 12, 5, 3, view=channels_last))
separable("5x5_stride_2", whole(1, 40, 9, 6), 36, 5, 2)
separable("channels_first", whole(1, 8, 4, 5), 8, layouts=FIRST)
separable("odd_channels", whole(1, 10, 4, 5), 7)
separable("odd_offset", whole(1, 8, 4, 5, offset=1), 8)
separable("odd_bias", whole(1, 8, 4, 5), 8, bias=whole(8, offset=1))
separable("empty_batch", whole(0, 8, 4, 5), 8)
large("_separable_conv2d", HUGE_IMAGE, T(32, 1, 3, 3), T(32), 1, 1, [], [], T(16, 32, 1, 1), T(16))
for _image, _size, _stride, _outputs in [  # the tiles that need the most registers
    (T(64, 960, 7, 7), 3, 1, 160),
    (T(64, 576, 14, 14), 3, 2, 160),
    (T(64, 128, 56, 56), 3, 1, 160),
    (T(1, 960, 7, 7), 3, 1, 320),
    (T(1, 240, 14, 14), 5, 2, 80),
]:
    _first = T(_image.shape[1], 1, _size, _size), None, _stride, _size // 2, [], []
    large("_separable_conv2d", _image, *_first, T(_outputs, _image.shape[1], 1, 1), T(_outputs), dtypes=FP16)
large("depthwise_conv2d", HUGE_PLANE, T(1, 3, 3, 4))
large("depthwise_conv2d", HUGE_DEPTH, T(2**20, 3, 3, 4))
large("_conv_transpose2d", T(16, 32, 512, 1023), T(32, 32, 4, 4), T(32), 2, 1)
