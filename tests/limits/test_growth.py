"""At ten times the usual size, launches, memory and planning grow no faster than the job. Nothing here is timed."""

import contextlib
import math
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from jobs import JOBS
from support import DEVICE

import torch_vkops
from torch_vkops.compiler import schedule
from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.ops.gemm import ranking
from torch_vkops.runtime.adapters import Limits

DEVICES = {
    "least": (Limits(), torch.float32),
    "large": (
        Limits(1024, 2**31 - 1, 49152, 132, subgroup_size=32, float16=True, int64=True, float16_fragment=(16, 16, 16)),
        torch.float16,
    ),
}
PACKAGE = str(Path(torch_vkops.__file__).parent)


@contextlib.contextmanager
def counting_lines():
    """Yields a list whose item is then the number of the package's lines that ran."""
    count, before = [0], sys.gettrace()

    def on_line(*_):
        count[0] += 1
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        yield count
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def peak_bytes():
    """Yields a list whose item is then the most that was allocated beyond what was before."""
    torch.vulkan.reset_peak_memory_stats()
    peak = [-torch.vulkan.max_memory_allocated()]
    yield peak
    peak[0] += torch.vulkan.max_memory_allocated()


class Cost(NamedTuple):
    launches: int
    invocations: int
    scratch: int
    operands: int
    lines: int


def cost(job, limits, dtype, axis, factor):
    operator = OPERATORS[job.operator]
    arguments = operator._complete(job.arguments("meta", dtype, axis, factor), {})
    operator.plans(arguments, limits)  # a process parses each shader with hooks only once
    for cache in (ranking.ranked, ranking._candidates, ranking._table, ranking._for_thin):
        cache.cache_clear()
    with counting_lines() as lines:
        (plan,) = operator.plans(arguments, limits)
    invocations = sum(math.prod(launch.groups) * dict(launch.constants)["THREADS"] for launch in plan.launches)
    return Cost(len(plan.launches), invocations, sum(t.nbytes for t in plan.temporaries), plan.traffic, lines[0])


@pytest.mark.parametrize(("limits", "dtype"), DEVICES.values(), ids=DEVICES)
@pytest.mark.parametrize("job", JOBS, ids=str)
def test_plans(job, limits, dtype):
    """Teams come in powers of two, and a long sum takes another pass or splits to fill the device."""
    for axis in job.sizes:
        usual, larger = (cost(job, limits, dtype, axis, factor) for factor in (1, 10))
        where = f"along {axis}: {usual} and {larger}"
        assert larger.launches <= usual.launches + 2, where
        assert larger.invocations <= max(2 * job.work(axis, 10) * usual.invocations, larger.operands // 32), where
        assert larger.scratch <= max(11 * usual.scratch, larger.operands), where
        assert larger.lines <= 4 * usual.lines, where


def test_attention_never_holds_its_scores():
    for length in (200, 2000):
        x = torch.randn(1, 1, length, 8).to(DEVICE)
        with peak_bytes() as peak:
            F.scaled_dot_product_attention(x, x, x, is_causal=True)
        assert peak[0] <= 16 * x.nbytes


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.norm(self.conv(x)).relu_() + x
        return y.softmax(1).tanh() + y


@pytest.mark.exhaustive
def test_ten_times_the_layers_take_ten_times_the_compiling_and_the_same_arena():
    x, costs = torch.randn(2, 4, 64, 64).to(DEVICE), []
    for layers in (3, 3, 30):  # the first warms the caches
        model = torch.nn.Sequential(*(Block() for _ in range(layers))).eval().to(DEVICE)
        with torch.no_grad(), counting_lines() as lines, peak_bytes() as peak:
            torch_vkops.compile(model, (x,))(x)
        costs.append(lines[0])
        assert peak[0] <= 8 * x.nbytes
    assert costs[2] <= 12 * costs[1]


def test_laying_out_an_arena_takes_a_time_in_proportion_to_its_temporaries():
    costs = []
    for count in (200, 2000):
        with counting_lines() as lines:
            schedule.arenas([schedule.Lifetime(i, 256 * (1 + i % 3), i, i + 1 + i % 4) for i in range(count)], 2**30)
        costs.append(lines[0])
    assert costs[1] <= 11 * costs[0]
