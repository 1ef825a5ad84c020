"""The benchmark suites whose models come from other libraries: `work`, `lengths`, `decode` and `language`."""

import json
import sys
from unittest import mock

import pytest
import torch

from torch_vkops.tools import cli
from torch_vkops.tools.bench import (
    changing_shapes,
    language,
    language_trials,
    llama_peer,
    ncnn_peer,
    schedule,
    sides,
    timing,
    trials,
    workers,
)
from torch_vkops.tools.bench.networks import Workload
from torch_vkops.tools.bench.suites import SUITES, Suite
from torch_vkops.tools.commands import bench as command

pytestmark = pytest.mark.no_device
CPU = torch.device("cpu")


class InlineWorker:
    """Runs its side in this process, which saves importing torch again."""

    finished = True

    def __init__(self, side, **settings):
        self.side, self.outcome = side, None

    def take_turn(self, expected):
        self.outcome = self.outcome or workers.attempt(self.side, lambda: expected)
        return self.outcome

    def wait(self, seconds=None):
        pass

    request_exit = close = wait


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs a quick suite against the CPU, and gives its exit status, its part of the report, and what was printed."""
    monkeypatch.setattr(trials, "Worker", InlineWorker)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(command.measure, "copy_bandwidth", lambda shrink: 1.0)
    monkeypatch.setattr(command, "_plotter", lambda *_: lambda report: None)
    path = tmp_path / "report.json"

    def run(*arguments):
        status = cli.main(["bench", *arguments, "--quick", "--json", str(path)])
        return status, json.loads(path.read_text())["suites"], capsys.readouterr().out

    return run


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Puts our side on the CPU too, so that no pipeline is compiled. Gives the mock of `torch.compile`."""
    for module in (sides, changing_shapes):
        monkeypatch.setattr(module, "DEVICE", CPU)
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=lambda model, **options: model))
    return torch.compile


@pytest.mark.parametrize(
    ("network", "millions"),
    [("Whisper-small encoder", 88), ("BERT-base", 109), ("1B Llama", 1236), ("Qwen3 0.6B", 596), ("Gemma 3 1B", 1000)],
)
def test_a_full_model_has_the_size_of_the_published_one(network, millions):
    with torch.device("meta"):
        model, _ = Workload(network, 1, small=False).build()
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions


def test_work_takes_the_median_of_its_turns(bench, on_the_cpu, monkeypatch):
    latencies = [[1000, 900], [9000, 6000], [2000, 7000], [500], [4000], [3000]]  # both eager sides, then compiled
    monkeypatch.setattr(timing, "latencies_us", mock.Mock(side_effect=latencies))
    status, suites, _ = bench("work", "--match", "Whisper")
    assert status == 0 and [(case["ms"], case["peers_ms"]) for case in suites["work"]["cases"]] == [
        (2, {"eager": 6}),
        (3, {"eager": 6}),
    ]
    assert [figure["value"] for figure in suites["work"]["summary"]] == pytest.approx([3, 2, 2])


@pytest.mark.parametrize(("suite", "match"), [("lengths", "eager"), ("lengths", "torch.compile"), ("decode", "")])
def test_new_lengths_are_new_and_are_compared_with_the_peers_seen_ones(suite, match, bench, on_the_cpu, monkeypatch):
    seen = {}  # the shapes that each side has run. Ours is the first

    def once_us(body, device):
        """We take 9 ms on a new length and 3 on a seen one, and the peer takes twice as long."""
        shapes, shape = seen.setdefault(body.func, set()), body.args[-1].shape
        us = (3000 if shape in shapes else 9000) * (1 if body.func is next(iter(seen)) else 2)
        shapes.add(shape)
        return us, body()

    monkeypatch.setattr(timing, "once_us", once_us)
    status, suites, _ = bench(suite, "--match", match)
    *_, new, again = suites[suite]["cases"]
    tokens = 3 if suite == "decode" else 1
    assert status == 0 and (new["ms"], again["ms"]) == pytest.approx((9 / tokens, 3 / tokens))
    assert [figure["value"] for figure in suites[suite]["summary"]] == pytest.approx([6 / 9])
    assert on_the_cpu.called == (match == "torch.compile")


@pytest.mark.parametrize("suite", ["lengths", "decode"])
def test_a_wrong_language_model_has_no_time(suite, bench, on_the_cpu, monkeypatch):
    build = changing_shapes._models

    def damaged(workload):
        models = build(workload)
        next(models.ours.parameters()).normal_()
        return models

    monkeypatch.setattr(changing_shapes, "_models", damaged)
    status, suites, output = bench(suite, "--match", "eager")
    assert status == 1 and "WRONG" in output and not any(case["ms"] for case in suites[suite]["cases"])


