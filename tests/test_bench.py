"""The `bench` command, its plot, and the page that is made from its JSON."""

import dataclasses
import datetime
import importlib.util
import json
import runpy
import sys
from unittest import mock

import isolation
import pytest
import support
import torch

import torch_vkops
import torch_vkops.functional as V
from torch_vkops import runtime
from torch_vkops.execution import planning
from torch_vkops.tools import cli
from torch_vkops.tools.bench import measure, networks, report, schedule, sides, timing, workers
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.suites import SUITES

needs_matplotlib = pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs matplotlib")


@pytest.fixture
def bench(tmp_path, capsys):
    """Runs a quick suite, and gives its exit status, its part of the report, and what was printed."""

    def run(suite, match, *options):
        path = tmp_path / "report.json"
        status = cli.main(["bench", suite, "--quick", "--match", match, "--json", str(path), *options])
        return status, json.loads(path.read_text())["suites"][suite], capsys.readouterr().out

    return run


def test_bench_times_an_operator_with_and_without_tuning(bench):
    status, found, output = bench("eager", "host time of add", "--tune")
    (case,), (figure,) = found["cases"], found["summary"]
    assert status == 0 and case["name"] in output and figure["least"] == 0.4
    assert figure["value"] == pytest.approx(case["peers_us"]["eager"] / case["us"])
    assert figure["untuned"] == pytest.approx(case["peers_us"]["eager"] / case["untuned_us"])


@pytest.mark.parametrize("what", ["new scalar", "new size"])
def test_bench_never_repeats_a_call_that_has_to_be_new(bench, monkeypatch, what):
    calls, add = [], torch.add

    def noting(x, y):
        calls.append((x.shape, y if what == "new scalar" else None))
        return add(x, y)

    monkeypatch.setattr(torch, "add", noting)
    monkeypatch.setattr(timing, "_FRESH_BURST", 2)
    status, found, _ = bench("host", what)
    (case,), (figure,) = found["cases"], found["summary"]
    assert status == 0 and figure["least"] == 0.2 and figure["value"] == case["peers_us"]["eager"] / case["us"]
    assert len(set(calls)) == len(calls) - 1 > 30  # only the check is made twice, by the reference and by us


