"""Events and streams wait and time as CUDA's do."""

import contextlib
import time
from unittest import mock

import pytest
import torch
from device_checks import DEVICE

from torch_vkops import runtime
from torch_vkops.runtime import queue

both = pytest.mark.parametrize(
    "event", [torch.vulkan.Event, lambda **options: torch.Event(DEVICE.type, **options)], ids=["ours", "torch's"]
)


@contextlib.contextmanager
def stalled():
    """Inside, new work seems unfinished until the host sleeps on it. Yields a list that gets those waits."""
    torch.vulkan.synchronize()
    real, waits, finished = queue.lib, [], runtime.context().stream.submitted

    def poll(device, semaphore, counter):
        result = real.vkGetSemaphoreCounterValue(device, semaphore, counter)
        counter[0] = counter[0] if waits else finished
        return result

    def wait(*arguments):
        waits.append(arguments)
        return real.vkWaitSemaphores(*arguments)

    library = mock.Mock(wraps=real, vkGetSemaphoreCounterValue=poll, vkWaitSemaphores=wait)
    with mock.patch.object(queue, "lib", library):
        yield waits


@both
def test_an_event_passes_when_the_work_before_it_has_finished(event):
    done = event()
    assert done.query() and isinstance(done, torch.Event)
    with stalled() as waits:
        torch.ones(4, device=DEVICE)
        done.record()
        done.wait()
        assert not done.query() and not waits
        done.synchronize()
        assert waits and done.query()


@both
def test_an_event_passes_with_no_help(event):
    torch.ones(4, device=DEVICE).cumsum(0)
    (done := event()).record()
    deadline = time.monotonic() + 60
    while not done.query():
        assert time.monotonic() < deadline


@pytest.mark.parametrize("stream", [torch.vulkan.Stream, torch.vulkan.current_stream, lambda: torch.Stream(DEVICE)])
def test_every_stream_is_the_one_queue(stream):
    own = stream()
    with stalled() as waits, torch.vulkan.stream(own):
        torch.ones(4, device=DEVICE).record_stream(own)
        done = own.record_event()
        own.wait_event(done)
        own.wait_stream(stream())
        assert not own.query() and not done.query() and not waits
        own.synchronize()
        assert waits and own.query() and done.query()


@both
@pytest.mark.parametrize("has_clock", [True, False])
def test_elapsed_time_is_in_milliseconds(event, has_clock, monkeypatch):
    if not has_clock:
        monkeypatch.setattr(runtime.context().events, "_ticks", 1)
    start, end = event(enable_timing=True), event(enable_timing=True)
    for _ in range(3):  # the later turns reuse the timestamps' pools
        before = time.perf_counter()
        start.record()
        start.synchronize()
        time.sleep(0.05)
        end.record()
        end.synchronize()
        assert 45 < start.elapsed_time(end) == -end.elapsed_time(start) < 1.1e3 * (time.perf_counter() - before)


@both
def test_misuse_is_refused(event):
    start, end, untimed = event(enable_timing=True), event(enable_timing=True), event()
    start.record()
    untimed.record()
    with pytest.raises(ValueError, match="must be recorded"):
        start.elapsed_time(end)
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(untimed)
    with pytest.raises(ValueError, match="but got cpu"):
        start.record(torch.Stream("cpu"))
    with stalled():
        end.record()
        with pytest.raises(RuntimeError, match="must be completed"):
            start.elapsed_time(end)


def test_other_devices_keep_their_own():
    stream = torch.Stream("cpu")
    with stalled() as waits:
        torch.ones(4, device=DEVICE)
        assert stream.query() and torch.Event("cpu").query()
        stream.synchronize()
        assert not waits
