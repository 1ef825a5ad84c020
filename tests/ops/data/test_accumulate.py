"""What samples cannot show about adding through indices: many equal terms, strided targets, and PyTorch's modes."""

import pytest
import torch
from support import DEVICE, assert_within_bound, guarded, shaders


@pytest.mark.parametrize(("size", "shader"), [(1, "accumulate_table"), (1 << 19, "accumulate_runs")])
def test_an_index_that_repeats_very_often_is_summed_accurately(size, shader):
    count, term = 300_007, torch.tensor(0.1)
    index = torch.zeros(count, dtype=torch.int64, device=DEVICE)
    with shaders() as ran:
        total = torch.zeros(size, device=DEVICE).index_add_(0, index, term.to(DEVICE).expand(count))[0]
    assert ran[-1] == shader
    assert_within_bound(total, exact := term.double() * count, exact)


def test_atomic_sums_do_not_depend_on_the_order_of_their_terms():
    index, terms = torch.randint(5, (3001,)), torch.randn(3001) * torch.logspace(-9, 9, 3001)
    orders = torch.arange(3001), torch.randperm(3001)
    sums = [torch.zeros(5, device=DEVICE).scatter_add_(0, index[o].to(DEVICE), terms[o].to(DEVICE)) for o in orders]
    assert sums[0].tolist() == sums[1].tolist()


@pytest.mark.parametrize("width", [3, 19])
def test_the_gaps_of_a_target_are_left_alone(width):
    def add(x):
        x[1::2, :width].index_add_(0, torch.tensor([2, 0, 2], device=x.device), x.new_ones(3, width))
        return x.cpu()

    x = torch.randint(9, (6, 20)).half()
    with guarded():
        assert torch.equal(add(x.to(DEVICE)), add(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.index_add(0, i, x),
        lambda x, i: x.scatter_add(0, i, x),
        lambda x, i: x.scatter(0, i, 2, reduce="add"),
        lambda x, i: x.index_put((i,), x, accumulate=True),
        lambda x, i: x.index_put((i.cpu(),), torch.tensor(2.0), accumulate=True),
        lambda x, i: x.index_put((i > 0,), x[1], accumulate=True),
    ],
    ids=["index_add", "scatter_add", "scatter", "index_put", "from_the_cpu", "mask"],
)
def test_deterministic_algorithms_need_no_fallback(function):
    x, index = torch.arange(4.0), torch.tensor([3, 0, 3, 3])
    torch.use_deterministic_algorithms(True)
    try:
        result = function(x.to(DEVICE), index.to(DEVICE))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(result.cpu(), function(x, index))


@pytest.mark.parametrize("frames", [9, 1500])
def test_rows_of_a_target_may_overlap(frames):
    """Adding through `unfold` is an overlap-add, in which several rows change one element."""

    def add(x):
        x.unfold(0, 17, 16).index_put_((torch.arange(frames, device=x.device),), x.new_ones(frames, 17), True)
        return x.cpu()

    x = torch.zeros(16 * frames + 1)
    assert torch.equal(add(x.to(DEVICE)), add(x))
