"""`python -m torch_vkops`."""

import os

import isolation
import pytest
import torch

import torch_vkops.functional as V
from torch_vkops import cli, runtime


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
    assert sorted(row[0] for row in table) == sorted(V.__all__)
    for _, _, error, ours, theirs, result in table:
        assert float(error) < 1e-5 and float(ours) > 0 and float(theirs) >= 0 and result == "ok"


@pytest.mark.parametrize("spoil", [0.0, float("nan")])
def test_demo_fails_on_one_wrong_element(spoil, capsys, monkeypatch):
    def wrong(x, dim):
        result = torch.cumsum(x, dim)
        result[3, 5] = spoil
        return result

    monkeypatch.setattr(V, "cumsum", wrong)
    assert cli.main(["demo"]) == 1
    assert capsys.readouterr().out.endswith("Wrong: cumsum.\n")


@pytest.mark.parametrize("command", ["info", "demo"])
def test_with_no_driver_a_command_says_how_to_get_one(command):
    done = isolation.python("-m", "torch_vkops", command, status=1, **isolation.drivers(os.devnull))
    assert "mesa-vulkan-drivers" in done.stderr and "Traceback" not in done.stderr


def test_a_bad_setting_is_one_line(capsys, monkeypatch):
    monkeypatch.setenv("VKOPS_DISABLE", "everything")
    assert cli.main(["info"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("VKOPS_DISABLE has the unknown value 'everything'")


@pytest.mark.parametrize(("argv", "text"), [([], "{info,demo,bench}"), (["bench", "nothing"], "no suite 'nothing'")])
def test_bad_usage(argv, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert text in capsys.readouterr().err
