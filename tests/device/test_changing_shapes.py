"""Eager calls whose sizes and scalars keep changing are bound by templates, and still give the CPU's values."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, forget_plans, guarded, planning_with
from torch.utils._pytree import tree_map_only

from torch_vkops import runtime
from torch_vkops.execution import calls, eager, templates
from torch_vkops.execution.bound import BoundPlan

randn = torch.randn
# Each gives a function and its arguments, for a size and a scalar.
CALLS = {
    "add": lambda n, s: (torch.add, randn(n), s),
    "broadcast": lambda n, s: (torch.mul, randn(2, n, 3, 4).transpose(1, 2), randn(n, 4)),
    "in_place": lambda n, s: (lambda x: x[1:].sub_(s), randn(n + 1)),
    "cpu_scalar": lambda n, s: (lambda x: torch.tensor(s) * x, randn(8)),
    "clamp": lambda n, s: (torch.clamp, randn(8), s),
    "fill": lambda n, s: (torch.full_like, randn(n), s),
    "cast": lambda n, s: (lambda x: x.mT.contiguous().half(), randn(n, 4)),
    "cat": lambda n, s: (torch.cat, [randn(2, n, 4), randn(2, 1, 4)], 1),
    "arange": lambda n, s: (lambda x: torch.arange(n, 2 * n, device=x.device), randn(1)),
    "linear": lambda n, s: (F.linear, randn(2, n, 16), randn(8, 16), randn(8)),
    "attention": lambda n, s: (F.scaled_dot_product_attention, randn(1, 2, 1, 8), *randn(2, 1, 2, n, 8)),
    "softmax": lambda n, s: (F.softmax, randn(n, 12), -1),
    "layer_norm": lambda n, s: (F.layer_norm, randn(2, n, 16), (16,), randn(16), randn(16)),
    "mean": lambda n, s: (torch.mean, randn(n, 8), 1),
    "conv2d": lambda n, s: (F.conv2d, randn(1, 4, n, 5), randn(8, 4, 3, 3), None, 1, 1),
}


@pytest.fixture
def captures():
    forget_plans()
    with mock.patch.object(calls, "capture_call", wraps=calls.capture_call) as capture:
        yield capture


@pytest.fixture
def rebinds():
    forget_plans()
    with mock.patch.object(BoundPlan, "rebound", autospec=True, side_effect=BoundPlan.rebound) as rebound:
        yield rebound


def on_device(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), values)


@pytest.mark.property
@pytest.mark.parametrize("name", CALLS)
def test_a_sequence_of_sizes_and_scalars(name, seed, rebinds):
    """Nothing is read until the end, so that on a GPU a missing barrier would show."""
    draw, results = random.Random(f"{name} {seed}"), []
    sizes = [*range(1, 67), 127, 128, 129, 255, 256, 257, 4095, 4096, 4097]
    for size in draw.sample(sizes, len(sizes)):
        function, *args = CALLS[name](size, draw.uniform(-2, 2))
        given = on_device(args)
        results.append((function(*given), function(*args)))
    for ours, theirs in results:
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-4)
        assert ours.stride() == theirs.stride()
    assert rebinds.call_count > len(sizes) // 3


def test_a_template_stays_inside_its_buffers(rebinds):
    with guarded():
        for n in range(2, 24):
            x = randn(3, n)
            ours = x.to(DEVICE)
            assert torch.equal(torch.cat([ours, ours * 2], 1).cpu(), torch.cat([x, x * 2], 1))
    assert rebinds.called


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("name", ["add", "mul", "lt", "clamp_min", "fmod", "full_like"])
def test_a_template_treats_every_scalar_as_the_cpu_does(name, dtype, rebinds):
    function, theirs = getattr(torch, name), torch.tensor([1, 2, 3, 100]).to(dtype)
    ours = theirs.to(DEVICE)
    floats = [0.0, -0.0, 7e4, 1e39, -math.inf, math.nan] if name != "fmod" else []
    for kind, extremes in ((int, [0, -1, 300, 70000, 2**40, 2**63 - 1]), (float, floats)):
        for scalar in [*map(kind, range(2, 7)), *extremes]:
            try:
                expected = function(theirs, scalar)
            except RuntimeError:
                with pytest.raises(RuntimeError):
                    function(ours, scalar).cpu()
                continue
            result = function(ours, scalar).cpu()
            torch.testing.assert_close(result, expected, equal_nan=True, msg=f"with {scalar}")
            assert torch.equal((result == 0) & result.signbit(), (expected == 0) & expected.signbit())
    assert rebinds.called


def test_a_template_leaves_bad_sizes_to_the_kernel(rebinds):
    for n in range(2, 9):
        torch.zeros(n).to(DEVICE) + torch.zeros(n).to(DEVICE)
    assert rebinds.called
    with pytest.raises(RuntimeError, match=r"size of tensor a \(9\) must match the size of tensor b \(10\)"):
        torch.zeros(9).to(DEVICE) + torch.zeros(10).to(DEVICE)


@torch.no_grad()
def test_a_transformer_block_is_seldom_captured_and_its_memory_is_bounded(captures):
    """Every length up to 2,048. Only the host's work is counted, so nothing is launched."""
    block, context = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True).to(DEVICE), runtime.context()
    projections = [torch.nn.Linear(32, 32).to(DEVICE) for _ in range(3)]

    def run(length):
        x = torch.empty(1, length, 32, device=DEVICE)
        heads = [project(x).view(1, length, 2, 16).transpose(1, 2) for project in projections]
        x = block.norm1(x + F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape))
        return block.norm2(x + block.linear2(F.gelu(block.linear1(x))))

    torch.vulkan.empty_cache()
    reserved = torch.vulkan.memory_reserved()
    with mock.patch.object(context.stream, "launch", lambda *_: None):
        for length in range(1, 2049):
            run(length)
        assert captures.call_count < 200  # of 18,000 signatures
        made = context.pipelines._made
        for length in range(1, 2049, 7):
            run(length)
    assert context.pipelines._made == made
    assert torch.vulkan.memory_reserved() - reserved <= 32 << 20


def test_a_signature_in_use_outlives_a_stream_of_new_ones():
    x = torch.ones(4).to(DEVICE)
    with planning_with(eager, "_CAPACITY", 16), mock.patch.object(templates, "bind", wraps=templates.bind) as bind:
        for scalar in range(100):
            x.neg() + scalar
        assert bind.call_count == 101 and len(eager._calls) + len(eager._older) <= 32
