"""What the kernels of `histc` and `bincount` add to their operator: finding the bounds, and how often they read."""

import pytest
import torch
from support import DEVICE, downloads

IDS = torch.tensor([4, 0, 2, 4, 4, 1])


@pytest.mark.parametrize(
    ("function", "reads"),
    [
        (lambda x: torch.histc(x.float(), 6, 0, 5), 0),
        (lambda x: torch.histc(x.float(), 3), 1),
        (lambda x: torch.histc(x[:1].float() * 1e10, 4), 1),
        (lambda x: x.bincount(), 1),
        (lambda x: x.byte().bincount(x / 2, 9), 1),
    ],
    ids=["bounds", "no_bounds", "one_value", "bincount", "weights"],
)
def test_only_a_bound_is_read(function, reads):
    ids = IDS.to(DEVICE)
    with downloads() as download:
        result = function(ids)
    assert download.call_count == reads
    torch.testing.assert_close(result.cpu(), function(IDS))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8], ids=str)
def test_histc_takes_integers_as_cuda_does(dtype):
    for bounds in ((0, 4), (0, 0), (1.0, 9.0)):
        expected = torch.histc(IDS.double(), 5, *bounds).to(dtype)
        torch.testing.assert_close(torch.histc(IDS.to(DEVICE, dtype), 5, *bounds).cpu(), expected)


@pytest.mark.parametrize(
    "function", [lambda x: (x - 1).bincount(), lambda x: x[None].bincount(), lambda x: torch.histc(x / 0, 3)]
)
def test_bad_values_are_refused(function):
    for ids in (IDS, IDS.to(DEVICE)):
        with pytest.raises(RuntimeError, match=r"1-d non-negative|not finite"):
            function(ids)
