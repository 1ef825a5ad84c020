"""Pipelines are bounded in number, and none is destroyed while anything can still run it."""

import gc
import threading
import time
from unittest import mock

import isolation
import pytest
import torch
from support import DEVICE, forget_plans
from vulkan import ffi, lib

import torch_vkops
from torch_vkops import runtime
from torch_vkops.errors import VulkanError
from torch_vkops.execution import bound, calls, planning
from torch_vkops.runtime import pipelines, queue
from torch_vkops.runtime.adapters import Recipe
from torch_vkops.torch_device.patches import autograd

_MOST = 4
_FUNCTIONS = (torch.neg, torch.abs, torch.floor, torch.ceil, torch.trunc, torch.round, torch.relu, torch.sign)


@pytest.fixture
def destroyed(monkeypatch):
    """Gives the device a small set of pipelines of its own. The mock counts those that are destroyed."""
    context, destroy = runtime.context(), mock.Mock(wraps=lib.vkDestroyPipeline)
    small = pipelines.Pipelines(context._device, context.adapter, context.stream, runtime.instance().raise_reports)
    small._most, small.runs_ahead = _MOST, False
    monkeypatch.setattr(small, "_owning", lambda handle, _, owning=small._owning: owning(handle, destroy))
    monkeypatch.setattr(context, "pipelines", small)
    forget_plans()
    yield destroy
    forget_plans()
    bound.shared_binding.cache_clear()


def churn(dtype, wait=True):
    """Makes a pipeline for each function, and returns a check of the results."""
    theirs = (4 * torch.randn(64)).to(dtype)
    ours, results = theirs.to(DEVICE), []
    for function in _FUNCTIONS:
        results.append(function(ours))
        if wait:
            torch.vulkan.synchronize()
    return lambda: all(torch.equal(r.cpu(), function(theirs)) for r, function in zip(results, _FUNCTIONS, strict=True))


def test_pipelines_are_destroyed_and_made_again(destroyed, monkeypatch):
    monkeypatch.setattr(queue, "_BATCHES_KEPT", 1)
    monkeypatch.setattr(runtime.context().stream._queue, "_kept", type(runtime.context().stream._queue._kept)())
    for _ in range(2):
        assert churn(torch.float32)()
    made = runtime.context().pipelines._made
    assert made > len(_FUNCTIONS) and made - destroyed.call_count <= 2 * _MOST


def test_a_working_set_that_fits_is_not_made_again(destroyed):
    assert churn(torch.float32)()
    x, counts = torch.ones(64).to(DEVICE, torch.half), []
    for _ in range(4):
        for function in _FUNCTIONS[:_MOST]:
            function(x)
        counts.append(runtime.context().pipelines._made)
    assert counts[-1] == counts[-2]


def test_an_eviction_drops_only_the_calls_that_used_those_pipelines(destroyed):
    x = torch.ones(64).to(DEVICE)
    for function in _FUNCTIONS[: _MOST + 1]:
        function(x)
    with mock.patch.object(calls, "capture_call", wraps=calls.capture_call) as capture:
        _FUNCTIONS[_MOST - 1](x)
        assert not capture.called
        _FUNCTIONS[0](x)
        assert capture.called


def test_none_is_destroyed_before_its_batch_has_run(destroyed, monkeypatch):
    stream = runtime.context().stream
    monkeypatch.setattr(stream, "held", True)
    are_right = churn(torch.float32, wait=False)
    assert not destroyed.called
    assert are_right()


@torch.no_grad()
def test_a_compiled_model_keeps_its_pipelines_until_its_last_call_has_run(destroyed, monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1).softmax(1).cumsum(0).sum(1)

    theirs = torch.randn(4, 8)
    ours = theirs.to(DEVICE)
    fast = torch_vkops.compile(Model(), (ours,))
    its_own = {int(ffi.cast("uintptr_t", each.handle)) for each in runtime.context().pipelines._alive.values()}
    assert churn(torch.float32)()
    monkeypatch.setattr(runtime.context().stream, "held", True)
    result = fast(ours)
    del fast
    gc.collect()
    churn(torch.float32, wait=False)
    assert its_own and its_own.isdisjoint(int(ffi.cast("uintptr_t", c.args[1])) for c in destroyed.call_args_list)
    torch.testing.assert_close(result.cpu(), Model()(theirs))


