"""Samples and oracles of `_rotary` and `_rotary_cached`."""

import torch

from ops.oracles import JUDGES, ORACLES, assert_same
from ops.samples import BF16, FIRST, FP16, FP32, T, large, samples_of


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    result = x * cos + torch.cat([-second, first], -1) * sin
    return result.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def rotary(query, key, cos, sin):
    return rotated(query, cos, sin), rotated(query[:, :0] if key is None else key, cos, sin)


def heads(batch, count, tokens, depth, **options):
    """Heads that lie as a slice of a projection does."""
    return T(batch, tokens, count + 1, depth, view=lambda x: x[:, :, 1:].transpose(1, 2), **options)


def places(*numbers):
    return T(1, dtype=torch.int64, view=lambda x: x.new_tensor(numbers).squeeze())


def judge(results, oracle, *args):
    for result, expected in zip(results, oracle(*args), strict=True):
        assert_same(result, expected.clone)


ORACLES["_rotary"], JUDGES["_rotary"] = rotary, judge

add = samples_of("_rotary", layouts=FIRST)
add("typical", heads(2, 4, 5, 16), heads(2, 2, 5, 16), T(2, 1, 5, 16), T(2, 1, 5, 16))
add("alone", T(2, 3, 7, 6, offset=1), None, T(7, 6), T(2, 1, 1, 1))
add("no_tokens", T(2, 3, 0, 6), T(2, 1, 0, 6), T(0, 6), T(0, 6), dtypes=FP32)
large("_rotary", heads(2**10, 7, 2**10, 128), heads(2**10, 1, 2**10, 128), T(2**10, 128), T(2**10, 128))

# These judge the result. tests/compiler/test_decoder.py checks the caches.
cached = samples_of("_rotary_cached", layouts=FIRST, exactly=lambda q, k, v, cos, sin, *_: rotated(q, cos, sin))
for name, index, dtypes in (("typical", places(8, 0, 3), ()), ("counted", places(9), FP16 + BF16)):
    new = heads(2, 4, 3, 16), heads(2, 2, 3, 16), T(2, 2, 3, 16)
    cached(name, *new, T(3, 16), T(3, 16), T(2, 2, 9, 16), T(2, 2, 9, 16), index, dtypes=dtypes)
large("_rotary_cached", *[T(1, 8, 2, 128)] * 3, T(128), T(128), *[T(1, 8, 2**20, 128)] * 2, places(0, 1))
