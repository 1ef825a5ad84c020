"""The `bench` command: our operators and models beside PyTorch's on CUDA, or on the CPU where there is no CUDA."""

import argparse
import dataclasses
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_vkops import runtime, tables
from torch_vkops.bench import measure, timing, trials
from torch_vkops.bench.cases import Case
from torch_vkops.bench.measure import Row
from torch_vkops.bench.suites import SUITES, Target

_QUICK_SHRINK = 128


def _suite(name: str) -> str:
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", type=_suite, help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write (%(default)s)")
    parser.add_argument("--tune", action="store_true", help="time with the autotuner on, as well as off")
    parser.add_argument("--quick", action="store_true", help="tiny cases, for software drivers and small boards")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases with this in their name")


def _table(rows: Sequence[Row], unit: str) -> str:
    digits = 2 if unit == "s" else 1
    columns: dict[str, list[str]] = {}
    for index, row in enumerate(rows):
        missing = "FAILED" if "ours" in row.failures else f"WRONG by {row.error:.1e}"
        cells = {"case": row.name, unit: missing if row.value is None else f"{row.value:.{digits}f}"}
        if row.untuned:
            cells[f"untuned {unit}"] = f"{row.untuned:.{digits}f}"
        if row.tflops:
            cells["TFLOP/s"] = f"{row.tflops:.1f}"
        if "copy" in row.ratios:
            cells["of copy"] = f"{row.ratios['copy']:.0%}"
        for name in (*row.peers, "fastest"):
            if name in row.peers:
                cells[f"{name} {unit}"] = f"{row.peers[name]:.{digits}f}"
            if name in row.ratios:
                cells[f"vs {name}"] = f"{row.ratios[name]:.2f}"
        for title, cell in cells.items():
            columns.setdefault(title, [""] * len(rows))[index] = cell
    notes = [
        f"\n{row.name}, {side}: {why.strip().splitlines()[-1]}" for row in rows for side, why in row.failures.items()
    ]
    return tables.render(list(columns), zip(*columns.values(), strict=True)) + "\n" * bool(notes) + "".join(notes)


def _figure(rows: Sequence[Row], target: Target) -> dict[str, Any] | None:
    """A wrong result misses its targets. A row whose peer is missing is left out, and the figure is incomplete."""
    chosen = [row for row in rows if not target.tag or target.tag in row.tags]
    found = [(row, x) for row in chosen if (x := (row.ratios | {"value": row.value}).get(target.column)) is not None]
    if any(row.value is None for row in chosen):
        return {**target._asdict(), "value": None, "met": False}
    if not found:
        return None
    combine: Any = {"mean": statistics.geometric_mean, "least": min, "most": max}[target.statistic]
    value = combine([x for _, x in found])
    met = value <= target.bound if target.statistic == "most" else value >= target.bound
    figure = {**target._asdict(), "value": value, "met": None if any(row.failures for row in chosen) else met}
    if all("tuning" in row.ratios for row, _ in found):
        figure["untuned"] = combine([x / row.ratios["tuning"] for row, x in found])
    return figure


def _print_summary(figures: Sequence[dict[str, Any]], unit: str, judged: bool) -> None:
    for figure in figures:
        what = {"copy": "share of copy", "value": unit}.get(figure["column"], f"ratio to {figure['column']}")
        value = "none" if figure["value"] is None else f"{figure['value']:.3f}"
        line = f"{figure['statistic']} {what}{figure['tag'] and ', '}{figure['tag']}: {value}"
        if "untuned" in figure:
            line += f", untuned {figure['untuned']:.3f}"
        if judged:
            verdict = {True: "met", False: "MISSED", None: "not judged, as a peer failed"}[figure["met"]]
            line += f" (target {figure['bound']}: {verdict})"
        print(line, flush=True)


def _in_json(record: dict[str, Any], unit: str) -> dict[str, Any]:
    """A row's keys name its unit, and a target's key says which way it bounds."""
    names = {"value": unit, "untuned": f"untuned_{unit}", "peers": f"peers_{unit}"}
    if "bound" in record:
        names = {"bound": "most" if record["statistic"] == "most" else "least"}
    return {names.get(key, key): value for key, value in record.items()}


@torch.no_grad()
def _rows(cases: Sequence[Case | trials.Trial], bandwidth: float, tune: bool) -> Iterator[Row]:
    for case in cases:
        if isinstance(case, Case):
            with measure.cudnn(benchmark=True):
                row = measure.measure(case, bandwidth, tune)
            yield row
    yield from trials.run([case for case in cases if isinstance(case, trials.Trial)], tune)


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a result of ours is wrong or missing. Targets are for whole suites on CUDA, and set no status."""
    shrink = _QUICK_SHRINK if arguments.quick else 1
    suites = {
        name: cases
        for name in arguments.suites or SUITES
        if (cases := [case for case in SUITES[name].cases(shrink) if arguments.match in case.name])
    }
    if not suites:
        raise SystemExit(f"no case has {arguments.match!r} in its name")
    if arguments.json.is_dir() or not arguments.json.parent.is_dir():
        raise SystemExit(f"--json must name a file in a folder that exists, but is {arguments.json}")
    adapter, cuda = runtime.adapter(), timing.peer_device().type == "cuda"
    torch.manual_seed(0)
    bandwidth = measure.copy_bandwidth(shrink)
    report: dict[str, Any] = {
        "device": adapter.name,
        "driver": adapter.driver,
        "torch": torch.__version__,
        "peer": f"CUDA on {torch.cuda.get_device_name()}" if cuda else f"the CPU, {torch.get_num_threads()} threads",
        "copy_gb_per_s": bandwidth / 1e3,
        "suites": {},
    }
    print("{device}, {driver}; torch {torch} with {peer}; copy {copy_gb_per_s:.0f} GB/s".format(**report))
    wrong = False
    for name, cases in suites.items():
        suite, start = SUITES[name], time.perf_counter()
        rows: list[Row] = []
        for row in _rows(cases, bandwidth, arguments.tune):
            rows.append(row)
            figures = [figure for target in suite.targets if (figure := _figure(rows, target))]
            report["suites"][name] = {
                "unit": suite.unit,
                "seconds": time.perf_counter() - start,
                "cases": [_in_json(dataclasses.asdict(row), suite.unit) for row in rows],
                "summary": [_in_json(figure, suite.unit) for figure in figures],
            }
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
        print(f"\n{name}\n\n{_table(rows, suite.unit)}\n", flush=True)
        _print_summary(figures, suite.unit, judged=cuda and not arguments.quick and not arguments.match)
        wrong |= any(row.value is None for row in rows)
    return int(wrong)
