"""Pipelines are bounded in number, and none is destroyed while anything can still run it."""

import gc
from unittest import mock

import pytest
import torch
from support import DEVICE, forget_plans
from vulkan import ffi, lib

import torch_vkops
from torch_vkops import runtime
from torch_vkops.execution import bound, calls
from torch_vkops.runtime import pipelines, queue

_MOST = 4
_FUNCTIONS = (torch.neg, torch.abs, torch.floor, torch.ceil, torch.trunc, torch.round, torch.relu, torch.sign)


@pytest.fixture
def destroyed(monkeypatch):
    """Gives the device a small set of pipelines of its own. The mock counts those that are destroyed."""
    context, destroy = runtime.context(), mock.Mock(wraps=lib.vkDestroyPipeline)
    small = pipelines.Pipelines(context._device, context.adapter, context.stream, runtime.instance().raise_reports)
    small._most = _MOST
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
    its_own = {int(ffi.cast("uintptr_t", handle)) for handle in runtime.context().pipelines._alive.values()}
    assert churn(torch.float32)()
    monkeypatch.setattr(runtime.context().stream, "held", True)
    result = fast(ours)
    del fast
    gc.collect()
    churn(torch.float32, wait=False)
    assert its_own and its_own.isdisjoint(int(ffi.cast("uintptr_t", c.args[1])) for c in destroyed.call_args_list)
    torch.testing.assert_close(result.cpu(), Model()(theirs))
