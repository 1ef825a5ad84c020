"""Very deep sums in a matmul."""

import pytest
import torch
from support import FLOATS, label

from ops.epilogues import fused
from ops.oracles import check


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 67, 256])
def test_equal_terms_of_a_deep_fp32_matmul_do_not_drift(rows):
    a = torch.linspace(0.1, 0.2, rows)[:, None].expand(rows, 4608).contiguous()
    check("_matmul", a, torch.ones(4608, rows + 64), torch.ones(rows + 64), **fused(a.dtype, None, "relu"))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.exhaustive
def test_every_term_of_a_very_deep_matmul_counts(rows, dtype):
    depth = 1_200_000
    a, b = torch.full((rows, depth), 2.0**-8, dtype=dtype), torch.ones(2, depth, dtype=dtype)
    assert_equal(check("_matmul", a, b.T), torch.full((rows, 2), depth / 256))
