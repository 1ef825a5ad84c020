"""Operators whose kernels are composed of others, in a compiled graph."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, moved, random

import torch_vkops

TRACES_QUANTILE = torch.__version__ >= "2.13"  # 2.11 cannot with dynamic sizes, on any device


def model(x, classes):
    return (
        F.cross_entropy(x, classes),
        F.mse_loss(x, x.erfc()),
        F.embedding_bag(classes.view(-1, 2), x),
        F.fold(x.t(), (2, len(x) + 1), 2),
        x.scatter_reduce(0, classes[:, None].expand_as(x), x, "amax"),
        x.quantile(0.3, 1) if TRACES_QUANTILE else x + 1,
        x.logcumsumexp(0),
        torch.cdist(x, x, 1),
        x.nanmean(0),
    )


def inputs(rows):
    return random(rows, 4), torch.randint(0, 4, (rows,))


@pytest.mark.parametrize("front_end", ["frozen", "dynamic"])
def test_they_give_the_cpus_results(front_end):
    if front_end == "frozen":
        compiled, sizes = torch_vkops.compile(model, tuple(moved(list(inputs(6))))), (6, 6)
    else:
        compiled, sizes = torch.compile(model, backend="vkops", fullgraph=True, dynamic=True), (6, 8, 10)
    for arguments in map(inputs, sizes):
        torch.testing.assert_close(call(compiled, DEVICE, *arguments), model(*arguments), check_device=False)
