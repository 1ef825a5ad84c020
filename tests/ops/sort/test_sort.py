"""What samples cannot show about sorting: every way to end a tile, small devices, launch counts and changing sizes."""

import functools
import random

import pytest
import torch
from support import DEVICE, in_smallest_parts, planning_with, shaders

from ops.oracles import check_function
from ops.sort.samples import assert_same_bits, sort_oracle
from torch_vkops.ops.sort import passes

check = functools.partial(check_function, torch.ops.vkops._sort, sort_oracle, judge=assert_same_bits)


@pytest.mark.parametrize("threads", [128, pytest.param(64, marks=pytest.mark.exhaustive)])
def test_lengths_and_counts_around_the_edges_of_tiles(threads):
    draw, tile = random.Random(0), 8 * threads
    edges = [edge + step for edge in (8, 32, tile // 2, tile, 2 * tile, 3 * tile, 5 * tile) for step in (-1, 0, 1)]
    with planning_with(passes, "_threads", lambda planner, itemsize: threads):
        for length in edges:
            count = draw.choice([1, *(edge for edge in edges if edge <= length)])
            check(torch.randint(-50, 50, (3, length)).float(), -1, draw.random() < 0.5, count)


def test_no_workgroup_depends_on_another():
    with in_smallest_parts():
        check(torch.randn(9001))


@pytest.mark.parametrize(("shape", "k", "launches"), [((512, 8), 2, 1), ((2, 20011), 50, 2)])
def test_a_small_topk_merges_nothing(shape, k, launches):
    x = torch.randn(shape)
    with shaders() as ran:
        values = x.to(DEVICE).topk(k).values
    assert ran == ["sort_tiles"] * launches
    assert torch.equal(values.cpu(), x.topk(k).values)


def test_topk_and_kthvalue_break_ties_by_index():
    x = torch.tensor([1.0, 2, 1, 2, 2], device=DEVICE)
    assert (x.topk(4).indices.tolist(), x.kthvalue(2).indices.item()) == ([1, 3, 4, 0], 2)


@torch.no_grad()
def test_a_dynamic_graph_takes_new_lengths():
    def function(x):
        values, order = x.sort(descending=True)
        return x.topk(x.size(1) // 2).values, x.scatter_add(1, order // 2, values), x.median(1).values

    torch.compiler.reset()
    compiled = torch.compile(function, backend="vkops", dynamic=True, fullgraph=True)
    for length in (10, 37, 300, 2500):
        x = torch.randn(3, length)
        torch.testing.assert_close(compiled(x.to(DEVICE)), function(x), check_device=False)
