"""Calls of matmuls, convolutions, attention and what else works on images."""

import math

import torch
import torch.nn.functional as F
from draws import call
from support import FLOATS
from table import NUMBERS, Quirk, add, each, largest, magnitudes, mark


def matmul_of(function, rank, added=False):
    def build(d):
        x = d.input(rank, rank)
        y = d.tensor(*x.shape[:-2], x.shape[-1], *([] if function in (torch.mv, torch.addmv) else [d.size()]))
        if not added:
            return call(function, x, y)
        sums = (x.float() @ y.float()).sum(0) if function is torch.addbmm else x.float() @ y.float()
        # With an empty matrix, the CPU's addmv does not broadcast what it adds.
        first = d.tensor(*sums.shape) if function is torch.addmv and not x.numel() else d.like(sums)
        return call(function, first, x, y, alpha=d.one_of(1, 0.5), beta=d.one_of(1, 0, 2))

    return build


def per_axis(d, rank, least, most):
    return d.pair(least, most)[:rank] if rank < 3 else (*d.pair(least, most), d.randint(least, most))


def convolution(function, rank, depthwise=False):
    def build(d):
        x = d.input(rank + 2, rank + 2)
        x = x if all(x.shape[1:]) else d.tensor(0, 3, *[4] * rank)
        channels, transposed = x.shape[1], "transpose" in function.__name__
        groups = max(channels, 1) if depthwise else d.choice([n for n in (1, 1, 2, 3) if channels % n == 0])
        outputs = d.one_of(1, 1, 2) if depthwise else d.one_of(1, 3, 4, 8, 12)
        kernel, stride, dilation = (per_axis(d, rank, 1, 3) for _ in range(3))
        reaches = zip(kernel, dilation, x.shape[2:], strict=True)
        padding = [max(d.randint(0, 2), ((k - 1) * step + 2 - n) // 2) for k, step, n in reaches]
        shape = (channels, outputs) if transposed else (groups * outputs, channels // groups)
        options = {
            "stride": stride,
            "padding": per_axis(d, rank, 0, min(x.numel(), 1)) if transposed else padding,
            "dilation": dilation,
        }
        # PyTorch's kernels disagree on whether an infinite weight meets the padding.
        weight = (d.finite if d.numbers == "nonfinite" else d.tensor)(*shape, *kernel)
        return call(function, x, weight, d.maybe(groups * outputs), groups=groups, **options)

    return build


def attention(d):
    query, keys = d.input(2, 4), d.one_of(d.size(), 37)
    *batch, queries, depth = query.shape
    key, value = d.finite(*batch, keys, depth), d.tensor(*batch, keys, d.one_of(depth, 8))
    mask = d.one_of(None, d.tensor(queries, keys, dtype=torch.bool), d.finite(*batch, 1, keys))
    if d.numbers != "ordinary":  # PyTorch's kernels disagree on whether a hidden value spreads
        return call(F.scaled_dot_product_attention, d.finite(*query.shape), key, value, scale=0.5 / max(depth, 1))
    return call(F.scaled_dot_product_attention, query, key, value, mask, is_causal=mask is None and d.flag())


def attention_terms(c):
    """Cooperative matrices round the weights to 16 bits."""
    return largest(c._replace(args=c.args[2:3])) * 400


add(
    "matmuls",
    FLOATS,
    magnitudes,
    1e15,
    mm=matmul_of(torch.mm, 2),
    mv=matmul_of(torch.mv, 2),
    bmm=matmul_of(torch.bmm, 3),
    addmm=matmul_of(torch.addmm, 2, added=True),
    addmv=matmul_of(torch.addmv, 2, added=True),
    baddbmm=matmul_of(torch.baddbmm, 3, added=True),
    addbmm=matmul_of(torch.addbmm, 3, added=True),
    **each("dot vdot", lambda d: (x := d.input(1, 1), d.tensor(len(x)))),
    matmul=lambda d: call(torch.matmul, x := d.input(2), d.tensor(*d.like(x).shape[:-2], x.shape[-1], d.size())),
    linear=lambda d: call(F.linear, x := d.input(1), d.tensor(n := d.size(), x.shape[-1]), d.maybe(n)),
)
mark(
    "matmuls",
    addmv=Quirk.ADDEND_OF_ANY_DTYPE,
    linear=Quirk.RESIZES_OUT_FOR_A_VECTOR | Quirk.WRITES_BEFORE_READING | Quirk.BIAS_OF_ANY_DTYPE,
)
add(
    "convolutions",
    FLOATS,
    magnitudes,
    1e15,
    conv1d=convolution(F.conv1d, 1),
    conv2d=convolution(F.conv2d, 2),
    depthwise=convolution(F.conv2d, 2, depthwise=True),
    conv_transpose1d=convolution(F.conv_transpose1d, 1),
    conv_transpose2d=convolution(F.conv_transpose2d, 2),
    conv3d=convolution(F.conv3d, 3),
    conv_transpose3d=convolution(F.conv_transpose3d, 3),
)
mark("convolutions", **{f"conv_transpose{n}d": Quirk.BIAS_OF_ANY_DTYPE for n in (1, 2, 3)})
add("attention", FLOATS, attention_terms, 1e15, True, attention=attention)


def pooling(function, rank, batched=False, **flags):
    def build(d):
        x = d.input(rank + 1 + batched, rank + 2)
        kernel = [d.randint(1, max(1, min(n, 4))) for n in x.shape[-rank:]]
        stride, padding = [d.randint(1, 3) for _ in kernel], [d.randint(0, k // 2) for k in kernel]
        options = {name: d.choice(choices) for name, choices in flags.items()}
        return call(function, x, kernel, stride, padding, ceil_mode=d.flag(), **options)

    return build


def padding(mode):
    def build(d):
        x = d.input(2, 8 if mode == "constant" else 5)
        sizes = x.shape[-min(3, d.randint(max(1, x.dim() - 2), x.dim() - 1)) :]
        amounts = [d.randint(-(n > 2), max(0, min(n - 2, 3))) for n in reversed(sizes) for _ in range(2)]
        return call(F.pad, x, amounts, mode, d.number() if mode == "constant" else None)

    return build


def resizing(mode, rank, **options):
    def build(d):
        if d.numbers == "nonfinite":  # which neighbours a position has must not depend on its rounding
            return call(F.interpolate, d.input(rank + 2, rank + 2), scale_factor=2, mode=mode, **options)
        corners = {} if "nearest" in mode else {"align_corners": d.flag()}
        least = 2 if options.get("antialias") else 1  # at a width of 1, the CPU repeats the result's first row
        return call(
            F.interpolate, d.input(rank + 2, rank + 2), per_axis(d, rank, least, 13), mode=mode, **corners, **options
        )

    return build


def sampling(rank):
    def build(d):
        x = d.input(rank + 2, rank + 2)
        grid = (d.finite(len(x), *(d.size() for _ in range(rank)), rank) / 2).clamp(-3, 3)
        mode = d.choice(("bilinear", "bicubic")[: 4 - rank])
        return call(F.grid_sample, x, grid, mode, d.one_of("zeros", "border", "reflection"), d.flag())

    return build


def image(d, most=8, batch=0):
    """With any other empty dimension, some of the CPU's kernels give a wrong shape, or end the process."""
    x = d.input(3, most)
    return x if x.numel() else d.tensor(batch, 4, 2, 2)


def resized_terms(c):
    """A position is rounded to fp32."""
    return largest(c) * max(4, *c.args[0].shape[2:])


BOTH = (False, True)
add(
    "pooling",
    FLOATS,
    max_pool1d=pooling(F.max_pool1d, 1),
    max_pool2d=pooling(F.max_pool2d, 2, return_indices=BOTH, dilation=(1, 1, 2)),
    # The CPU refuses some strides of a single volume, and gives wrong indices for channels-last windows of -inf.
    max_pool3d=pooling(F.max_pool3d, 3, batched=True, dilation=(1, 1, 2)),
    adaptive_max_pool3d=lambda d: call(F.adaptive_max_pool3d, d.input(5, 5), per_axis(d, 3, 1, 5), d.flag()),
    adaptive_max_pool2d=lambda d: call(F.adaptive_max_pool2d, image(d, 4), d.pair(1, 5), d.flag()),
)
add(
    "pooling",
    FLOATS,
    magnitudes,
    1e30,
    avg_pool2d=pooling(F.avg_pool2d, 2, count_include_pad=BOTH, divisor_override=(None, None, 3)),
    avg_pool3d=pooling(F.avg_pool3d, 3, count_include_pad=BOTH),
    adaptive_avg_pool3d=lambda d: call(F.adaptive_avg_pool3d, d.input(4, 5), per_axis(d, 3, 1, 5)),
    adaptive_avg_pool2d=lambda d: call(F.adaptive_avg_pool2d, d.input(3, 4), d.pair(1, 5)),
)
add("images", NUMBERS, **{f"pad_{mode}": padding(mode) for mode in ("constant", "reflect", "replicate", "circular")})
add("images", FLOATS, **{f"{mode}{n}d": resizing(mode, n) for mode in ("nearest", "nearest-exact") for n in (1, 2, 3)})
add(
    "images",
    FLOATS,
    resized_terms,
    1e30,
    True,
    linear1d=resizing("linear", 1),
    bilinear=resizing("bilinear", 2),
    bicubic=resizing("bicubic", 2),
    trilinear=resizing("trilinear", 3),
    bilinear_antialiased=resizing("bilinear", 2, antialias=True),
    bicubic_antialiased=resizing("bicubic", 2, antialias=True),
    grid_sample2d=sampling(2),
    grid_sample3d=sampling(3),
)
add(
    "images",
    FLOATS,
    im2col=lambda d: call(F.unfold, d.input(3, 4), d.pair(1, 3), d.pair(1, 2), d.pair(1, 2), d.pair(1, 3)),
    pixel_shuffle=lambda d: call(F.pixel_shuffle, x := image(d), 1 if x.shape[-3] % 4 else 2),
    pixel_unshuffle=lambda d: call(F.pixel_unshuffle, x := image(d, batch=1), math.gcd(*x.shape[-2:], 12)),
    channel_shuffle=lambda d: call(F.channel_shuffle, x := image(d), math.gcd(x.shape[1], d.one_of(2, 3, 4))),
)
