"""Over lengths 1 to 2,048, each operator of a transformer block needs few pipelines on a large GPU."""

import functools
from types import SimpleNamespace

import pytest
import torch

from torch_vkops import runtime
from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.execution import capture, planning
from torch_vkops.execution.bound import Layout
from torch_vkops.ops.gemm import ranking
from torch_vkops.plan.operand import Operand, dense_strides
from torch_vkops.plan.planner import Planner
from torch_vkops.runtime.adapters import Limits
from torch_vkops.torch_device import placeholders

pytestmark = pytest.mark.no_device

GPU = Limits(1024, 2**31 - 1, 49152, 132, subgroup_size=32, float16=True, int64=True, float16_fragment=(16, 16, 16))
HEADS = 12
# The short lengths, the end of each bucket of 16, and each alignment in every sixth bucket.
LENGTHS = sorted({*range(1, 20), *range(16, 2049, 16), *(n + d for n in range(32, 2048, 96) for d in (1, 2, 4, 8))})


def linear(k, n, transposed=True):
    def call(x, batch, length, _):
        weight = x(n, k).permute(1, 0) if transposed else x(k, n)
        return "_matmul", x(batch * length, n), x(batch * length, k), weight, x(n), (), (), ()

    return call


def bmm(x, batches, m, k, n):
    return "_matmul", x(batches, m, n), x(batches, m, k), x(batches, k, n), None, (), (), ()


def attention(x, batch, length, size, queries=None, masked=False):
    queries = queries or length
    query, key = (x(batch, rows, HEADS, size).permute(0, 2, 1, 3) for rows in (queries, length))
    mask = x(batch, 1, queries, length) if masked else None
    return "_attention", query, query, key, key, mask, False, None, False, None, None


def layer_norm(x, batch, length, _):
    rows, weight = x(batch * length, 768), x(768)
    return "_normalize", rows, rows, 1, weight, weight, 1e-5, True, False, None, [], None


# Each gives an operator's name, and the result and the arguments for its plan.
CALLS = {
    "projection": linear(768, 2304),
    "widening": linear(2048, 8192),
    "narrowing": linear(3072, 768, transposed=False),
    "scores": lambda x, batch, length, size: bmm(x, batch * HEADS, length, size, length),
    "weighted_values": lambda x, batch, length, size: bmm(x, batch * HEADS, length, length, size),
    "layer_norm": layer_norm,
    "softmax": lambda x, batch, length, _: ("_softmax", *[x(batch, HEADS, length, length)] * 2, 3, "softmax", None),
    "attention": attention,
    "masked_attention": functools.partial(attention, masked=True),
    "decoding": functools.partial(attention, queries=1),
}


def plan(name, dtype, batch, length, size):
    def operand(*shape):
        return Operand(0, shape, dense_strides(shape), dtype)

    operator, *arguments = CALLS[name](operand, batch, length, size)
    planner = Planner(GPU, [operand(1)])
    OPERATORS[operator]._plan(planner, *arguments)
    return planner.finish()


def pipelines(launches):
    return {(launch.shader, launch.constants) for launch in launches}


@pytest.mark.parametrize(("batch", "size"), [(1, 64), (4, 128)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_at_most_12_pipelines(name, dtype, batch, size):
    assert len(pipelines(x for length in LENGTHS for x in plan(name, dtype, batch, length, size).launches)) <= 12


OTHERS = {
    "residual": lambda x, length: x(4, length, 768) + x(4, length, 768),
    "activation": lambda x, length: torch.nn.functional.gelu(x(4, length, 3072)),
    "scale": lambda x, length: x(4, HEADS, length, length) * 0.125,
    "mask": lambda x, length: x(4, HEADS, length, length) + x(4, 1, 1, length),
    "merged_heads": lambda x, length: x(4, HEADS, length, 64).transpose(1, 2).contiguous(),
    "cache": lambda x, length: torch.cat([x(4, HEADS, length, 64), x(4, HEADS, 1, 64)], 2),
}


@pytest.mark.parametrize("name", OTHERS)
def test_at_most_12_pipelines_between_the_products(name, monkeypatch):
    def placeholder(*shape):
        return capture.placeholder_tensor(Layout(shape, dense_strides(shape), torch.float16))

    monkeypatch.setattr(runtime, "context", lambda: SimpleNamespace(limits=GPU))
    monkeypatch.setattr(planning, "_prepares_early", lambda _: False)
    collected = capture.Capture((), (), tuned=False)
    placeholders.capturing(collected, lambda: [OTHERS[name](placeholder, length) for length in LENGTHS])
    assert 1 <= len(pipelines(collected.finish(()).launches)) <= 12


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["projection", "narrowing", "decoding"])
def test_a_series_has_the_pipelines_of_every_length(name, dtype):
    short, single = (plan(name, dtype, 1, length, 64).series for length in (20, 2 if name == "decoding" else 1))
    assert short.key == single.key
    needed = pipelines(x for length in LENGTHS[1:] for x in plan(name, dtype, 1, length, 64).launches)
    assert needed <= pipelines(launch for _, launch in single.launches())


@pytest.mark.parametrize(("n", "k"), [(768, 768), (2304, 768), (768, 3072), (8192, 2048)])
def test_few_pipelines_cost_a_linear_layer_little(n, k):
    fragment, losses = GPU.float16_fragment, []
    candidates = ranking._candidates(k, 1, GPU, fragment)
    for m in range(16, 8193, 16):
        problem = ranking.Problem(m, n, k, 1)
        times = ranking._times(problem, candidates, GPU, fragment)
        losses.append(times[candidates.choices.index(ranking.for_matmul(problem, GPU, fragment))] / times.min())
    assert max(losses) < 1.15 and sum(losses) / len(losses) < 1.02