def test_bench_keeps_batch_1_apart_in_dropin(bench, monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    assert [sum(tag in c.tags for c in SUITES["dropin"].cases(1)) for tag in ("large batches", "batch 1")] == [6, 5]
    status, found, _ = bench("dropin", "LRN 1x96")
    (case,), (figure,) = found["cases"], found["summary"]
    assert status == 0 and figure["tag"] == "batch 1"
    assert figure["value"] == pytest.approx(case["peers_us"]["torch"] / case["us"])


@pytest.mark.parametrize("match", ["nonzero", "scatter_add"])
def test_bench_times_cases_with_integers_and_with_reads(bench, monkeypatch, match):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    status, found, _ = bench("indexing", match)
    (case,), (mean, least) = found["cases"], found["summary"]
    assert status == 0 and (mean["least"], least["least"]) == (0.7, 0.25)
    assert mean["value"] == pytest.approx(case["peers_us"]["torch"] / case["us"])


def test_one_wrong_integer_or_a_wrong_count_is_a_wrong_result():
    expected = torch.arange(10**6)
    assert measure.error(expected.clamp(min=1), expected) == 1 and measure.error(expected[1:], expected) > 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the peer is CUDA")
@pytest.mark.parametrize(("threads", "text"), [(1, "1 thread;"), (2, "2 threads;")])
def test_bench_counts_the_peers_threads(bench, monkeypatch, threads, text):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert f"with the CPU, {text}" in bench("lrn", "256x27x27 fp32 NCHW")[2]


def test_bench_gives_a_wrong_operator_no_time(bench, monkeypatch):
    monkeypatch.setattr(V, "cumsum", lambda x, dim: torch.cumsum(x, dim) * 1.001)
    status, found, output = bench("scan", "cumsum 32x16384 dim 0")
    assert status == 1 and "WRONG" in output and found["cases"][0]["us"] is None
    assert not any(figure["met"] for figure in found["summary"])


@pytest.mark.exhaustive
def test_bench_gives_a_wrong_network_no_time(bench, monkeypatch):
    reference = sides.reference
    monkeypatch.setattr(sides, "reference", lambda workload: reference(workload) * 1.05)
    status, found, output = bench("eager", "AlexNet")
    (case,) = found["cases"]
    assert status == 1 and "WRONG" in output and case["us"] is None and not case["peers_us"]


@pytest.mark.exhaustive
def test_bench_keeps_our_figure_when_a_peer_fails(bench, monkeypatch):
    monkeypatch.setattr(sides, "peer_eager", mock.Mock(side_effect=MemoryError("too large")))
    status, found, output = bench("models", "AlexNet batch 1 fp16 on the device")
    assert status == 0 and [case["us"] > 0 for case in found["cases"]] == [True, True]
    assert "eager: MemoryError: too large" in output
    assert all(case["launches"] > 8 and case["submits"] == 1 for case in found["cases"])


def test_a_worker_that_dies_is_a_failure_with_its_output():
    worker = workers.Worker(print, PYTHONHASHSEED="never")
    worker.wait()
    worker.close()
    failure = worker.take_turn(torch.zeros(1)).failure
    assert "PYTHONHASHSEED" in failure and failure.endswith("status 1")


def test_bench_runs_a_compiled_network_from_host_to_host(bench):
    status, found, _ = bench("models", "ResNet-50 batch 1 fp32 host")
    (case,) = found["cases"]
    assert status == 0 and case["us"] > 0 and not case["failures"]
    assert ("ncnn" in case["ratios"]) == bool(importlib.util.find_spec("ncnn"))


@pytest.mark.exhaustive
def test_bench_starts_with_empty_caches_and_then_warm_ones(bench):
    status, found, _ = bench("start", "torch_vkops.compile")
    seconds = {case["tags"][0]: case["s"] for case in found["cases"]}
    assert status == 0 and len(seconds) == 4
    assert [figure["value"] for figure in found["summary"]] == [
        seconds["first result, empty caches"],
        seconds["pipelines, warm caches"],
    ]


@pytest.mark.exhaustive
def test_bench_counts_the_weights_in_every_peak(bench):
    status, found, _ = bench("memory", "ResNet-50")
    model, _ = networks.Workload("ResNet-50", 1, small=True).build()
    weights = sum(weight.nbytes for weight in model.half().parameters()) / 2**20
    assert status == 0 and len(found["cases"]) == 2
    assert all(case["MiB"] > weights < case["peers_MiB"]["eager"] for case in found["cases"])


def test_an_exception_loses_only_its_own_case(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(V, "cumsum", mock.Mock(side_effect=torch_vkops.VulkanError("it broke")))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    path = tmp_path / "run.json"
    assert cli.main(["bench", "scan", "--quick", "--match", "32x16384 dim 1", "--json", str(path)]) == 1
    run, output = json.loads(path.read_text()), capsys.readouterr().out
    assert [case["us"] is None for case in run["suites"]["scan"]["cases"]] == [True, False]
    assert "VulkanError: it broke" in output and "pip install matplotlib" in output
    assert run["version"] == torch_vkops.__version__ and datetime.date.fromisoformat(run["date"])
    assert cli.main(["bench", "--from", str(path)]) == 1 and capsys.readouterr().out == output


def test_a_trial_that_fails_in_a_shared_round_leaves_the_other_suites(monkeypatch):
    def broken(expected):
        yield from 1 / 0

    def trial(name, rows):
        return schedule.Trial(name, name, lambda trial, setup: rows)

    monkeypatch.setattr(sides, "reference", lambda workload: {"b": 0, "c": 0}[workload])
    suites = {"one": [trial("a", None), trial("b", broken)], "two": [trial("c", lambda _: [Row("c", [], 0.0, 5.0)])]}
    found = [(suite, row.name, row.value) for suite, (row,) in schedule.run(suites, 1.0, False, lambda text: None)]
    assert found == [("one", "a", None), ("one", "b", None), ("two", "c", 5.0)]


@pytest.mark.parametrize(("room", "sizes"), [(16, [9, 14, 12, 6]), (8, [8, 1, 8, 6, 8, 4, 6]), (1, [1] * 41)])
def test_trials_get_ready_in_few_rounds(room, sizes):
    trials = {name: [c for c in suite.cases(1) if isinstance(c, schedule.Trial)] for name, suite in SUITES.items()}
    assert list(map(len, schedule.rounds(trials, room))) == sizes


@pytest.mark.parametrize("suite", ["depthwise", "conv", "matmul", "attention"])
def test_the_pipelines_that_are_made_ahead_are_those_that_the_cases_use(suite, monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.empty)
    for case in SUITES[suite].cases(128):
        inputs = measure.inputs(case, torch.device("meta"))
        operator, arguments = case.ends_in(*inputs)
        inputs = [torch.empty_like(tensor, device=support.DEVICE) for tensor in inputs]
        support.forget_plans()
        with mock.patch.object(planning, "plans", side_effect=LookupError) as planned, pytest.raises(LookupError):
            case.ours(*inputs)
        limits = dataclasses.replace(support.limits(), splits_float32=case.high_precision)
        assert operator.plans(arguments, limits, True) == planning.plans(*planned.call_args.args, True)


def stored(peer="CUDA on a card", names=SUITES):
    """A run in which every case is twice as fast as its first peer, and half as fast as the others."""

    def row(name, tags, peers):
        made = Row(name, list(tags), 0.0, peers={peer: 5.0 if i else 20.0 for i, peer in enumerate(peers)})
        made.compare([11.0, 10.0])
        return made

    rows = {name: [row(c.name, c.tags, c.peers) for c in SUITES[name].cases(1)] for name in list(SUITES)[:9]}
    rows |= {
        "eager": [row("AlexNet batch 1 fp16 on the device", ["CNNs"], ["eager"])],
        "start": [row("ResNet-50: first result", ["first result, empty caches"], [])],
        "memory": [row("ResNet-50", ["torch.compile"], ["eager"])],
        "models": [row("AlexNet on the device, torch_vkops.compile", ["CNNs, torch_vkops.compile"], ["eager"])],
        "work": [row(f"Swin-T, {tag}", [tag], ["eager"]) for tag in ("eager", "torch.compile")],
        "lengths": [row(f"BERT: {age}", [f"eager, {age} lengths"], ["eager"]) for age in ("new", "seen")],
        "decode": [row("Llama: new", ["eager, new lengths"], ["eager"])],
        "language": [row("Llama, 8 bits: a token", ["a token, 8 bits"], ["llama.cpp"])],
    }
    rows["language"][0].ratios["memory"] = 0.5
    rows["models"][0].ratios["fastest"] = rows["work"][1].ratios["fastest"] = 2.0
    suites = {name: report.record(SUITES[name], rows[name], 1.0) for name in names}
    run = {"device": "Card $9$", "driver": "Driver 7", "torch": "2.11", "peer": peer, "copy_gb_per_s": 1000.0}
    return run | {"suites": suites}


@needs_matplotlib
@pytest.mark.parametrize(
    ("peer", "names", "bars"), [("CUDA on a card", SUITES, 28), ("the CPU", ["conv"], 7), ("the CPU", ["start"], 0)]
)
def test_the_plot_shows_wins_and_losses(peer, names, bars):
    picture = importlib.import_module("torch_vkops.tools.bench.plot").draw(stored(peer, names))
    (axes,) = picture.axes
    ends = {(round(bar.get_x() + bar.get_width(), 6), bar.get_facecolor()) for (bar,) in axes.containers}
    assert axes.get_xscale() == "log" and len(axes.containers) == bars
    assert sorted(end for end, _ in ends) == [0.5, 2.0][:bars] and len({colour for _, colour in ends}) == len(ends)
    words = " ".join(text.get_text() for text in (*picture.texts, *axes.texts))
    assert "Card $9$" in words and "Driver 7" in words and ("cuDNN" in words) == peer.startswith("CUDA")


@needs_matplotlib
def test_a_stored_run_is_shown_and_plotted_with_no_device(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(runtime, "adapter", mock.Mock(side_effect=AssertionError))
    (path := tmp_path / "run.json").write_text(json.dumps(stored()))
    assert cli.main(["bench", "matmul", "--from", str(path)]) == 0
    output = capsys.readouterr().out
    assert "least ratio to cuBLAS" in output and "LRN" not in output
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    path.write_text(json.dumps(stored() | {"quick": True, "suites": {}}))
    assert cli.main(["bench", "--from", str(path)]) == 0 and "; quick" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="has no suite 'scan'"):
        cli.main(["bench", "scan", "--from", str(path)])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        pytest.param(["--plot", "missing/plot.png"], "folder that exists", marks=needs_matplotlib),
        pytest.param(["--plot", "plot.doc"], "must end in", marks=needs_matplotlib),
        pytest.param(["--plot", "x" * 300 + ".png"], "cannot write", marks=needs_matplotlib),
        (["--plot", "no-matplotlib.png"], "pip install matplotlib"),
        (["--json", "missing/run.json"], "folder that exists"),
        (["--from", "missing.json"], "cannot read"),
        (["--from", "list.json"], "needs the JSON of a run"),
        (["--from", "list.json", "--tune"], "times nothing"),
    ],
)
def test_a_bad_file_is_refused_before_the_run(options, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "copy_bandwidth", mock.Mock(side_effect=AssertionError))
    if "no-matplotlib.png" in options:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "list.json").write_text("[]")
    with pytest.raises(SystemExit, match=text):
        cli.main(["bench", *options])
    assert [path.name for path in tmp_path.iterdir()] == ["list.json"]


def test_the_performance_page_gets_every_case_and_keeps_its_prose():
    generator = runpy.run_path(str(isolation.TESTS.parent / "scripts" / "performance_tables.py"))
    run = stored() | {"version": "9.9", "date": "2030-01-02", "cores": 3, "judged": True}
    page = generator["page"](run)
    assert page.count("| 10.0 (11.0) |") + page.count("| 10.00 (11.00) |") == sum(
        len(s["cases"]) for s in run["suites"].values()
    )
    assert "least ratio to PyTorch CUDA | 2.00 (1.82) | 5: MISSED |" in page
    assert "2030-01-02" in page and "## Method" in page
