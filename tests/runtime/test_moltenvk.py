"""MoltenVK's late timestamps and its race in the pipeline cache, simulated on the real device."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import injection
import pytest
import torch
from support import DEVICE
from vulkan import VK_NOT_READY

import torch_vkops
from torch_vkops import runtime
from torch_vkops.runtime import families, pipelines, timestamps
from torch_vkops.runtime.adapters import Recipe
from torch_vkops.shaders import catalog


@pytest.fixture
def library():
    with injection.library() as proxy:
        yield proxy


def not_ready(library, answers):
    library.answer = lambda name, _: next(answers) if name == "vkGetQueryPoolResults" else None


def profiled(run):
    with torch_vkops.profile() as profile:
        run()
    return sum(launch.device_us for launch in profile.kernels)


def between_events(run):
    start, end = (torch.Event(DEVICE, enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def as_the_tuner_does(run):
    return runtime.context().time_us([run], 1)[0]


@pytest.mark.parametrize("timed", [profiled, between_events, as_the_tuner_does])
def test_late_timestamps_are_waited_for(library, timed):
    not_ready(library, itertools.cycle([VK_NOT_READY, VK_NOT_READY, None]))
    assert timed(torch.ones(1 << 16, device=DEVICE).neg) > 0


def test_timestamps_that_never_come_are_an_error(library, monkeypatch):
    monkeypatch.setattr(timestamps, "_LATE_SECONDS", 0.01)
    not_ready(library, itertools.repeat(VK_NOT_READY))
    with pytest.raises(torch_vkops.VulkanError, match="does not return its timestamps"):
        as_the_tuner_does(lambda: None)


def test_a_timestamp_that_ctrl_c_prevented_is_not_waited_for(library):
    not_ready(library, itertools.repeat(VK_NOT_READY))
    with mock.patch.object(timestamps, "write", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        as_the_tuner_does(lambda: None)


@pytest.mark.parametrize(("driver_id", "cached"), [(families.MOLTENVK, 2), (1, 3)], ids=["moltenvk", "other"])
def test_threads_share_moltenvks_cache_only_for_different_shaders(library, driver_id, cached):
    context, together, caches = runtime.context(), threading.Barrier(3, timeout=60), []
    adapter = replace(context.adapter, driver_id=driver_id)
    own = pipelines.Pipelines(context._device, adapter, context.stream, runtime.instance().raise_reports)
    copy, other = (catalog.shader(name, context.limits).code for name in ("copy", "gemv"))
    recipes = [Recipe(code, ((999, value),), 0) for value, code in enumerate([copy, copy, other, copy])]

    def answer(name, arguments):
        if name == "vkCreateComputePipelines":
            caches.append(bool(arguments[1]))
            if len(caches) <= together.parties:
                together.wait()

    def create(recipe):
        own.prepare([recipe])
        return own.get(recipe).handle

    library.answer = answer
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(create, recipes[:3]))
    assert sum(caches) == cached
    assert create(recipes[3]) and caches[3]
