"""`torch_vkops.profile()`."""

import itertools
import json
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from device_checks import DEVICE

import torch_vkops
from torch_vkops.profiler import Profile, TimedLaunch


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


def test_launches_are_listed_in_order_and_fallbacks_counted(profile):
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
    assert rows[0] == ["shader", "calls", "device us", "share", "GB/s", "TFLOP/s"]
    assert {row[0]: row[1] for row in rows[2:]} == {"fill": "1", "copy": "2", "aten::lgamma (CPU fallback)": "2"}


def test_the_table_gives_each_shader_its_rates():
    matmul = TimedLaunch("matmul", 10.0, 0.0, nbytes=4_000_000, flops=3_000_000_000)
    table = Profile(
        [matmul, matmul, TimedLaunch("copy", 60.0, 0.0, 75_000), TimedLaunch("instant", 0.0, 0.0, 4)]
    ).table()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]] == [
        ["copy", "1", "60.0", "75.0%", "1.25", ""],
        ["matmul", "2", "20.0", "25.0%", "400", "300"],
        ["instant", "1", "0.0", "0.0%", "", ""],
    ]


@pytest.mark.parametrize(
    ("function", "shapes", "elements"),
    [
        (torch.add, [(64, 32), (32,)], 2 * 2048 + 32),
        (torch.neg, [(1027,)], 2 * 1027),
        (lambda x: x[:, ::4].contiguous(), [(64, 32)], 2 * 512),
        (lambda x: x.sum(1), [(64, 32)], 2048 + 64),
        (lambda *parts: torch.cat(parts, 1), [(8, 4), (8, 12)], 2 * 128),
    ],
)
def test_bytes_count_each_element_once(function, shapes, elements):
    inputs = [torch.ones(shape, device=DEVICE) for shape in shapes]
    with torch_vkops.profile() as profile:
        function(*inputs)
    assert sum(kernel.nbytes for kernel in profile.kernels) == pytest.approx(4 * elements, rel=0.01)


def test_a_lookup_counts_the_rows_that_it_reads():
    table, indices = torch.ones(1000, 16, device=DEVICE), torch.arange(10, device=DEVICE)
    with torch_vkops.profile() as profile:
        F.embedding(indices, table)
    assert [kernel.nbytes for kernel in profile.kernels] == [2 * 160 * 4]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes", "products"),
    [
        (torch.bmm, [(2, 8, 12), (2, 12, 16)], 2 * 8 * 12 * 16),
        (F.conv2d, [(2, 16, 7, 7), (12, 16, 3, 3)], 2 * 12 * 25 * 16 * 9),
        (lambda x, w: F.conv2d(x, w, groups=8), [(2, 8, 7, 7), (8, 1, 3, 3)], 2 * 8 * 25 * 9),
        (F.scaled_dot_product_attention, [(1, 2, 4, 8)] * 3, 2 * 16 * 16),
        (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(1, 2, 4, 8)] * 3, 2 * 10 * 16),
    ],
)
def test_flops_are_two_for_each_product(function, shapes, products, compiled):
    inputs = tuple(torch.ones(shape, device=DEVICE) for shape in shapes)
    function = torch_vkops.compile(function, inputs) if compiled else function
    with torch.no_grad(), torch_vkops.profile() as profile:
        function(*inputs)
    assert sum(kernel.flops for kernel in profile.kernels) == 2 * products


def test_chrome_trace(profile, tmp_path):
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["name"], e["ph"], e["args"]["bytes"]) for e in events] == [
        (k.name, "X", k.nbytes) for k in profile.kernels
    ]
    assert [e["dur"] for e in events] == pytest.approx([k.device_us for k in profile.kernels], abs=4e-3)


def test_launches_that_follow_at_once_do_not_overlap_in_whole_nanoseconds(tmp_path):
    moments = itertools.pairwise(tick * 0.0520833 for tick in range(0, 7000, 7))
    Profile([TimedLaunch("k", end - start, start) for start, end in moments]).export_chrome_trace(
        tmp_path / "trace.json"
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for a, b in itertools.pairwise(events):
        assert round(a["ts"] * 1e3) + round(a["dur"] * 1e3) <= int(b["ts"] * 1e3)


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
    assert "shader" in profile.table()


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
