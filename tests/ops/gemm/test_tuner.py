"""`torch.vulkan.benchmark`."""

import io
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import DEVICE, forget_plans, planning_with, random

from ops.epilogues import fused
from ops.oracles import assert_right, check, matmul
from ops.samples import channels_last
from torch_vkops import runtime
from torch_vkops.execution import autotune
from torch_vkops.execution.bound import BoundPlan
from torch_vkops.ops.gemm import ranking
from torch_vkops.runtime import disk, warmup

_CANDIDATES = 3  # test_gemm_core.py covers all the others


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Turns the tuner on, with an empty cache. The mock counts the times that the device is asked to time work."""
    context, ranked = runtime.context(), ranking.ranked
    monkeypatch.setenv("VKOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.vulkan, "benchmark", True)
    monkeypatch.setattr(autotune, "_steady_us", 0.0)
    monkeypatch.setattr(warmup, "_PATIENCE_SECONDS", 0.01)
    with (
        planning_with(ranking, "ranked", lambda *args: ranked(*args)[:_CANDIDATES]),
        mock.patch.object(context, "time_us", wraps=context.time_us) as spy,
    ):
        yield spy


def multiply(rows=40):
    """Returns the result's bytes, which tell apart plans that add in different orders."""
    torch.manual_seed(0)
    return check("_matmul", random(rows, 512), random(512, 24)).numpy().tobytes()


def test_off_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("VKOPS_CACHE_DIR", str(tmp_path))
    assert torch.vulkan.benchmark is False
    forget_plans()
    with mock.patch.object(runtime.context(), "time_us") as timings:
        multiply()
    assert not timings.called
    assert not list(tmp_path.glob("tuning-*"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_tuned_results_are_right(timings, dtype):
    x, w, bias = (random(*shape, dtype=dtype) for shape in ((2, 32, 7, 7), (24, 32, 3, 3), (24,)))
    for name, args in (("conv2d", (channels_last(x), w, bias)), ("_matmul", (w.view(1, -1)[:, :288], w.flatten(1).T))):
        timings.reset_mock()
        check(name, *args, **fused(dtype, None, "relu") if name == "_matmul" else {"activation": "relu"})
        assert timings.called


def test_a_gpu_is_warmed_up_and_keeps_no_memory_for_that(timings, monkeypatch):
    context, before = runtime.context(), torch.vulkan.memory_allocated()
    monkeypatch.setattr(context, "limits", replace(context.limits, software=False))
    with mock.patch.object(warmup, "warm_up", wraps=warmup.warm_up) as warm_up:
        multiply(rows=48)
        multiply()
    assert [call.args[2] > 0 for call in warm_up.call_args_list] == [False, True]
    for spy in (timings, warm_up):
        spy.reset_mock()  # their arguments hold buffers
    assert torch.vulkan.memory_allocated() <= before


def test_tuning_adds_a_residual_once(timings):
    a, b, residual = random(40, 512), random(512, 24), random(40, 24)
    target = residual.to(DEVICE)
    torch.addmm(target, a.to(DEVICE), b.to(DEVICE), out=target)
    assert timings.called
    assert_right(target, matmul, a, b, **fused(a.dtype, residual))


@pytest.mark.parametrize("winner", range(_CANDIDATES))
def test_the_fastest_candidate_is_chosen_and_remembered(timings, winner, monkeypatch):
    class Timed(BoundPlan):
        def __init__(self, plan):
            super().__init__(plan)
            self.plan = plan

    candidates, choices, fastest = [], [], autotune.fastest

    def spy(title, plans, places):
        candidates[:] = plans
        choices.append(fastest(title, plans, places))
        return choices[-1]

    monkeypatch.setattr(autotune, "BoundPlan", Timed)
    monkeypatch.setattr(autotune, "fastest", spy)
    monkeypatch.setattr(autotune, "_warm_up", lambda load: None)  # on a GPU it times something that is no candidate
    timings.side_effect = lambda runs, _: [1 if run.func.__self__.plan is candidates[winner] else 2 for run in runs]
    for _ in range(2):
        multiply()
        forget_plans()
    assert choices == [candidates[winner]] * 2


def test_a_choice_is_kept_on_disk_and_not_timed_again(timings, tmp_path):
    first = multiply()
    assert timings.called
    assert len(list(tmp_path.glob("tuning-*"))) == 1
    multiply(rows=48)
    timings.reset_mock()
    forget_plans()
    assert multiply() == first
    multiply(rows=48)
    assert not timings.called


def test_choices_belong_to_one_build_of_the_shaders(timings, monkeypatch):
    multiply()
    timings.reset_mock()
    forget_plans()
    monkeypatch.setattr(autotune.catalog, "fingerprint", lambda: "another")
    multiply()
    assert timings.called


def test_a_shape_seen_untuned_is_still_tuned_later(timings, monkeypatch):
    for benchmark in (False, True):
        monkeypatch.setattr(torch.vulkan, "benchmark", benchmark)
        multiply()
        assert timings.called == benchmark


def test_an_operator_without_candidates_is_not_timed(timings):
    check("prepack_depthwise_weight", random(6, 1, 3, 5))
    assert not timings.called


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-3], lambda data: data[:-2] + b"9}"], ids=["empty", "cut", "altered"]
)
def test_a_damaged_cache_is_replaced(timings, tmp_path, damage):
    multiply()
    (path,) = tmp_path.glob("tuning-*")
    path.write_bytes(damage(path.read_bytes()))
    for timed in (True, False):
        timings.reset_mock()
        forget_plans()
        multiply()
        assert timings.called == timed


@pytest.mark.parametrize(
    "text", ["[1]", '{"KEY": 3}', '{"KEY": -1}', '{"KEY": "0"}', "\xff", "[" * 9999], ids=lambda t: ascii(t[:12])
)
def test_wrong_content_with_a_right_checksum_is_replaced(timings, tmp_path, text):
    multiply()
    (path,) = tmp_path.glob("tuning-*")
    (key,) = json.loads(disk.read(path))
    disk.write(path, text.replace("KEY", key).encode("latin-1"))
    timings.reset_mock()
    forget_plans()
    multiply()
    assert timings.called
    assert json.loads(disk.read(path))[key] in range(_CANDIDATES)


def test_writers_at_once_lose_no_choice(tmp_path, monkeypatch):
    """Threads stand for processes: only the lock file is between them."""
    path, write = tmp_path / "tuning.bin", disk.write
    monkeypatch.setattr(disk, "write", lambda *args: time.sleep(0.02) or write(*args))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: autotune._remember(path, str(index), index), range(8)))
    assert json.loads(disk.read(path)) == {str(index): index for index in range(8)}


def test_the_oldest_choices_make_way(tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "_CHOICES_KEPT", 2)
    for key in "abc":
        autotune._remember(tmp_path / "tuning.bin", key, 0)
    assert json.loads(disk.read(tmp_path / "tuning.bin")) == {"b": 0, "c": 0}


def test_a_cache_that_cannot_be_written_costs_only_time(timings, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike permissions, this also stops root
    monkeypatch.setenv("VKOPS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    for timed in (True, False):
        timings.reset_mock()
        forget_plans()
        multiply()
        assert timings.called == timed


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(timings, terminal, monkeypatch, capsys):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    with mock.patch.object(sys, "stderr", Stream()) as stream:
        multiply()
    assert "tuning gemm" in stream.getvalue() if terminal else stream.getvalue() == ""
    assert capsys.readouterr().out == ""
