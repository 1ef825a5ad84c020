"""Samples and the oracle of `_attention`."""

import torch
import torch.nn.functional as F
from support import assert_same_layout

from ops.oracles import JUDGES, ORACLES
from ops.samples import BF16, FP16, FP32, T, large, samples_of, transposed


def oracle(query, key, value, attn_mask=None, **options):
    if (options.get("scale") or 0) < 0:  # torch 2.14 scales the causal mask too, and gives NaN
        query, options = -query, options | {"scale": -options["scale"]}
    return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)


def _in_float64(*args, **options):
    return oracle(*(x.double() if x is not None and x.is_floating_point() else x for x in args), **options)


def judge(result, _, query, key, value, attn_mask=None, **options):
    """Cooperative matrices round each weight to the dtype, so the bound grows with the values' mean magnitude."""
    assert result.dtype == query.dtype
    assert_same_layout(result, oracle(query, key, value, attn_mask, **options))
    exact, terms = (_in_float64(query, key, v, attn_mask, **options) for v in (value, value.abs()))
    eps, terms = torch.finfo(result.dtype).eps, terms.nan_to_num(1.0, 1.0).clamp(min=1e-3)
    torch.testing.assert_close(
        result.cpu().double() / terms, exact / terms, rtol=eps / 2, atol=eps / 2 + 1e-5, equal_nan=True
    )


ORACLES["_attention"], JUDGES["_attention"] = oracle, judge


def packed(batch, length, heads, depth):
    """A query, key and value that lie as slices of one projection do."""
    return [T(batch, length, 3, heads, depth, view=lambda x, i=i: x[:, :, i].transpose(1, 2)) for i in range(3)]


def flags(*shape, **options):
    return T(*shape, dtype=torch.bool, **options)


def hiding_rows(mask):
    mask[..., 1::3, :] = False if mask.dtype == torch.bool else -torch.inf
    return mask


def hiding_first_keys(mask):
    mask[..., :40] = torch.finfo(mask.dtype).min
    return mask


def scrambled(x):
    return x.permute(4, 2, 0, 3, 1, 5, 6)


add = samples_of("_attention", layouts=(False,))
add("typical", *packed(2, 37, 3, 16))
add("causal", *packed(1, 70, 2, 16), is_causal=True)
add("causal_oblong", T(2, 35, 8), T(2, 19, 8), T(2, 19, 8), is_causal=True, scale=-0.5)
add("odd", T(2, 2, 9, 7, offset=1), T(2, 2, 33, 7), T(2, 2, 33, 13), flags(9, 33, view=hiding_rows))
add("padding", *packed(2, 48, 2, 16), flags(2, 1, 1, 48))
add("bias", *packed(2, 24, 2, 16), T(1, 2, 24, 24, view=hiding_rows), dtypes=FP16 + BF16)
add("lowest", T(1, 5, 8), T(1, 50, 8), T(1, 50, 8), T(5, 50, dtype=torch.float32, view=hiding_first_keys))
add("sharp", T(1, 20, 8, scale=4), T(1, 90, 8, scale=4), T(1, 90, 8), dtypes=FP16)
add("grouped", T(2, 6, 5, 8), T(2, 2, 21, 8), T(2, 2, 21, 8), T(2, 6, 5, 1), enable_gqa=True)
add("grouped_query", T(2, 6, 1, 8), T(2, 2, 21, 8), T(2, 2, 21, 8), flags(2, 1, 1, 21), enable_gqa=True)
add("shared_keys", T(2, 3, 1, 8), T(1, 21, 8), T(1, 21, 8), T(3, 1, 21), dtypes=FP16)
add("broadcast", T(2, 1, 5, 8), T(3, 8, 11, view=transposed), T(11, 8), T(11, 5, view=transposed), dtypes=FP16)
add("many_batches", T(2, 2, 2, 3, 2, 3, 4, view=scrambled), T(2, 2, 2, 3, 2, 5, 4), T(5, 4), dtypes=FP32)
add("wide", T(3, 300), T(18, 300), T(18, 140), dtypes=FP32)
add("wide_values", T(3, 8), T(18, 8), T(18, 136), dtypes=FP16)
add("long_cache", T(1, 2, 1, 16), T(1, 2, 2100, 16), T(1, 2, 2100, 16), flags(1, 2100))
add("no_keys", T(2, 3, 8), T(2, 0, 8), T(2, 0, 8))
add("no_depth", T(2, 3, 0), T(2, 5, 0), T(2, 5, 8), dtypes=FP16)
add("no_queries", T(2, 0, 8), T(2, 5, 8), T(2, 5, 8), dtypes=FP32)

large("_attention", T(2**23, 2, 64), T(2**23, 2, 64), T(2**23, 2, 64))
large("_attention", T(1, 64), T(2**24, 64), T(2**24, 64))
large("_attention", T(8, 2**17, 128), T(8, 2**17, 128), T(8, 2**17, 128))
large("_attention", T(4, 65536), T(4, 65536), T(4, 65536))