@pytest.fixture
def creators(destroyed, monkeypatch):
    """Has series prepared in the background. The list says, for each new pipeline, whether a call created it."""
    own, in_call = runtime.context().pipelines, []

    def create(recipe, create=own._create):
        in_call.append(threading.current_thread() not in own._threads)
        return create(recipe)

    monkeypatch.setattr(own, "_create", create)
    monkeypatch.setattr(planning, "_prepares_early", lambda _: True)
    monkeypatch.setattr(planning, "_first_lengths", {})
    yield in_call
    finish_background()


def finish_background():
    for thread in runtime.context().pipelines._threads:
        thread.join()


def test_a_second_length_has_the_other_pipelines_created_in_the_background(creators):
    own = runtime.context().pipelines
    for length in (5, 5):
        torch.ones(length).to(DEVICE).neg()
        forget_plans()
    assert not own._threads
    kept = list(own._kept)
    torch.ones(6).to(DEVICE).neg()
    finish_background()
    assert list(own._kept) == kept
    x = torch.randn(5000)
    assert torch.equal(x.to(DEVICE).neg().cpu(), -x)
    assert creators == [True, False]


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_waits_for_a_pipeline_in_progress_and_creates_one_that_failed(destroyed, monkeypatch, fails):
    own, recipe = runtime.context().pipelines, Recipe(b"", (), 0)
    started, waiting = threading.Event(), threading.Event()

    def create(_):
        if not started.is_set():
            started.set()
            assert waiting.wait(60)
            if fails:
                raise VulkanError("the driver refuses")
        return mock.Mock()

    monkeypatch.setattr(own, "_create", created := mock.Mock(wraps=create))
    own.prepare_in_background({recipe: 0})
    assert started.wait(60)
    with mock.patch.object(pipelines, "time", wraps=time, sleep=lambda _: waiting.set() or time.sleep(0.001)):
        own.prepare([recipe])
    assert own.get(recipe).handle and waiting.is_set()
    assert created.call_count == 1 + fails


def test_a_background_thread_does_not_keep_the_device_from_being_hidden_from_autograd(monkeypatch):
    threads = [threading.main_thread(), threading.Thread(name=runtime.BACKGROUND_THREAD)]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    monkeypatch.setattr(autograd.internals, "other_accelerator", lambda: None)
    monkeypatch.setattr(autograd, "_has_device_threads", None)
    monkeypatch.setattr(autograd.registration, "guard_hidden", hidden := mock.MagicMock())
    monkeypatch.setattr(autograd, "_autograd", mock.Mock())
    runtime.context()
    autograd._start_engine()
    assert hidden.call_count == 1


def test_an_exit_waits_for_the_pipeline_in_progress_and_drops_the_rest():
    script = """
import threading, time, torch_vkops
from torch_vkops import runtime
from torch_vkops.runtime import pipelines
from torch_vkops.runtime.adapters import Recipe

started = threading.Event()

def create(self, recipe):
    started.set()
    while not runtime._shutting_down:
        time.sleep(0.001)
    time.sleep(0.05)
    print("created", recipe.subgroup_size)
    return started

pipelines.Pipelines._create, pipelines._EARLY_THREADS = create, 1
runtime.context().pipelines.prepare_in_background({Recipe(b"", (), order): order for order in (3, 1, 2)})
started.wait()
"""
    done = isolation.python("-c", script, VKOPS_DEVICE=torch.vulkan.get_device_name())
    assert (done.stdout, done.stderr) == ("created 1\n", "")
