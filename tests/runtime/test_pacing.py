"""The bounds on a submit and on the queue, on a simulated slow device. The real one still does the work."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import injection
import pytest
import torch
import torch.nn.functional as F
from injection import whole
from support import DEVICE, forget_plans, in_smallest_parts
from torch import nn
from vulkan import ffi

import torch_vkops
from torch_vkops import runtime
from torch_vkops.execution import bound
from torch_vkops.runtime import commands, pacing, queue
from torch_vkops.tools.conformance import cases


class Simulated:
    """A device on a clock of its own, which takes `seconds` for each workgroup and knows nothing of our estimates."""

    def __init__(self, real):
        self._real, self._groups = real, {}  # in each command buffer
        self.now = self.seconds = 0.0
        self.ends, self.lengths, self.backlogs = {}, [], []  # of each submit
        self.on_sleep = lambda: None

    def __getattr__(self, name):
        return getattr(self._real, name)

    def dispatch(self, buffer, *grid):
        self._groups[buffer] += grid[3] * grid[4]
        self._real.vkCmdDispatchBase(buffer, *grid)

    def vkBeginCommandBuffer(self, buffer, info):
        self._groups[buffer] = 0
        return self._real.vkBeginCommandBuffer(buffer, info)

    def vkCmdExecuteCommands(self, primary, count, buffers):
        self._groups[primary] += self._groups[buffers[0]]
        self._real.vkCmdExecuteCommands(primary, count, buffers)

    def vkQueueSubmit(self, own, count, info, fence):
        number = ffi.cast("VkTimelineSemaphoreSubmitInfo*", info.pNext).pSignalSemaphoreValues[0]
        self.lengths.append(
            sum(map(self._groups.get, info.pCommandBuffers[0 : info.commandBufferCount])) * self.seconds
        )
        self.ends[number] = max(self.now, *self.ends.values(), 0) + self.lengths[-1]
        self.backlogs.append(self.ends[number] - self.now)
        result = self._real.vkQueueSubmit(own, count, info, fence)
        self._real.vkQueueWaitIdle(own)
        return result

    def vkGetSemaphoreCounterValue(self, device, semaphore, counter):
        self.now += 1e-4
        result = self._real.vkGetSemaphoreCounterValue(device, semaphore, counter)
        counter[0] = min([counter[0], *(number - 1 for number, end in self.ends.items() if end > self.now)])
        counter[0] = max([number for number in self.ends if number <= counter[0]], default=0)
        return result

    def vkWaitSemaphores(self, device, info, nanoseconds):
        if nanoseconds:
            self.on_sleep()
            end = min(end for number, end in self.ends.items() if number >= info.pValues[0])
            self.now = max(self.now, min(end, self.now + nanoseconds / 1e9))
        return self._real.vkWaitSemaphores(device, info, nanoseconds)

    def slow_down(self, run, seconds):
        """So that `run` takes this long. It leaves every cost as cautious as at the start of a process."""
        self.seconds, self.lengths = 1e-12, []
        run()
        torch.vulkan.synchronize()
        self.seconds *= seconds / sum(self.lengths)
        for cost in runtime.context().pace.costs.values():
            cost.seconds = runtime.context().pace._cautious
        self.lengths, self.backlogs = [], []


@contextlib.contextmanager
def own_pace(kind):
    context, pace = runtime.context(), pacing.Pace(kind)

    def forget():
        context.synchronize()
        forget_plans()
        bound.shared_binding.cache_clear()
        context._queue.release()

    forget()
    with mock.patch.object(context, "pace", pace), mock.patch.object(context._queue, "_pace", pace):
        yield
        forget()


@pytest.fixture
def device(monkeypatch):
    """It counts as a slow one, with one compute unit, and starts from a rate that suits this file's small work."""
    simulated = Simulated(queue.lib)
    monkeypatch.setitem(pacing._CAUTIOUS_RATES, "simulated", 5e7)
    monkeypatch.setattr(runtime.context().stream, "_compute_units", 1)
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        torch.vulkan.synchronize()
        for module in (queue, commands):
            patch.setattr(module, "lib", simulated)
        for module in (queue, pacing):
            patch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: simulated.now))
        patch.setattr(commands, "_dispatch", simulated.dispatch)
        with own_pace("simulated"):
            yield simulated


class Chain(nn.Module):
    """Its values stay small whole numbers, so they are exact."""

    def __init__(self, length):
        super().__init__()
        self.length, self.weight = length, nn.Parameter(torch.eye(32).roll(1, 0))

    def forward(self, x):
        for _ in range(self.length):
            x = x @ self.weight
        return x


def eager_work():
    model, x = Chain(120), whole(1024, 32)
    expected = model(x)
    model, x = model.to(DEVICE), x.to(DEVICE)
    return lambda: model(x), expected


def replay():
    model, x = Chain(120), whole(1024, 32)
    expected, x = model(x), x.to(DEVICE)
    compiled = torch_vkops.compile(model.to(DEVICE), (x,))
    return lambda: compiled(x), expected


def huge_convolution():
    x, weight = whole(16, 8, 96, 96), whole(16, 8, 3, 3)
    ours = x.to(DEVICE), weight.to(DEVICE)
    return lambda: F.conv2d(*ours), F.conv2d(x, weight)


