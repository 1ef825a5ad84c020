"""A mock of the Vulkan library that can fail, and small workloads that check their own results."""

import contextlib
import gc
import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, forget_plans, in_smallest_parts

import torch_vkops
import torch_vkops.functional as V
from torch_vkops import runtime
from torch_vkops.runtime import blocks, commands, physical, pipelines, queue, recording, timestamps

NO_HOST_MEMORY, NO_DEVICE_MEMORY, LOST = -1, -2, -4
_MADE_BY = {
    "vkFreeMemory": "vkAllocateMemory",
    "vkDestroyBuffer": "vkCreateBuffer",
    "vkDestroyQueryPool": "vkCreateQueryPool",
    "vkDestroyCommandPool": "vkCreateCommandPool",
    "vkDestroyShaderModule": "vkCreateShaderModule",
}
FALLIBLE = {
    *_MADE_BY.values(),
    *("vkBindBufferMemory", "vkMapMemory", "vkCreateComputePipelines", "vkGetQueryPoolResults"),
    *("vkAllocateCommandBuffers", "vkBeginCommandBuffer", "vkEndCommandBuffer"),
    *("vkQueueSubmit", "vkWaitSemaphores", "vkGetSemaphoreCounterValue"),
}


class Library:
    """`answer(name, arguments)` gives the result of a call in place of the driver, or None to let it through."""

    def __init__(self):
        self._real, self.alive = queue.lib, Counter()
        self.answer = lambda name, arguments: None

    def __getattr__(self, name):
        real = getattr(self._real, name)

        def call(*arguments):
            if name in FALLIBLE and (result := self.answer(name, arguments)) is not None:
                return result
            if name in _MADE_BY.values():
                self.alive[name] += 1
            elif name in _MADE_BY and arguments[1]:
                self.alive[_MADE_BY[name]] -= 1
            return real(*arguments)

        return call if name in FALLIBLE or name in _MADE_BY else real


@contextlib.contextmanager
def library():
    proxy = Library()
    with contextlib.ExitStack() as stack:
        for module in (blocks, commands, pipelines, queue, recording, timestamps):
            stack.enter_context(mock.patch.object(module, "lib", proxy))
        yield proxy


@contextlib.contextmanager
def own_memory(staged):
    """An empty allocator, whose memory the host cannot reach if `staged`. Collecting garbage is quick inside."""
    context = runtime.context()
    mapped = context.adapter.unified_memory and not staged
    allocator = context._allocator(physical.DEVICE_LOCAL | physical.HOST_CACHED * mapped)
    gc.collect()
    gc.freeze()  # for good, since `unfreeze` would also thaw all that conftest.py froze
    gc.collect()  # or the collector still counts the frozen objects, and puts off collecting its oldest generation
    with mock.patch.object(context, "allocator", allocator), torch.no_grad():
        yield context
        context.empty_cache()


def whole(*shape):
    """Small whole numbers, whose sums and products are exact."""
    return torch.randint(-3, 4, shape).float()


class Workloads:
    """Each method runs a little work, and returns whether its result is right."""

    def __init__(self):
        self._x, self._w, self._m = whole(1, 4, 6, 6), whole(4, 1, 3, 3), whole(6, 6)
        self.x, self.w, self.m = (tensor.to(DEVICE) for tensor in (self._x, self._w, self._m))
        self._turns, self._compiled = itertools.count(), {}

    def intact(self):
        return all(torch.equal(a.cpu(), b) for a, b in ((self.x, self._x), (self.w, self._w), (self.m, self._m)))

    def _fresh(self):
        """So that an earlier turn's result, left in the same memory, is wrong."""
        return self._x + next(self._turns) % 64

    def eager(self):
        x = self._fresh()
        self.w.copy_(self._w)  # which has it packed again
        result = F.conv2d(x.to(DEVICE) + self.x, self.w, groups=4).cumsum(3)
        return torch.equal(result.cpu(), F.conv2d(x + self._x, self._w, groups=4).cumsum(3))

    def wrapper(self):
        x = self._fresh()
        return torch.equal(V.cumsum(x, 3), x.cumsum(3))

    def allocation(self):
        """Splits, joins and frees blocks."""
        held = [torch.empty(size, device=DEVICE) for size in (100, 200, 300, 1 << 18)]
        del held[:2]
        torch.vulkan.memory_allocated()
        del held
        torch.vulkan.empty_cache()
        return self.wrapper()

    def planning(self):
        forget_plans()
        x = self._fresh()
        return torch.equal((x.to(DEVICE) + self.x).cpu(), x + self._x)

    def in_parts(self):
        """A replay that is cut, with a write that would show if a part ran twice, and a report of faults."""
        x, rows = self._fresh(), torch.arange(6)
        with in_smallest_parts():
            total = x.to(DEVICE).expand(8, 4, 6, 6).contiguous().add_(self.x)[:, :, rows.to(DEVICE)]
            return self.frozen() and torch.equal(total.cpu(), (x + self._x).expand(8, 4, 6, 6))

    def profiled(self):
        with torch_vkops.profile():
            return self.wrapper()

    def _run(self, name, make, device):
        model = _Chain(self.m if device == DEVICE else self._m)
        if name not in self._compiled:
            self._compiled[name] = make(model)
        x = self._fresh()
        return torch.equal(self._compiled[name](x.to(device)).cpu(), _Chain(self._m)(x))

    def frozen(self):
        return self._run("frozen", lambda model: torch_vkops.compile(model, (self.x,)), DEVICE)

    def from_the_cpu(self):
        return self._run("cpu", lambda model: torch_vkops.compile(model, (self._x,)), "cpu")

    def dynamo(self):
        return self._run("dynamo", lambda model: torch.compile(model, backend="vkops"), DEVICE)

    def recording(self):
        self.m.copy_(self._m)  # a write to a weight has the model recorded again
        return self.dynamo()


class _Chain(torch.nn.Module):
    """Its middle launch is in a secondary command buffer, and uses an arena."""

    def __init__(self, matrix):
        super().__init__()
        self.matrix = torch.nn.Parameter(matrix, requires_grad=False)

    def forward(self, x):
        return (x.cumsum(3) @ self.matrix).cumsum(3)


@pytest.fixture
def work(request):
    """Its indirect parameter may be "direct", which means mapped where memory is unified."""
    torch.compiler.reset()
    with own_memory(staged=getattr(request, "param", "staged") == "staged"):
        yield Workloads()
