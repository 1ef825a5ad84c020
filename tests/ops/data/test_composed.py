"""Operators that are a few of the others."""

import pytest
import torch
from support import DEVICE, FLOATS, call, guarded, label, random


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("wanted", [[], 3, [[1, 2**40], [4, 4]]], ids=str)
def test_isin(wanted, invert):
    tokens, wanted = torch.arange(6).view(2, 3).t(), torch.tensor(wanted, dtype=torch.int64)
    with guarded():
        found = call(torch.isin, DEVICE, tokens, wanted, invert=invert).cpu()
    torch.testing.assert_close(found, torch.isin(tokens, wanted, invert=invert))


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize(("shape", "dim"), [((4, 3, 5), 0), ((4, 3, 5), 2), ((4,), 0)])
def test_weight_norm(shape, dim, dtype):
    v = random(*shape, dtype=dtype)
    g = torch.rand_like(torch.norm_except_dim(v, 2, dim))
    with guarded():
        actual = call(torch._weight_norm_interface, DEVICE, v, g, dim)
    torch.testing.assert_close(actual, torch._weight_norm_interface(v, g, dim), check_device=False)


def test_conjugating_in_place_is_a_fallback(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    assert torch.tensor([1 + 2j], device=DEVICE).conj_physical_().tolist() == [1 - 2j]
