"""The command line as a whole, and its small commands."""

import errno
import io
import os
import subprocess
import sys
import threading
from unittest import mock

import isolation
import pytest
import torch

import torch_vkops
import torch_vkops.functional as V
from torch_vkops import runtime
from torch_vkops.execution.console import ProgressBar
from torch_vkops.runtime import disk
from torch_vkops.tools import cli
from torch_vkops.tools.commands import demo, info


def rows(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| ")]


def test_info_lists_every_device_and_names_the_chosen_one(capsys):
    assert cli.main(["info"]) == 0
    output, chosen = capsys.readouterr().out, runtime.adapter()
    devices = rows(output)[1:]
    assert len(devices) == len(runtime.instance().adapters)
    assert set(devices[chosen.index][-1].split(", ")) == (chosen.features or {"none"})
    assert f"Chosen: {chosen.index}: {torch.vulkan.get_device_name()}" in output
    assert ("To get a Vulkan 1.2 driver" in output) == (chosen.kind == "software")


def test_demo_runs_all_six_operators(capsys):
    assert cli.main(["demo"]) == 0
    table = rows(capsys.readouterr().out)[1:]
    assert sorted(row[0] for row in table) == sorted(set(V.__all__) - {"quantized_linear"})
    for _, _, error, ours, theirs, result in table:
        assert float(error) < 1e-5 and float(ours) > 0 and float(theirs) >= 0 and result == "ok"


@pytest.mark.exhaustive
@pytest.mark.parametrize("spoil", [0.0, float("nan")])
def test_demo_fails_on_one_wrong_element(spoil, capsys, monkeypatch):
    def wrong(x, dim):
        result = torch.cumsum(x, dim)
        result[3, 5] = spoil
        return result

    monkeypatch.setattr(V, "cumsum", wrong)
    monkeypatch.setattr(demo, "_REPEATS", 1)
    assert cli.main(["demo"]) == 1
    assert capsys.readouterr().out.endswith("Wrong: cumsum.\n")


@pytest.mark.parametrize("command", ["info", "demo", "check"])
def test_with_no_driver_a_command_says_how_to_get_one(command):
    done = isolation.python("-m", "torch_vkops", command, status=1, **isolation.drivers(os.devnull))
    assert "mesa-vulkan-drivers" in done.stderr and "Traceback" not in done.stderr


def test_a_bad_setting_is_one_line(capsys, monkeypatch):
    monkeypatch.setenv("VKOPS_DISABLE", "everything")
    assert cli.main(["info"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("VKOPS_DISABLE has the unknown value 'everything'")


@pytest.mark.parametrize(
    ("argv", "text"), [([], "{info,run,demo,check,bench,cache}"), (["bench", "nothing"], "no suite 'nothing'")]
)
def test_bad_usage(argv, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert text in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"torch_vkops {torch_vkops.__version__}\n"


@pytest.mark.parametrize(
    ("typed", "named"), [("bin/vkops", "vkops"), ("vkops.exe", "vkops"), ("x/__main__.py", "python -m torch_vkops")]
)
def test_messages_name_the_command_as_it_was_typed(typed, named, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [typed, "cache", "burn"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert f"usage: {named} cache" in capsys.readouterr().err


def test_ctrl_c_leaves_no_traceback(capsys, monkeypatch):
    monkeypatch.setattr(info, "run", mock.Mock(side_effect=KeyboardInterrupt))
    assert cli.main(["info"]) == 130
    assert capsys.readouterr().err == "Interrupted.\n"


@pytest.mark.parametrize(
    ("closed", "settings"),
    [
        ("stdout", {"PYTHONUNBUFFERED": ""}),
        pytest.param("stdout", {"PYTHONUNBUFFERED": "1"}, marks=pytest.mark.exhaustive),
        pytest.param("stderr", {"PYTHONUNBUFFERED": "", "VKOPS_DISABLE": "everything"}, marks=pytest.mark.exhaustive),
    ],
    ids=["buffered", "unbuffered", "stderr"],
)
def test_a_closed_pipe_is_silent(closed, settings):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        command = [sys.executable, "-m", "torch_vkops", "cache"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: pipe}
        done = subprocess.run(command, **streams, env=os.environ | settings, cwd=isolation.TESTS.parent, timeout=600)
    assert done.returncode == 141 and not done.stdout and not done.stderr, done


@pytest.mark.parametrize(
    ("system", "code", "file", "closed"),
    [
        ("win32", errno.EINVAL, None, True),
        ("win32", errno.EPIPE, None, True),
        ("win32", errno.EINVAL, "what?.json", False),
        ("win32", errno.ENOSPC, None, False),
        ("linux", errno.EINVAL, None, False),
    ],
)
def test_only_a_closed_pipe_is_taken_for_one(system, code, file, closed):
    with mock.patch.object(sys, "platform", system):
        assert cli._is_closed_pipe(OSError(code, os.strerror(code), file)) == closed


def test_a_console_that_is_not_unicode(monkeypatch, tmp_path):
    monkeypatch.setenv("VKOPS_CACHE_DIR", str(tmp_path / "56\N{SUPERSCRIPT TWO}"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["cache"]) == 0
    assert b"56?" in sys.stdout.buffer.getvalue()


def test_cache_shows_and_clears_only_our_files_with_no_device(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("VKOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(runtime, "instance", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(runtime, "adapter", runtime.instance)
    ours, theirs = tmp_path / f"pipelines-{'0' * 16}.bin", tmp_path / "thesis.bin"
    for path in (ours, theirs):
        path.write_bytes(bytes(3 << 20))
    for argv in (["cache"], ["cache", "show"]):
        assert cli.main(argv) == 0
        assert [row[:2] for row in rows(capsys.readouterr().out)[1:]] == [[ours.name, "3.0 MiB"]]
    with mock.patch.object(disk, "clear", return_value=[]):
        assert cli.main(["cache", "clear"]) == 1 and ours.name in capsys.readouterr().err
    assert cli.main(["cache", "clear"]) == 0 and "Deleted 1 file, 3.0 MiB" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [theirs]
    assert cli.main(["cache"]) == 0 and "nothing of ours" in capsys.readouterr().out


@pytest.mark.posix("the password database")
@pytest.mark.parametrize("command", ["info", "cache"])
def test_with_no_home_there_is_no_cache_folder(command, capsys, monkeypatch):
    monkeypatch.setenv("VKOPS_CACHE_DIR", "~no-such-user/cache")
    assert cli.main([command]) == 0 and "Cache folder: none" in capsys.readouterr().out


@pytest.mark.parametrize("terminal", [False, True])
def test_the_progress_bar_has_no_thread_and_keeps_the_terminal_to_itself(terminal, monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), "ascii", newline="\n", write_through=True)
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    bar, threads = ProgressBar(2), set(threading.enumerate())
    with bar.shown():
        bar.say("conv [first]")
        print("a warning", file=sys.stderr)
        assert set(threading.enumerate()) <= threads and not sys.stderr.isatty()
    assert screen.buffer.getvalue().endswith(b"a warning\n")
    assert (b"conv [first]" in screen.buffer.getvalue()) == terminal
