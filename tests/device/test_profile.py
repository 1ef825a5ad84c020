"""`torch_vkops.profile()`."""

import itertools
import json
import threading
import time

import pytest
import torch
from device_checks import DEVICE

import torch_vkops


def names(profile):
    return [kernel.name for kernel in profile.kernels]


@pytest.fixture
def profile(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as recorded:
        x = torch.ones(1 << 18, device=DEVICE)
        x.half().float()
        x[:4].lgamma().lgamma()
    return recorded


def test_kernels_are_listed_in_order_and_fallbacks_counted(profile):
    assert names(profile) == ["fill", "copy", "copy"]
    assert profile.fallbacks == {"aten::lgamma": 2}


def test_times_are_in_microseconds():
    x = torch.ones(1 << 24, device=DEVICE)
    torch.vulkan.synchronize()
    start = time.perf_counter()
    with torch_vkops.profile() as profile:
        x.clone()
    assert 2 < profile.kernels[0].device_us < (time.perf_counter() - start) * 1e6


def test_table(profile):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in profile.table().splitlines()]
    assert rows[0] == ["kernel", "calls", "device us", "share"]
    assert {row[0]: row[1] for row in rows[2:]} == {"fill": "1", "copy": "2", "aten::lgamma (CPU fallback)": "2"}


def test_chrome_trace(profile, tmp_path):
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["dur"], e["ph"]) for e in events] == [(k.name, k.device_us, "X") for k in profile.kernels]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(events))


def test_launches_are_submitted_in_batches():
    x = torch.zeros(4, device=DEVICE)
    with torch_vkops.profile() as few:
        for _ in range(10):
            x.zero_()
    with torch_vkops.profile() as many:  # more timestamps than one query pool holds
        for _ in range(600):
            x.zero_()
    assert (len(few.kernels), few.submits) == (10, 1)
    assert len(many.kernels) == 600 and 1 < many.submits < 60


def test_an_empty_profile():
    torch.zeros(4, device=DEVICE)
    with torch_vkops.profile() as profile:
        pass
    assert (profile.kernels, profile.fallbacks, profile.submits) == ([], {}, 0)
    assert "kernel" in profile.table()


def test_profiles_nest(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as outer:
        x = torch.ones(4, device=DEVICE)
        with torch_vkops.profile() as inner:
            x.half()
            x.lgamma()
        x.lgamma()
    assert (names(inner), inner.fallbacks) == (["copy"], {"aten::lgamma": 1})
    assert (names(outer), outer.fallbacks) == (["fill", "copy"], {"aten::lgamma": 2})


def test_an_exception_ends_the_recording():
    with pytest.raises(KeyError), torch_vkops.profile() as profile:
        x = torch.ones(4, device=DEVICE)
        raise KeyError
    x.half()
    assert names(profile) == ["fill"]


def test_other_threads_are_recorded():
    with torch_vkops.profile() as profile:
        thread = threading.Thread(target=lambda: torch.ones(4, device=DEVICE))
        thread.start()
        thread.join()
    assert names(profile) == ["fill"]
