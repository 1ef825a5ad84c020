"""A call that has been planned once is still right under modes, and on views, that its signature does not show."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, label, random
from torch import nn

import torch_vkops


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index, values: x.index_put((index,), values),
        lambda x, index, values: x.scatter(0, index, values),
        lambda x, index, values: x.clone().scatter_(0, index, values),
        lambda x, index, values: x.index_copy(0, index, values),
    ],
    ids=["index_put", "scatter", "scatter_", "index_copy"],
)
def test_repeated_indices_are_left_to_the_cpu_if_results_must_be_deterministic(write, deterministic, monkeypatch):
    args = torch.zeros(3), torch.arange(5000) % 2, torch.arange(5000.0)
    call(write, DEVICE, *args)
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    deterministic()
    with torch_vkops.profile() as profile:
        assert call(write, DEVICE, *args).tolist() == [4998, 4999, 0]
    assert profile.fallbacks
