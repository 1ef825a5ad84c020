"""Eager calls are queued while background threads create their pipelines, and only a submit waits for those."""

import contextlib
import itertools
import threading
import time
from unittest import mock

import injection
import isolation
import pytest
import torch
import torch.nn.functional as F
from custom.own import define
from support import DEVICE, forget_plans, in_smallest_parts
from test_interrupts import assert_sound, interrupt, strike_everywhere
from torch import nn

import torch_vkops
from torch_vkops import runtime
from torch_vkops.execution import bound, planning
from torch_vkops.runtime import pipelines, stream

_THREADS = 64
_REFUSED = -3  # VK_ERROR_INITIALIZATION_FAILED


class Gate:
    """Keeps each pipeline from being created until the host waits for one, or `open` is set."""

    def __init__(self, own):
        self.open, self.waits, self._own = threading.Event(), 0, own
        self.in_flight = 0  # how many had been started at the first wait
        self._create, self._finish = own._create, own._finish
        own._create, own._finish = self.create, self.finish

    def create(self, recipe):
        assert threading.current_thread().name != runtime.BACKGROUND_THREAD or self.open.wait(60)
        return self._create(recipe)

    def finish(self, pipeline):
        if not self.open.is_set():
            self.until_started()
            self.in_flight = len(self._own._started)
        self.waits += 1
        self.open.set()
        return self._finish(pipeline)

    def until_started(self):
        deadline = time.monotonic() + 60
        while self._own._queued.copy().keys() - self._own._started.copy().keys():
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def drain(self):
        self.open.set()
        for thread in self._own._threads:
            if thread.is_alive():
                thread.join()


@pytest.fixture
def gate(monkeypatch):
    """Gives the device an empty set of pipelines that runs ahead, even on a software driver."""

    def forget():
        context.synchronize()
        forget_plans()
        bound.shared_binding.cache_clear()
        bound._alive.clear()

    context = runtime.context()
    monkeypatch.setenv("VKOPS_RUN_AHEAD", "1")
    own = pipelines.Pipelines(context._device, context.adapter, context.stream, runtime.instance().raise_reports)
    forget()
    monkeypatch.setattr(pipelines, "_THREADS", _THREADS)
    monkeypatch.setattr(planning, "_prepares_early", lambda _: False)
    monkeypatch.setattr(context, "pipelines", own)
    yield (made := Gate(own))
    made.drain()
    forget()


@pytest.fixture
def x():
    return torch.arange(64.0).to(DEVICE)


def submits():
    return runtime.context().stream.submits


def refusing(library, result, times=10**9):
    calls = itertools.count()
    library.answer = lambda name, _: result if name == "vkCreateComputePipelines" and next(calls) < times else None