def test_a_missing_library_fails_the_cases_of_a_named_suite(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    status, suites, output = bench("work", "--match", "Stable Diffusion")
    assert status == 1 and output.startswith("The suite work has cases that will fail")
    assert [case["failures"] for case in suites["work"]["cases"]] == [
        {"ours": "it needs diffusers: pip install diffusers"}
    ] * 3


def test_a_missing_library_leaves_out_a_suite_that_was_not_named(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    row = schedule.Row("a case", [], 0.0, 5.0)
    trial = trials.Trial("a case", None, lambda trial, setup: lambda expected: [row], self_checked=True)
    monkeypatch.setattr(command, "SUITES", {"decode": SUITES["decode"], "start": Suite(lambda shrink: [trial], ())})
    status, suites, output = bench()
    assert status == 0 and list(suites) == ["start"]
    assert "The suite decode is left out, since it needs: pip install transformers" in output


def test_the_turns_of_a_round_alternate(monkeypatch):
    order = []

    class Counting(InlineWorker):
        finished = property(lambda self: order.count(self.side) == 2)

        def step(self, expected):
            order.append(self.side)

    def begin(trial, setup):
        setup.spawn(f"{trial.name} ours"), setup.spawn(f"{trial.name} peer")
        return lambda expected: []

    monkeypatch.setattr(trials, "Worker", Counting)
    together = [("suite", trials.Trial(name, None, begin, spread=name != "b", self_checked=True)) for name in "abc"]
    assert list(schedule._round(together, False, lambda text: None)) == [[], [], []]
    assert order == ["a ours", "a peer", "c ours", "c peer"] * 2


def test_ncnn_has_the_median_of_its_turns_for_its_faster_right_form(monkeypatch):
    expected, turn = torch.ones(1, 4), mock.Mock(return_value=torch.ones(1, 4))
    workload = Workload("AlexNet", 1, True, turns=3)
    for forms, latencies, figure in [([1, 1], [[5, 1], [4, 9], [3, 8]], 4), ([2, 1], [[1], [9], [8]], 8)]:
        monkeypatch.setattr(ncnn_peer, "_load", mock.Mock(side_effect=[(expected[0] * n).clone for n in forms]))
        monkeypatch.setattr(timing, "latencies_us", mock.Mock(side_effect=latencies))
        assert ncnn_peer.run(workload, turn).figures == (figure,)
    assert turn.call_count == 6


def test_a_worker_that_is_not_ready_in_time_fails():
    worker = workers.Worker(print)
    worker.wait(0.0)
    worker.close()
    assert "no answer" in worker.take_turn(torch.zeros(1)).failure


def test_language_has_a_row_for_each_figure_and_its_peer(bench, monkeypatch):
    ours = workers.Outcome((1000.0, 8000.0, 0.3), counts=((150, 1), (170, 1)))
    monkeypatch.setattr(language, "steps", mock.Mock(return_value=ours))
    monkeypatch.setattr(llama_peer, "is_installed", lambda: True)
    monkeypatch.setattr(llama_peer, "run", mock.Mock(return_value=workers.Outcome((1500.0, 4000.0))))
    status, suites, output = bench("language", "--match", "4 bits")
    assert status == 0 and [(case["us"], case["launches"]) for case in suites["language"]["cases"]] == [
        (1000, 150),
        (8000, 170),
    ]
    assert [figure["value"] for figure in suites["language"]["summary"]] == pytest.approx([1.5, 0.5, 0.3])
    assert "30.0%" in output and "ratio to llama.cpp" in output


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("match", ["8 bits", "4 bits", "generate", "Qwen", "Gemma"])
def test_language_checks_each_model(match, wrong, bench, monkeypatch):
    build = language._models

    def models(*arguments):
        model, reference, nbytes = build(*arguments)
        if wrong:
            next(reference.parameters()).normal_()
        return model, reference, nbytes

    monkeypatch.setattr(language, "_models", models)
    monkeypatch.setattr(language_trials, "DEVICE", CPU)
    monkeypatch.setattr(llama_peer, "is_installed", lambda: False)
    monkeypatch.setattr(timing, "latencies_us", lambda *calls, brief: [3.0] * len(calls))
    status, suites, output = bench("language", "--match", match)
    assert status == wrong and ("WRONG" in output) == wrong
    assert all((case["us"] is None) == wrong for case in suites["language"]["cases"])
