"""Samples and oracles of `_rotary` and `_rotary_cached`."""

import torch
import torch.nn.functional as F
from support import assert_same_layout

from ops.oracles import JUDGES, ORACLES
from ops.samples import BF16, FIRST, FP16, FP32, T, large, samples_of


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    result = x * cos + torch.cat([-second, first], -1) * sin
    return result.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def rotary(query, key, cos, sin, weights=None, eps=0.0, rounds=False):
    if weights is not None:
        norms = (F.rms_norm(x.float(), x.shape[3:], None, eps) for x in (query, key))
        pairs = zip(norms, weights, strict=True)
        query, key = (((x.to(cos.dtype) if rounds else x) * weight).to(cos.dtype) for x, weight in pairs)
    return rotated(query, cos, sin), rotated(query[:, :0] if key is None else key, cos, sin)


def heads(batch, count, tokens, depth, **options):
    """Heads that lie as a slice of a projection does."""
    return T(batch, tokens, count + 1, depth, view=lambda x: x[:, :, 1:].transpose(1, 2), **options)


def places(*numbers):
    return T(1, dtype=torch.int64, view=lambda x: x.new_tensor(numbers).squeeze())


def judge(results, oracle, *args):
    """Results are exact, unless a norm's sum, in another order, moves a rounding."""
    for result, expected in zip(results, oracle(*args), strict=True):
        bound = 16 * torch.finfo(result.dtype).eps if args[4:] else 0
        torch.testing.assert_close(result.cpu(), expected, rtol=bound, atol=bound)
        assert_same_layout(result, expected)


ORACLES["_rotary"], JUDGES["_rotary"] = rotary, judge

add = samples_of("_rotary", layouts=FIRST)
add("typical", heads(2, 4, 5, 16), heads(2, 2, 5, 16), T(2, 1, 5, 16), T(2, 1, 5, 16))
add("alone", T(2, 3, 7, 6, offset=1), None, T(7, 6), T(2, 1, 1, 1))
for name, depth, rounds in (("normed", 64, True), ("normed_odd", 12, False)):
    norm = T(2, depth, dtype=torch.float32), 1e-5, rounds
    add(name, heads(1, 3, 2, depth), heads(1, 1, 2, depth), T(2, depth), T(2, depth), *norm)
add("no_tokens", T(2, 3, 0, 6), T(2, 1, 0, 6), T(0, 6), T(0, 6), dtypes=FP32)
large("_rotary", heads(2**10, 7, 2**10, 128), heads(2**10, 1, 2**10, 128), T(2**10, 128), T(2**10, 128))

# These judge the result. tests/compiler/test_decoder.py checks the caches.
cached = samples_of("_rotary_cached", layouts=FIRST, exactly=lambda q, k, v, cos, sin, *_: rotated(q, cos, sin))
for name, index, dtypes in (("typical", places(8, 0, 3), ()), ("counted", places(9), FP16 + BF16)):
    new = heads(2, 4, 3, 16), heads(2, 2, 3, 16), T(2, 2, 3, 16)
    cached(name, *new, T(3, 16), T(3, 16), T(2, 2, 9, 16), T(2, 2, 9, 16), index, dtypes=dtypes)
large("_rotary_cached", *[T(1, 8, 2, 128)] * 3, T(128), T(128), *[T(1, 8, 2**20, 128)] * 2, places(0, 1))
