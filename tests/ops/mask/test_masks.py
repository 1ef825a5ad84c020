"""PyTorch's functions whose result's size depends on values."""

from unittest import mock

import pytest
import torch
from support import DEVICE, downloads, forget_plans, guarded, moved, random
from torch.utils._pytree import tree_leaves

import torch_vkops
from torch_vkops.execution import calls


def assigned(x, index, values):
    (x := x.clone())[index] = values
    return x


# Each takes a (6, 5, 4) tensor and a mask of that shape.
READ_ONCE = {
    "nonzero": lambda x, m: m.nonzero(),
    "nonzero of floats": lambda x, m: (x * m).argwhere(),
    "where": lambda x, m: torch.where(m),
    "masked_select": lambda x, m: x.masked_select(m),
    "masked_select broadcasts": lambda x, m: x[0].masked_select(m[:, :1]),
    "whole mask": lambda x, m: x[m],
    "rows": lambda x, m: x[m[:, 0, 0]],
    "last dimensions": lambda x, m: x[:, m[0]],
    "dimensions that cannot be joined": lambda x, m: x.mT[m.mT],
    "permuted rows": lambda x, m: x.permute(2, 0, 1)[m[0, 0]],
    "with an index": lambda x, m: x[m[..., 0], torch.tensor([3], device=x.device)],
    "apart from an index": lambda x, m: x[torch.tensor([[1], [-2]], device=x.device), :, m[0, 0]],
    "assignment": lambda x, m: assigned(x, m[..., 0], x[0, 0]),
    "assignment to a view": lambda x, m: assigned(x.permute(1, 0, 2), m[..., 0].t(), x[0, 0]),
    "assignment with an index": lambda x, m: assigned(x, (m[..., 0], torch.tensor([2], device=x.device)), 7.0),
    "accumulation": lambda x, m: x.index_put((m[..., 0],), x[0, 0], accumulate=True),
    "unique": lambda x, m: (x.round() * m).unique(return_inverse=True, return_counts=True),
    "unique keeps each NaN": lambda x, m: x.round().masked_fill(m, torch.nan).unique(return_counts=True),
    "unique_consecutive": lambda x, m: m.mT.unique_consecutive(return_inverse=True, return_counts=True),
    "repeat_interleave": lambda x, m: x.repeat_interleave(m[:, 0].sum(1), 0),
}


def assert_same(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True)
        assert not ours.numel() or ours.squeeze().stride() == theirs.squeeze().stride()


@pytest.mark.parametrize("name", READ_ONCE)
def test_results_are_the_cpus_after_one_read(name):
    x = random(6, 5, 4)
    for share in (0.5, 0, 1):
        mask = torch.rand(x.shape) < share
        with guarded(), downloads() as download:
            actual = READ_ONCE[name](moved(x), moved(mask))
        assert download.call_count == 1
        assert_same(actual, READ_ONCE[name](x, mask))


def test_masks_may_be_on_the_cpu_and_come_in_pairs():
    x, rows, columns = random(4, 3), torch.tensor([True, False, False, True]), torch.tensor([False, True, True])
    assert_same(moved(x)[rows], x[rows])
    assert_same(moved(x)[moved(rows), columns], x[rows, columns])
    assert_same(assigned(moved(x), rows, moved(x[1:3])), assigned(x, rows, x[1:3]))


def test_a_mask_of_bytes_is_deprecated():
    x, mask = random(3), torch.tensor([0, 128, 2], dtype=torch.uint8)
    with pytest.warns(UserWarning, match="deprecated"):
        assert_same(moved(x)[moved(mask)], x[1:])


def test_nan_and_denormals_are_not_zero_and_negative_zero_is():
    assert moved(torch.tensor([-0.0, torch.nan, 1e-45, 0.0])).nonzero().tolist() == [[1], [2]]


def test_bad_arguments_are_refused():
    x, mask = torch.ones(4, 3, device=DEVICE), torch.ones(3, dtype=torch.bool, device=DEVICE)
    with pytest.raises(IndexError, match="shape of the mask"):
        x[mask]
    with pytest.raises(RuntimeError, match=r"shape mismatch|must match"):
        x[:, mask] = x[:, :2].clone()
    with pytest.raises(RuntimeError, match="one device"):
        x.masked_select(mask.cpu())
    with pytest.raises(RuntimeError, match="negative"):
        torch.repeat_interleave(torch.tensor([2, -1], device=DEVICE))
    with pytest.raises(RuntimeError, match="add up to 3"):
        torch.repeat_interleave(torch.tensor([2, 1], device=DEVICE), output_size=4)


def test_a_source_that_is_too_short_is_reported_at_the_next_read():
    x = torch.zeros(5, device=DEVICE)
    with guarded():
        x.masked_scatter_(x == 0, torch.ones(3, device=DEVICE))
        with pytest.raises(RuntimeError, match="index 4 is out of range for a dimension of size 3"):
            x.cpu()
    assert x.nan_to_num(7).tolist() == [1, 1, 1, 7, 7]


@pytest.mark.parametrize(
    "function", [lambda x, m: x[m], lambda x, m: x[:, 0].masked_select(m), lambda x, m: m.nonzero()]
)
def test_new_lengths_and_counts_need_no_capture(function):
    def captures(lengths):
        cases = [(random(length, 4), torch.arange(length) % 3 == 0) for length in lengths]
        given = [moved(list(case)) for case in cases]
        with mock.patch.object(calls, "capture_call", wraps=calls.capture_call) as capture:
            actual = [function(*case) for case in given]
        assert_same(actual, [function(*case) for case in cases])
        return capture.call_count

    forget_plans()
    assert captures(range(48, 240, 48))
    assert not captures(range(480, 720, 48))


@torch.no_grad()
def test_a_compiled_model_reads_each_calls_count():
    def model(x):
        return x[x[:, 0] > 0] * 2, x.masked_scatter(x < 0, x.flip(0)), x.relu().nonzero()

    compiled = torch_vkops.compile(model, (moved(random(9, 4)),))
    for x in (random(9, 4), -torch.ones(9, 4)):
        assert_same(compiled(moved(x)), model(x))