def assert_bounded(device, seconds):
    assert sum(device.lengths) == pytest.approx(seconds, rel=0.05)
    assert max(device.lengths) < 1.2 * pacing.SUBMIT_SECONDS
    assert max(device.backlogs) < 1.2 * pacing.QUEUE_SECONDS


every_kind = pytest.mark.parametrize("prepare", [eager_work, replay, huge_convolution])


@every_kind
def test_submits_and_the_queue_are_bounded_from_the_first_call(device, prepare):
    run, expected = prepare()
    device.slow_down(run, 4)
    start, result = device.now, run()
    assert 3.4 < device.now - start < 4, "the host waits for all but the end"
    assert torch.equal(result.cpu(), expected)
    assert_bounded(device, 4)
    assert len(device.lengths) < 150, "the cautious rate has been kept"


@pytest.mark.exhaustive
@every_kind
def test_a_device_that_slows_down_is_followed(device, prepare):
    run, expected = prepare()
    device.slow_down(run, 0.5)
    run().cpu()
    device.seconds *= 8
    run().cpu()
    device.lengths, device.backlogs = [], []
    assert torch.equal(run().cpu(), expected)
    assert_bounded(device, 4)


def test_a_host_that_is_held_up_does_not_take_the_device_for_faster(device):
    """As when another thread keeps the interpreter's lock."""
    run, expected = huge_convolution()
    device.slow_down(run, 4)
    stalls = itertools.cycle([0] * 7 + [0.096, 0, 0, 0.19])
    device.on_sleep = lambda: setattr(device, "now", device.now + next(stalls))
    assert torch.equal(run().cpu(), expected)
    assert_bounded(device, 4)


def test_a_small_model_on_a_fast_device_is_one_submit(device):
    run, expected = replay()
    device.slow_down(run, 0.01)
    run().cpu()
    assert len(device.lengths) > 1
    submits = runtime.context().stream.submits
    result = run()
    assert runtime.context().stream.submits == submits + 1 and torch.equal(result.cpu(), expected)


def test_parts_that_finish_at_once_still_lower_the_estimate(device):
    x = whole(1024, 32).to(DEVICE)
    compiled = torch_vkops.compile(Chain(4).to(DEVICE), (x,))
    device.slow_down(lambda: compiled(x), 3e-4)
    runtime.context()._queue.release()  # so that each part needs a new command buffer, and polls for one
    compiled(x).cpu()
    device.lengths = []
    result = compiled(x)
    assert len(device.lengths) == 1 and torch.equal(result.cpu(), Chain(4)(x.cpu()))


def test_timing_is_bounded_too(device):
    run, _ = huge_convolution()
    device.slow_down(run, 2)
    runtime.context().time_us([run], 2)
    assert_bounded(device, 4)


@every_kind
def test_ctrl_c_ends_the_wait_for_room_and_loses_nothing(device, prepare):
    run, expected = prepare()
    device.slow_down(run, 4)
    count, device.on_sleep = torch.zeros(1).to(DEVICE), mock.Mock(side_effect=[None, KeyboardInterrupt])
    start = device.now
    with pytest.raises(KeyboardInterrupt):
        count.add_(1)
        run()
    assert device.now - start < 0.5
    device.on_sleep = lambda: None
    assert torch.equal(run().cpu(), expected) and count.item() == 1
    assert max(device.lengths) < 1.2 * pacing.SUBMIT_SECONDS


@pytest.mark.exhaustive
def test_every_shader_gives_the_same_in_parts():
    every, stream = cases.every(), runtime.context().stream
    with in_smallest_parts():
        submits = stream.submits
        assert {case.title: fault for case in every if (fault := case.compare()[1])} == {}
    assert stream.submits - submits > 3 * len(every)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_parts_of_a_large_grid_cover_it_once(rows):
    rest = commands.Launcher(None, None, bytes, (65535, rows), ((commands.Cost(1), 600),), divisible=True)
    parts = []
    while halves := rest.split(0.3, 5000):
        parts.append(halves[0])
        rest = halves[1]
    parts.append(rest)
    (width,) = {part.groups[0] for part in parts}
    covered = [row for part in parts for row in range(part.first_row, part.first_row + part.groups[1])]
    assert covered == list(range(len(covered))) and len(covered) <= 65535 and len(parts) > 5
    assert 0 <= len(covered) * width - 65535 * rows < width
    assert sum(part.load[0][1] for part in parts) == pytest.approx(600)


def test_a_reset_that_only_a_wait_reports_is_noticed_before_a_read(monkeypatch):
    """Mesa's drivers signal everything after a reset, and tell a poll nothing."""
    context, total = runtime.context(), torch.ones(4, device=DEVICE).sum()
    context.stream.flush()
    queue.lib.vkQueueWaitIdle(context._queue._queue)
    for name in ("_refusal", "_context"):
        monkeypatch.setattr(runtime, name, getattr(runtime, name))
    with injection.library() as library:
        library.answer = lambda name, _: injection.LOST if name == "vkWaitSemaphores" else None
        with pytest.raises(torch_vkops.VulkanError, match="device is lost"):
            total.item()
