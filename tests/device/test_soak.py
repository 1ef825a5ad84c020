"""100,000 operators with changing shapes and scalars leave host and device memory flat."""

import copy
import gc
import mmap
import sys
from collections import Counter
from pathlib import Path

import isolation
import pytest
import torch
import torch.nn.functional as F
import vulkan
from support import DEVICE
from torch import nn

from torch_vkops.compiler import dynamo, recordings, trace
from torch_vkops.execution import bound, eager

_PRIMARY = vulkan.VK_COMMAND_BUFFER_LEVEL_PRIMARY
_TURNS = 4000
_SAMPLES, _WARM_UP_SAMPLES = 20, 8
# A full cache is emptied, so use goes up and down. A leak of one object for every fourth operator would exceed this.
_SLACK = {"resident": 48 << 20, "objects": 15_000, "allocated": 256 << 10, "reserved": 4 << 20, "Pipeline": 24}
_SLACK |= {"Buffer": 4, "Memory": 4, "CommandPool": 4, "CommandBuffers": 64, "PipelineCache": 1}


class Census:
    """Takes the place of the binding's library, and counts the Vulkan objects that are alive."""

    def __init__(self, library):
        self.library, self.alive, self.made = library, Counter(), Counter()

    def __getattr__(self, name):
        value = getattr(self.library, name)
        verb = next((v for v in ("vkCreate", "vkAllocate", "vkDestroy", "vkFree") if name.startswith(v)), None)
        if verb is None:
            setattr(self, name, value)
            return value
        kind = name.removeprefix(verb).replace("ComputePipelines", "Pipeline")
        makes = verb in ("vkCreate", "vkAllocate")

        def counted(*args):
            freed_with_pool = name == "vkAllocateCommandBuffers" and args[1].level != _PRIMARY
            if not freed_with_pool:
                self.alive[kind] += 1 if makes else -1
                self.made[kind] += makes
            return value(*args)

        return counted


def operators(turn, data):
    """27 that launch something. About a quarter have a new signature."""
    rows = 40 + turn * 37 % 2003
    x, y, weight = data[: 16 * rows].view(rows, 16), data[:1024].view(64, 16), data[:256].view(16, 16)
    changing = (x * (1 + turn / _TURNS)).relu_().cumsum(1) @ weight
    y = y * torch.tensor(2 - turn / _TURNS) + changing[:32].mean()
    filters = data[4 * (turn % 2000) :][:72].view(8, 1, 3, 3)
    y = F.conv2d(y.tanh().view(2, 8, 8, 8), filters, padding=1, groups=8)
    y = F.max_pool2d(y, 2).flatten(1).softmax(1)
    y = torch.cat([y, y.neg().exp_()]).t().contiguous()
    y = F.layer_norm(y.view(-1, 16), (16,)).abs().add_(0.5).sqrt()
    y = torch.where(y > 1, y, y.clone().mul_(y))
    return (y - y.sum(1, keepdim=True)).half().float(), changing


def now_and_then(turn, data, model, channels):
    """A fallback, a transfer and a new pipeline; and a compiled call, now with a new shape and now with new weights."""
    x = data[: 16 * (2 + turn // 20 % channels)].view(1, -1, 4, 4)
    results = [F.local_response_norm(x, 3), x.flatten().cummax(0).values, torch.ones(turn + 1).to(data.device)]
    return *results, model(data[: 16 * (40 + turn // 100)].view(-1, 16).clone())


@torch.no_grad()
def samples(census, channels):
    """Yields the memory in use from time to time, and checks some of the results."""
    torch.manual_seed(0)
    theirs = torch.randn(1 << 16) / 4
    ours = theirs.to(DEVICE)
    model = nn.Sequential(nn.Linear(16, 16), nn.Softmax(1), nn.Linear(16, 16), nn.Softmax(1))
    on_device = copy.deepcopy(model).to(DEVICE)
    compiled = torch.compile(on_device, backend=dynamo.backend, dynamic=True)
    for turn in range(_TURNS):
        results = operators(turn, ours)
        if turn % 20 == 0:
            if turn % 40 == 0:
                for each in (model, on_device):
                    each[0].weight.neg_()
            results = *results, *now_and_then(turn, ours, compiled, channels)
            expected = *operators(turn, theirs), *now_and_then(turn, theirs, model, channels)
            torch.testing.assert_close(results, expected, check_device=False, rtol=2e-3, atol=1e-4)
        if (turn + 1) % (_TURNS // _SAMPLES) == 0:
            gc.collect()
            yield {
                "resident": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
                "objects": sys.getallocatedblocks(),
                "allocated": torch.vulkan.memory_allocated(),
                "reserved": torch.vulkan.memory_reserved(),
                **census.alive,
            }


def soak():
    vulkan.lib = census = Census(vulkan.lib)
    from torch_vkops.runtime import pipelines, queue  # they must see the census

    eager._CAPACITY, dynamo.TRACES_KEPT, queue._BATCHES_KEPT, bound._PACKED_KEPT = 256, 2, 8, 64
    trace._FAKE_RESULTS_KEPT, recordings.SIZES_KEPT, recordings._IDLE_LOOKUPS = 64, 2, 0
    pipelines._KEPT = pipelines._KEPT_IN_SOFTWARE = 64
    found = list(samples(census, channels=48))
    assert census.made["Pipeline"] > 2 * pipelines._KEPT
    for name in found[-1]:
        series = [sample.get(name, 0) for sample in found]
        assert max(series[_WARM_UP_SAMPLES:]) <= max(series[:_WARM_UP_SAMPLES]) + _SLACK.get(name, 0), (name, series)


@pytest.mark.soak
@pytest.mark.exhaustive
@pytest.mark.posix("/proc")
def test_memory_stays_flat():
    """The bounds are shrunk, so that every cache overflows many times."""
    isolation.call(soak, VKOPS_FALLBACK="allow")
