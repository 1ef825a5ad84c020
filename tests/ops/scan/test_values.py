"""Values that are hard for `cumsum`."""

import math

import pytest
import torch
from support import DEVICE, guarded, random

from ops.oracles import check

nan, inf = math.nan, math.inf


@pytest.mark.parametrize("shape", [(5_000_000,), (2_500_000, 2)], ids=["row", "columns"])
def test_a_long_running_sum_is_exact_to_the_end(shape):
    ones = torch.ones(shape)
    with guarded():
        on_device = ones.to(DEVICE)
        running, total = torch.ops.vkops.cumsum(on_device, 0).cpu(), torch.ops.vkops.sum(on_device, 0).cpu()
    assert torch.equal(running, ones.cumsum(0))
    assert torch.equal(total, running[-1])


@pytest.mark.parametrize("bad", [inf, nan])
@pytest.mark.parametrize(("shape", "dim"), [((3, 37), 1), ((2, 70001), 1), ((20011, 3), 0)])
def test_a_bad_value_reaches_only_later_sums_of_its_own_line(shape, dim, bad):
    x = random(*shape)
    x.movedim(dim, -1)[1, 20] = bad
    assert (~check("cumsum", x, dim).isfinite()).sum() == shape[dim] - 20
    assert (~check("sum", x, dim).isfinite()).sum() == 1


@pytest.mark.parametrize(("shape", "dim"), [((3, 37), 1), ((2, 70001), 1), ((20011, 8), 0)])
def test_a_product_is_right_although_parts_of_it_are_out_of_range(shape, dim):
    x = torch.ones(shape)
    after_zero, there_and_back = x.movedim(dim, -1)[:2]
    after_zero[:] = torch.arange(shape[dim]) * 1000
    there_and_back[:4], there_and_back[-8:] = 2.0**-100, 2.0**60
    expected = x.cumprod(dim)
    assert expected.isfinite().all() and expected.movedim(dim, -1)[1, -1] == 2.0**80
    assert torch.equal(x.to(DEVICE).cumprod(dim).cpu(), expected)
