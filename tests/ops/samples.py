"""Sample arguments for every operator. The first sample of each is a typical one, and runs in every dtype.

Each dtype and layout of a sample costs a pipeline, so the others run where the code differs: fp32 takes the plain
multiply and 4-byte accesses, and fp16 the cooperative matrices and 2-byte accesses.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import oracles
import torch
from support import FLOATS, INTEGERS, label, random

FP32, FP16, BF16 = ((dtype,) for dtype in FLOATS)


class T:
    """A random tensor, or a view of one."""

    def __init__(
        self, *shape, view: Callable[[torch.Tensor], torch.Tensor] = lambda x: x, offset=0, scale=1, dtype=None
    ):
        self.dtype = dtype  # in place of the sample's
        self.shape, self.view, self.offset, self.scale = shape, view, offset, scale

    def make(self, dtype, channels_last=False):
        tensor = random(*self.shape, dtype=self.dtype or dtype)
        if self.scale != 1:
            tensor *= self.scale
        if channels_last:
            tensor = tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        if self.offset:
            storage = tensor.new_zeros(self.offset + tensor.numel())
            tensor = storage.as_strided(tensor.shape, tensor.stride(), self.offset).copy_(tensor)
        return self.view(tensor)


class Case(NamedTuple):
    """One sample in one dtype and layout. The layout is that of the first argument."""

    operator: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    channels_last: bool

    def __str__(self):
        return f"{self.operator}-{self.name}-{label(self.dtype)}" + "-channels_last" * self.channels_last

    def make(self):
        def made(value, channels_last=False):
            if isinstance(value, list):
                return [made(item, channels_last) for item in value]
            return value.make(self.dtype, channels_last) if isinstance(value, T) else value

        args = (made(self.args[0], self.channels_last), *map(made, self.args[1:]))
        return args, {name: made(value) for name, value in self.kwargs.items()}


CASES: list[Case] = []
TYPICAL: dict[str, list[Case]] = {}
LARGE: list[Case] = []
HUGE_IMAGE, HUGE_PLANE, HUGE_DEPTH = T(16, 32, 1024, 2047), T(1, 1, 32768, 32767), T(1, 2**22, 15, 16)


def samples_of(operator, layouts=(False, True), exactly=None):
    """`layouts` says whether the first argument is channels last. `exactly` is an oracle that results must equal."""
    if exactly:
        oracles.ORACLES[operator], oracles.JUDGES[operator] = exactly, oracles.assert_same

    def add(name, *args, dtypes=FP32 + FP16, layouts=layouts, **kwargs):
        dtypes = dtypes if operator in TYPICAL else FLOATS
        cases = [Case(operator, name, args, kwargs, dtype, layout) for dtype in dtypes for layout in layouts]
        TYPICAL.setdefault(operator, cases)
        CASES.extend(cases)

    return add


def large(operator, *args, dtypes=FP32 + FP16):
    """A call near the limit of 2^31 elements. It is only planned, on tensors with no data."""
    layouts = (False, True) if len(getattr(args[0], "shape", ())) == 4 else FIRST
    LARGE.extend(Case(operator, "large", args, {}, dtype, layout) for dtype in dtypes for layout in layouts)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def transposed(x):
    return x.mT


FIRST, LAST = (False,), (True,)

lrn = samples_of("local_response_norm")
lrn("typical", T(2, 24, 5, 7, scale=40), 5)
lrn("even_size", T(2, 7, 3, 5), 4, alpha=0.8, beta=0.6, k=2.0)
lrn("size_1", T(2, 4, 3, 3), 1, alpha=1.0, dtypes=FP32)
lrn("size_2", T(1, 18, 3, 3), 2, alpha=1.0, dtypes=BF16)
lrn("size_9_on_3_channels", T(2, 3, 4, 5), 9, alpha=1.0)
lrn("one_channel", T(3, 1, 4, 5), 3, alpha=1.0, dtypes=FP32)
lrn("ragged_chunks", T(2, 37, 9, 9), 3, alpha=1.0)
lrn("window_of_32", T(1, 40, 2, 3), 32, alpha=1.0, dtypes=FP32)
lrn("window_of_33", T(1, 40, 2, 3), 33, alpha=1.0)
lrn("window_of_200", T(2, 301, 3), 200, alpha=1.0, dtypes=FP32)
lrn("rank_3", T(2, 8, 11), 3, alpha=1.0)
lrn("rank_5", T(2, 8, 3, 2, 5), 3, alpha=1.0)
lrn("one_pixel", T(3, 8, 1, 1), 3, alpha=1.0, dtypes=FP32)
lrn("odd_offset", T(2, 8, 3, 5, offset=1), 3, alpha=1.0)
lrn("channel_slice", T(2, 13, 3, 5, view=lambda x: x[:, 3:11]), 3, alpha=1.0)
lrn("transposed", T(2, 8, 3, 5, view=transposed), 3, alpha=1.0, dtypes=FP32)
lrn("broadcast", T(1, 8, 3, 5, view=lambda x: x.expand(2, -1, -1, -1)), 3, alpha=1.0, dtypes=FP32)
lrn("k_0", T(2, 8, 3, 5), 3, alpha=1.0, k=0.0)
lrn("beta_0", T(2, 8, 3, 5), 3, alpha=1.0, beta=0.0, dtypes=FP32)
lrn("negative_beta", T(2, 8, 3, 5), 3, alpha=1.0, beta=-0.5, dtypes=FP32)
lrn("alpha_0", T(2, 8, 3, 5), 3, alpha=0.0, k=3.0, dtypes=FP32)
lrn("negative_alpha", T(2, 8, 3, 5), 3, alpha=-0.01, dtypes=FP32)
lrn("negative_base_odd_power", T(2, 8, 3, 5), 3, alpha=-1.0, beta=3.0, k=-1.0, dtypes=FP32)
lrn("negative_base_even_power", T(2, 8, 3, 5), 3, alpha=-1.0, beta=2.0, k=-1.0, dtypes=FP32)
lrn("negative_base_is_nan", T(2, 8, 3, 5), 3, k=-1.0, dtypes=FP32)
lrn("zero_base_is_inf", T(2, 8, 3, 5), 3, alpha=0.0, k=0.0, dtypes=FP32)
lrn("empty_batch", T(0, 8, 3, 5), 3)
lrn("no_channels", T(2, 0, 3), 3)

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

fused = samples_of("_conv2d_fused")
fused("typical", T(2, 8, 4, 6), T(16, 8, 3, 3), T(16), padding=1, activation="silu", residual=T(2, 16, 4, 6))
fused("deep", T(1, 512, 3, 3), T(6, 512, 3, 3), T(6), padding=1, residual=T(1, 6, 3, 3, view=channels_last))
fused("depthwise", T(2, 8, 4, 6), T(8, 1, 3, 3), padding=1, groups=8, activation="hardswish", dtypes=FP32)
fused("depthwise_residual", T(2, 4, 4, 6), T(4, 1, 3, 3), groups=4, residual=T(2, 4, 2, 4, offset=1), dtypes=FP16)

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

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
for scan in (cumsum := samples_of("cumsum", FIRST), total := samples_of("sum", FIRST)):
    scan("typical", T(3, 8, 5, 6), 1, layouts=(False, True))
    scan("rows", T(5, 64), -1, dtypes=FLOATS + INTEGERS)
    scan("columns", T(2, 37, 12), 1, dtypes=FLOATS + INTEGERS)
    scan("unsigned", T(3, 37), 1, dtypes=_UNSIGNED)
    scan("one_ragged_row", T(1, 37), 1)
    scan("ragged_rows", T(3, 37), 1, dtypes=(*FP32, *FP16, torch.int8))
    scan("short_rows", T(301, 3), 1)
    scan("odd_columns", T(70, 5), 0)
    scan("long_rows", T(2, 70001), 1, dtypes=(*FP32, *FP16, torch.int64))
    scan("long_columns", T(20011, 3), 0, dtypes=(*FP32, *BF16, torch.int32))
    scan("length_1", T(4, 1, 3), 1, dtypes=(*FP32, torch.int8))
    scan("scalar", T(), 0)
    scan("high_rank", T(3, 2, 2, 3, 2, 5), 0, dtypes=FP32)
    scan("odd_offset", T(5, 64, offset=1), 1, dtypes=(*FP32, *FP16, torch.uint8))
    scan("transposed", T(6, 9, view=transposed), 1, dtypes=FP32)
    scan("sliced", T(6, 19, view=lambda x: x[1:, 2::3]), 0)
    scan("broadcast", T(1, 9, view=lambda x: x.expand(4, -1)), 0, dtypes=FP32)
    scan("to_float32", T(5, 64), 1, dtype=torch.float32, dtypes=(*FP16, torch.int16, torch.bool))
    scan("to_float16", T(5, 64), 1, dtype=torch.float16, dtypes=FP32 + BF16)
    scan("to_int32", T(5, 64, scale=9), 1, dtype=torch.int32, dtypes=(*FP32, torch.int64))
    scan("wraps_in_int8", T(5, 64), 1, dtype=torch.int8, dtypes=(torch.int8, torch.int32))
    scan("empty_axis", T(3, 0, 5), 1, dtypes=(*FP32, torch.bool))
    scan("empty_other_axis", T(3, 0, 5), 2, dtypes=FP32)
total("everything", T(3, 8, 5, 6), dtypes=(*FLOATS, torch.int16), layouts=(False, True))
total("dim_none_keepdim", T(3, 8, 5), None, keepdim=True, dtypes=FP32)
total("no_dims", T(3, 8, 5), [], dtypes=FP32)
total("image", T(3, 8, 5, 6), [2, 3], keepdim=True, layouts=(False, True))
total("all_but_channels", T(3, 8, 5, 6), [0, -1, 2], layouts=(False, True))
total("batch", T(3, 8, 5, 6), [0], keepdim=True, dtypes=FP32, layouts=LAST)
total("alternating", T(3, 4, 2, 5, 6), [4, 0, 2], dtypes=(*FP16, torch.int32))
total("to_bool", T(4, 2, view=lambda x: x.sign() * torch.tensor([[0], [1], [1], [1]])), 1, dtype=torch.bool)
total("everything_empty", T(0, 3), dtypes=FP32)

matmul = samples_of("_matmul", FIRST)
matmul("typical", T(40, 72), T(24, 72, view=transposed), T(24), T(40, 24), alpha=0.5, beta=-2.0, activation="gelu")
matmul("odd", T(17, 19), T(19, 23))
matmul("both_transposed", T(24, 16, view=transposed), T(40, 24, view=transposed))
matmul("batched", T(3, 10, 16), T(3, 16, 12), T(12), T(3, 10, 12))
matmul("broadcast_batch", T(3, 10, 16), T(1, 16, 12, view=lambda b: b.expand(3, -1, -1)), dtypes=FP16)
matmul("gaps_between_rows", T(9, 24, view=lambda a: a[:, 8:]), T(16, 13, view=lambda b: b[:, :12]))
matmul("no_adjacent_elements", T(9, 32, view=lambda a: a[:, ::2]), T(16, 24, view=lambda b: b[:, ::2]), dtypes=FP32)
matmul("odd_offsets", T(8, 16, offset=1), T(16, 8, offset=2), T(8, offset=1), T(8, 8, offset=3))
matmul("outer_product", T(9, 1), T(1, 12))
matmul("deep", T(5, 70001), T(70001, 3), T(3))
matmul("row", T(1, 96), T(96, 40), T(40), activation="relu", dtypes=FLOATS)
matmul("row_transposed", T(1, 96), T(41, 96, view=transposed), T(41), T(1, 41), dtypes=FLOATS)
matmul("odd_row", T(1, 37, offset=1), T(37, 11))
matmul("strided_row", T(37, 2, view=lambda a: a.mT[:1]), T(37, 11), dtypes=FP32)
matmul("batched_rows", T(3, 1, 24), T(3, 24, 10), T(10), T(3, 1, 10))
matmul("column", T(41, 96), T(96, 1), None, T(41, 1))
matmul("column_with_bias", T(9, 16), T(16, 1), T(1), dtypes=FP32)
matmul("deep_row", T(1, 300007), T(300007, 3), T(3), activation="relu")
matmul("deep_dot", T(1, 300007), T(300007, 1))
matmul("empty_k", T(5, 0), T(0, 7), T(7), beta=3.0)
matmul("empty_m", T(0, 4), T(4, 7), T(7), dtypes=FP32)
matmul("empty_batch", T(0, 3, 4), T(0, 4, 7), dtypes=FP32)

large("local_response_norm", T(512, 3, 1024, 1024), 5)
large("local_response_norm", HUGE_DEPTH, 9)
large("conv2d", T(1, 1, 30000, 30000), T(2, 1, 1, 1))
large("conv2d", T(256, 3, 1024, 1024), T(4, 3, 3, 3))
large("conv2d", T(1, 2048, 7, 7), T(2048, 2048, 3, 3))
large("conv2d", HUGE_IMAGE, T(32, 1, 7, 7), None, 1, 3, 1, 32)
large("_conv2d_fused", HUGE_IMAGE, T(32, 32, 3, 3), T(32), 1, 1, 1, 1, "gelu", HUGE_IMAGE)
large("prepack_depthwise_weight", T(2**26, 1, 3, 3))
large("depthwise_conv2d", HUGE_PLANE, T(1, 3, 3, 4))
large("depthwise_conv2d", HUGE_DEPTH, T(2**20, 3, 3, 4))
large("cumsum", T(2**31 - 1), 0)
large("cumsum", T(2**29, 3), 1)
large("sum", T(2, 2**30 - 1), [0])
large("sum", T(2**31 - 1), [0])
large("_matmul", T(46000, 64), T(64, 46000))
large("_matmul", T(2, 2**29), T(2**29, 2))
large("_matmul", T(1, 2**30), T(2**30, 1))
large("_matmul", T(1, 2), T(2, 2**29 + 1))
large("_matmul", T(2**24, 2, 2), T(2**24, 2, 2))
large("_matmul", T(1, 8192), T(8192, 8192))

# Each of these adds the samples and oracles of one family of operators.
for _path in sorted(Path(__file__).parent.glob("samples_*.py")):
    importlib.import_module(_path.stem)
