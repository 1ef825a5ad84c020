"""`python -m torch_vkops`."""

import importlib.util
import json
import os
from unittest import mock

import isolation
import pytest
import torch

import torch_vkops.functional as V
from torch_vkops import cli, runtime
from torch_vkops.bench import networks, sides, workers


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


@pytest.fixture
def bench(tmp_path, capsys):
    """Runs a quick suite, and gives its exit status, its part of the report, and what was printed."""

    def run(suite, match, *options):
        path = tmp_path / "report.json"
        status = cli.main(["bench", suite, "--quick", "--match", match, "--json", str(path), *options])
        return status, json.loads(path.read_text())["suites"][suite], capsys.readouterr().out

    return run


def test_bench_times_an_operator_with_and_without_tuning(bench):
    status, report, output = bench("eager", "host time of add", "--tune")
    (case,), (figure,) = report["cases"], report["summary"]
    assert status == 0 and case["name"] in output and figure["least"] == 0.4
    assert figure["value"] == pytest.approx(case["peers_us"]["eager"] / case["us"])
    assert figure["untuned"] == pytest.approx(case["peers_us"]["eager"] / case["untuned_us"])


def test_bench_gives_a_wrong_operator_no_time(bench, monkeypatch):
    monkeypatch.setattr(V, "cumsum", lambda x, dim: torch.cumsum(x, dim) * 1.001)
    status, report, output = bench("scan", "cumsum 32x16384 dim 0")
    assert status == 1 and "WRONG" in output and report["cases"][0]["us"] is None
    assert not any(figure["met"] for figure in report["summary"])


def test_bench_gives_a_wrong_network_no_time(bench, monkeypatch):
    reference = sides.reference
    monkeypatch.setattr(sides, "reference", lambda workload: reference(workload) * 1.05)
    status, report, output = bench("eager", "AlexNet")
    (case,) = report["cases"]
    assert status == 1 and "WRONG" in output and case["us"] is None and not case["peers_us"]


def test_bench_keeps_our_figure_when_a_peer_fails(bench, monkeypatch):
    monkeypatch.setattr(sides, "peer_eager", mock.Mock(side_effect=MemoryError("too large")))
    status, report, output = bench("models", "AlexNet batch 1 fp16 on the device")
    assert status == 0 and [case["us"] > 0 for case in report["cases"]] == [True, True]
    assert "eager: MemoryError: too large" in output


def test_a_worker_that_dies_is_a_failure_with_its_output():
    worker = workers.Worker(print, PYTHONHASHSEED="never")
    worker.wait()
    worker.close()
    failure = worker.take_turn(torch.zeros(1)).failure
    assert "PYTHONHASHSEED" in failure and failure.endswith("status 1")


def test_bench_runs_a_compiled_network_from_host_to_host(bench):
    status, report, _ = bench("models", "ResNet-50 batch 1 fp32 host")
    (case,) = report["cases"]
    assert status == 0 and case["us"] > 0 and not case["failures"]
    assert ("ncnn" in case["ratios"]) == bool(importlib.util.find_spec("ncnn"))


def test_bench_starts_with_empty_caches_and_then_warm_ones(bench):
    status, report, _ = bench("start", "torch_vkops.compile")
    seconds = {case["tags"][0]: case["s"] for case in report["cases"]}
    assert status == 0 and len(seconds) == 4
    assert [figure["value"] for figure in report["summary"]] == [
        seconds["first result, empty caches"],
        seconds["pipelines, warm caches"],
    ]


def test_bench_counts_the_weights_in_every_peak(bench):
    status, report, _ = bench("memory", "ResNet-50")
    model, _ = networks.Workload("ResNet-50", 1, small=True).build()
    weights = sum(weight.nbytes for weight in model.half().parameters()) / 2**20
    assert status == 0 and len(report["cases"]) == 2
    assert all(case["MiB"] > weights < case["peers_MiB"]["eager"] for case in report["cases"])
