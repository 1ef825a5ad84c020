"""The `check` command."""

import dataclasses
import functools
import getpass
import math
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import support
import torch

from torch_vkops import VulkanError, runtime
from torch_vkops.execution.bound import BoundLaunch
from torch_vkops.ops.common.conformance import CaseMaker
from torch_vkops.ops.gemm import gemm
from torch_vkops.shaders import catalog
from torch_vkops.tools import cli
from torch_vkops.tools.conformance import cases, runner

SERVE, EVERY = runner._serve, cases.every


def test_the_cases_pass_and_reach_every_shader_that_the_device_can_use():
    every, limits = EVERY(), support.limits()
    with support.shaders() as reached:
        faults = {case.title: case.compare()[1] for case in every}
    assert len(faults) == len(every) and {title: fault for title, fault in faults.items() if fault} == {}
    usable = {path.name.partition(".")[0] for path in catalog.FOLDER.glob("*.spv")} - {"coopmat_probe"}  # in no profile
    fragments = {"coopmat_f16": limits.float16_fragment, ("coopmat_bf16", "coopmat_split"): limits.bfloat16_fragment}
    for ending, fragment in fragments.items():
        usable = {name for name in usable if fragment or not name.endswith(ending)}
    usable = {name for name in usable if limits.fragment_layout or not name.startswith("few_rows_coopmat")}
    pairs = {gemm.tiled_shader(limits, torch.float16)} & (both := {"gemm_pairs", "gemm_pairs_dot"})
    assert set(reached) == usable - both | pairs


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [
        (torch.float32, 1.0, 1.0001),
        (torch.float32, math.nan, 0.0),
        (torch.float16, 1.0, math.nan),
        (torch.bfloat16, math.inf, -math.inf),
        (torch.int64, 2**62, 2**62 + 1),
    ],
)
def test_one_wrong_element_fails_a_case(dtype, right, wrong):
    good, bad = (torch.tensor([1, value], dtype=dtype) for value in (right, wrong))
    case = CaseMaker(dtype)("copy", lambda x: x, good)
    assert case.compare() == (0, "")
    assert case._replace(ours=lambda x: bad).compare()[1].startswith("1 of 2 elements of (2,) are wrong; at (1,)")
    assert "torch.uint8" in case._replace(ours=lambda x: good.byte()).compare()[1]


def lose_the_device(x):
    driver = Path.home() / "secret" / "driver.so"
    raise VulkanError(f"lost, says {driver} to {getpass.getuser()}")


def crash(x):
    os.write(2, b"the driver's last words\n")
    if os.name == "nt":
        os._exit(0xC0000005 - 2**32)  # the status of an access violation
    os.kill(os.getpid(), signal.SIGKILL)


def few(names):
    """Real cases, and some that go wrong in other ways."""
    case = CaseMaker(torch.float16)
    unreal = {"crash": crash, "hang": lambda x: time.sleep(600), "loss": lose_the_device, "lgamma": torch.lgamma}
    real = {each.name: each for each in EVERY()}
    return [case(name, unreal[name], (3,), feature="coopmat") if name in unreal else real[name] for name in names]


def serve_few(names, send, receive):
    """With a driver whose `band` shader writes nothing."""

    def broken(step, launch, *args, made=BoundLaunch.__init__):
        made(step, dataclasses.replace(launch, groups=(0, 1)) if launch.shader == "band" else launch, *args)

    with mock.patch.object(cases, "every", lambda: few(names)), mock.patch.object(BoundLaunch, "__init__", broken):
        SERVE(send, receive)


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs the command on some cases, and gives its exit status and its report."""

    def run(*names):
        monkeypatch.setattr(cases, "every", lambda: few(names))
        monkeypatch.setattr(runner, "_serve", functools.partial(serve_few, names))
        return cli.main(["check"]), capsys.readouterr().out

    return run


def test_a_report_says_what_a_bug_needs(check):
    status, report = check("arange")
    adapter = runtime.adapter()
    assert status == 0 and "**All 1 cases passed**" in report and "VKOPS_DISABLE" not in report.partition("limits")[2]
    for fact in (torch.__version__, adapter.name, adapter.driver, "shared_bytes=", "`VKOPS_FALLBACK=error`"):
        assert fact in report
    assert "`VKOPS_CACHE_DIR=(a path)`" in report and os.environ["VKOPS_CACHE_DIR"] not in report


@pytest.mark.exhaustive
def test_each_kind_of_failure_is_named_and_the_rest_still_run(check, monkeypatch, tmp_path):
    home = tmp_path / "ada lovelace"
    for name, value in {"VKOPS_FALLBACK": "allow", "HOME": home, "USERPROFILE": home, "LOGNAME": "countess"}.items():
        monkeypatch.setenv(name, str(value))
    status, report = check("tril", "lgamma", "loss", "crash", "arange")
    wrong, fallback, lost, crashed = report.split("### FAILED: ")[1:]
    assert status == 1 and "**4 of 5 cases failed**" in report
    assert wrong.startswith("tril, int8") and "elements of (9, 7) are wrong" in wrong
    assert "FallbackError" in fallback and "lost, says .../driver.so to USER" in lost
    assert crashed.startswith("crash, float16") and "last words" in crashed
    assert ("status 0xC0000005" if os.name == "nt" else "status -9") in crashed
    assert not any(private in report for private in ("lovelace", "countess", "secret", str(Path(__file__).parent)))
    features = runtime.adapter().features
    assert ("coopmat`" in crashed) == ("coopmat" in features)
    assert ("float16,int64`" in crashed) == (features >= {"float16", "int64"})


def test_a_hang_is_named(check, monkeypatch):
    start = runner.Runner._start

    def start_and_grow_impatient(self):
        child = start(self)
        self._seconds = 0.5
        return child

    monkeypatch.setattr(runner.Runner, "_start", start_and_grow_impatient)
    status, report = check("hang")
    assert status == 1 and "### FAILED: hang, float16" in report and "no answer in 0.5 s" in report


def test_ctrl_c_names_the_case(check, monkeypatch):
    monkeypatch.setattr(runner.Runner, "run", mock.Mock(side_effect=["", KeyboardInterrupt]))
    status, report = check("arange", "tril")
    assert status == 130 and runtime.adapter().name in report and "Interrupted in: tril, int8" in report


def test_a_device_that_cannot_be_opened_is_one_failure(check, monkeypatch):
    runtime.adapter()
    monkeypatch.setenv("PYTHONHASHSEED", "never")
    status, report = check("arange", "tril")
    assert status == 1 and report.count("FAILED") == 1 and "2 cases could not run" in report