class Model(nn.Module):
    """Makes more calls than a batch takes. It packs weights, uploads on the way, and has a call that can fail."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))

    def forward(self, x):
        x = self.stem(x).mean((2, 3))
        for _ in range(100):
            x = (x + torch.ones(8).to(x.device)).tanh()
        return self.head(x)[torch.tensor([1, 0]).to(x.device)].softmax(1)


@torch.no_grad()
@pytest.mark.parametrize("staged", [False, True], ids=["direct", "staged"])
def test_a_models_first_call_has_all_its_pipelines_in_flight_at_once(gate, staged):
    model, x = Model(), torch.randn(2, 4, 8, 8)
    expected = model(x)
    with injection.own_memory(staged):
        model, x = model.to(DEVICE), x.to(DEVICE)
        before, result = submits(), model(x)
        assert submits() == before and not gate.waits
        first = result.cpu()
        assert gate.in_flight == runtime.context().pipelines._made >= 10
        torch.testing.assert_close(first, expected)
        before, result = submits(), model(x)
        assert submits() > before and torch.equal(result.cpu(), first)


def test_a_large_upload_does_not_wait_for_pipelines(x, gate):
    large = torch.randn(1 << 19)
    with injection.own_memory(staged=True):
        negated, uploaded = x.neg(), large.to(DEVICE)
        assert not gate.waits
        assert torch.equal(uploaded.cpu(), large) and negated.tolist() == [-i for i in range(64)]


def test_an_upload_comes_after_the_calls_that_are_held_back(x, gate):
    negated = x.neg()
    x.copy_(torch.ones(64))
    assert not gate.waits
    assert x.tolist() == [1] * 64 and negated.tolist() == [-i for i in range(64)]


@pytest.mark.parametrize("limit", ["_AHEAD_OPERATIONS", "_AHEAD_SECONDS"])
def test_what_is_held_back_is_bounded(x, gate, monkeypatch, limit):
    own, calls = runtime.context().stream, 1
    x.add_(1)
    monkeypatch.setattr(stream, limit, own._operations + 199 if limit == "_AHEAD_OPERATIONS" else 199.5 * own._seconds)
    while not gate.waits and calls < 1000:
        x.add_(1)
        calls += 1
    assert calls == 200 and x.tolist() == [i + 200 for i in range(64)]


def test_a_batch_that_was_held_back_goes_with_the_first_call_after_its_pipelines(x, gate):
    before = submits()
    for _ in range(200):
        x.add_(1)
    gate.drain()
    assert submits() == before
    x.add_(1)
    assert submits() > before and not gate.waits


def test_a_batch_that_was_held_back_is_cut_into_short_submits(gate):
    x = torch.zeros(1 << 18).to(DEVICE)
    with in_smallest_parts():
        before = submits()
        x.add_(1).neg_()
        assert submits() == before
        assert torch.equal(x.cpu(), torch.full((1 << 18,), -1.0)) and submits() - before > 2


def test_polling_alone_sees_an_event_complete(x, gate):
    x.neg_()
    (event := torch.Event(DEVICE)).record()
    deadline = time.monotonic() + 60
    while not event.query():
        assert time.monotonic() < deadline
    assert gate.waits == 1


@pytest.mark.parametrize("kind", ["profile", "own shader", "switched off"])
def test_some_calls_create_their_pipelines_before_they_return(x, gate, kind):
    own = runtime.context().pipelines
    own.runs_ahead = kind != "switched off"
    with torch_vkops.profile() if kind == "profile" else contextlib.nullcontext():
        result = define()(x) if kind == "own shader" else x * 2
        assert [pipeline.handle is not None for pipeline in own._kept.values()] == [True]
    assert result.tolist() == [2 * i for i in range(64)] and not gate.waits


def test_only_a_software_driver_waits_by_default(monkeypatch):
    monkeypatch.delenv("VKOPS_RUN_AHEAD", raising=False)
    context = runtime.context()
    own = pipelines.Pipelines(context._device, context.adapter, context.stream, runtime.instance().raise_reports)
    assert own.runs_ahead != context.limits.software


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (_REFUSED, torch_vkops.VulkanError, r"shader \w+.*VK_ERROR_INITIALIZATION_FAILED.*VKOPS_RUN_AHEAD=0"),
        (injection.NO_HOST_MEMORY, torch.OutOfMemoryError, "vkCreateComputePipelines.*OUT_OF_HOST_MEMORY"),
    ],
    ids=["refused", "out of memory"],
)
def test_a_failure_is_raised_at_every_wait_and_loses_no_work(x, gate, result, error, message):
    with injection.own_memory(staged=False), injection.library() as library:
        x.add_(1)
        gate.drain()
        refusing(library, result)
        sums = x.cumsum(0)
        x.add_(1)
        for wait in (torch.vulkan.synchronize, sums.cpu, x.cpu):
            with pytest.raises(error, match=message):
                wait()
        refusing(library, result, 0)
        assert x.tolist() == [i + 2 for i in range(64)]
        assert sums.tolist() == list(itertools.accumulate(range(1, 65)))


def test_a_compile_that_the_driver_refuses_leaves_the_device_usable(x, gate, monkeypatch):
    """Only the folding of constants is queued ahead of its pipelines, and not the model."""

    def create(recipe):
        if b"TILE_M" in recipe.code:
            raise torch_vkops.VulkanError("this tile is refused")
        return gate.create(recipe)

    gate.open.set()
    monkeypatch.setattr(runtime.context().pipelines, "_create", create)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).eval()
    with torch.no_grad(), pytest.raises(torch_vkops.VulkanError, match=r"^this tile is refused"):
        torch_vkops.compile(model, torch.randn(1, 8, 9, 9))
    assert (x + 1).tolist() == [i + 1 for i in range(64)]


def test_memory_is_freed_for_a_pipeline_that_failed_in_the_background(x, gate):
    with injection.own_memory(staged=False), injection.library() as library:
        refusing(library, injection.NO_DEVICE_MEMORY, 2)
        x.add_(1)
        gate.drain()
        assert x.tolist() == [i + 1 for i in range(64)]


def test_ctrl_c_ends_the_wait_for_a_pipeline_and_the_work_runs_once(x, gate):
    x.add_(1)
    gate.until_started()
    interrupting = mock.patch.object(pipelines, "time", wraps=time, sleep=mock.Mock(side_effect=KeyboardInterrupt))
    with mock.patch.object(gate.open, "set"), interrupting, pytest.raises(KeyboardInterrupt):
        x.cpu()
    assert x.add_(1).tolist() == [i + 2 for i in range(64)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("intruder", ["ctrl-c", "operator"])
def test_a_first_call_may_be_interrupted_anywhere(x, gate, intruder):
    own, turns = runtime.context().pipelines, itertools.count()
    gate.open.set()

    def run():
        forget_plans()
        own._alive.clear()
        turn = next(turns)
        return (x + turn).neg().tolist() == [-i - turn for i in range(64)]

    def intrude():
        assert x.neg().tolist() == [-i for i in range(64)]

    assert run()
    for place, result in strike_everywhere(run, interrupt if intruder == "ctrl-c" else intrude, lines=False):
        assert result is (None if intruder == "ctrl-c" else True), place
        assert_sound(place)
        assert run(), place


def test_a_background_thread_that_is_stuck_is_overtaken(x, gate, monkeypatch):
    """As it is if a finalizer runs an operator in it, while the thread that waits for it holds the lock."""
    monkeypatch.setattr(pipelines, "_PATIENCE_SECONDS", 0.01)
    with mock.patch.object(gate.open, "set"):
        assert x.neg().tolist() == [-i for i in range(64)]
    (pipeline,) = runtime.context().pipelines._kept.values()
    handle = pipeline.handle
    gate.drain()
    assert gate.in_flight == 1 and pipeline.handle is handle


def test_pipelines_are_created_where_no_thread_can_be_started(x, gate, monkeypatch):
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        result = x.neg().cumsum(0)
    monkeypatch.setattr(gate, "until_started", lambda: None)
    assert result.tolist() == list(itertools.accumulate(range(0, -64, -1)))


def test_pipelines_that_are_evicted_before_they_exist_still_run(x, gate):
    runtime.context().pipelines._most = 2
    functions = torch.neg, torch.floor, torch.relu, torch.sign, F.hardtanh
    results = [function(x) for function in functions]
    assert len(runtime.context().pipelines._kept) <= 2 and not gate.waits
    assert all(torch.equal(r.cpu(), function(x.cpu())) for r, function in zip(results, functions, strict=True))


def test_a_needed_pipeline_goes_before_those_that_may_be_needed(gate, monkeypatch):
    own, order = runtime.context().pipelines, []
    first, early, needed = (pipelines.Recipe(b"", (), number) for number in range(3))
    monkeypatch.setattr(pipelines, "_THREADS", 1)
    monkeypatch.setattr(pipelines, "_EARLY_THREADS", 1)
    monkeypatch.setattr(gate, "_create", order.append)
    own.request([first])
    own.prepare_in_background({early: 0})
    own.request([needed])
    gate.drain()
    assert order == [first, needed, early]


def test_a_process_may_exit_with_calls_held_back_and_its_exit_handlers_get_results():
    script = """
import atexit, time
atexit.register(lambda: print((y + y).tolist()))  # runs after the device's own handler
import torch, torch_vkops
from torch_vkops import runtime
from torch_vkops.runtime import pipelines

def create(self, recipe, create=pipelines.Pipelines._create):
    while not runtime._shutting_down:
        time.sleep(0.001)
    return create(self, recipe)

pipelines.Pipelines._create, pipelines._THREADS = create, 1
y = torch.arange(3.0).to(torch_vkops.device()).neg().cumsum(0)
"""
    done = isolation.python("-c", script, VKOPS_DEVICE=torch.vulkan.get_device_name(), VKOPS_RUN_AHEAD=1)
    assert (done.stdout, done.stderr) == ("[0.0, -2.0, -6.0]\n", "")
