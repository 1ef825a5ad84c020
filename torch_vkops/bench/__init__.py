"""The `bench` command: our operators beside PyTorch's on CUDA, or on the CPU where there is no CUDA."""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torch_vkops import runtime, tables
from torch_vkops.bench import measure, timing
from torch_vkops.bench.cases import SUITES, Target
from torch_vkops.bench.measure import Row

_QUICK_SHRINK = 128


def _suite(name: str) -> str:
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", type=_suite, help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="where to write (%(default)s)")
    parser.add_argument("--tune", action="store_true", help="time with the autotuner on, as well as off")
    parser.add_argument("--quick", action="store_true", help="tiny batches, for software drivers and small boards")
    parser.add_argument("--match", default="", metavar="TEXT", help="only the cases with this in their name")


def _table(rows: Sequence[Row]) -> str:
    columns: dict[str, list[str]] = {}
    for index, row in enumerate(rows):
        cells = {"case": row.name, "us": f"{row.us:.1f}" if row.us else f"WRONG by {row.error:.1e}"}
        if row.untuned_us:
            cells["untuned us"] = f"{row.untuned_us:.1f}"
        if row.tflops:
            cells["TFLOP/s"] = f"{row.tflops:.1f}"
        if "copy" in row.ratios:
            cells["of copy"] = f"{row.ratios['copy']:.0%}"
        for name, us in row.peers_us.items():
            cells |= {f"{name} us": f"{us:.1f}", f"vs {name}": f"{row.ratios[name]:.2f}"}
        for title, cell in cells.items():
            columns.setdefault(title, [""] * len(rows))[index] = cell
    return tables.render(list(columns), zip(*columns.values(), strict=True))


def _summary(rows: Sequence[Row], targets: Sequence[Target]) -> list[dict[str, Any]]:
    """A wrong result counts as infinitely slow, and so misses its targets."""
    figures = []
    for target in targets:
        chosen = [row for row in rows if not target.tag or target.tag in row.tags]
        if not chosen:
            continue
        ratios = [row.ratios.get(target.column, 0.0) for row in chosen]
        combine = statistics.geometric_mean if target.statistic == "mean" and all(ratios) else min
        figure = {**target._asdict(), "value": combine(ratios)}
        if all("tuning" in row.ratios for row in chosen):
            figure["untuned"] = combine([r / row.ratios["tuning"] for r, row in zip(ratios, chosen, strict=True)])
        figures.append(figure)
    return figures


def _print_summary(figures: Sequence[dict[str, Any]], judged: bool) -> None:
    for figure in figures:
        what = "share of copy" if figure["column"] == "copy" else f"ratio to {figure['column']}"
        line = f"{figure['statistic']} {what}{figure['tag'] and ', '}{figure['tag']}: {figure['value']:.3f}"
        if "untuned" in figure:
            line += f", untuned {figure['untuned']:.3f}"
        if judged:
            line += f" (target {figure['least']}: {'met' if figure['value'] >= figure['least'] else 'MISSED'})"
        print(line, flush=True)


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a result is wrong. Targets are for whole suites against CUDA, and do not set the status."""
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
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            rows = [measure.measure(case, bandwidth, arguments.tune) for case in cases]
        figures = _summary(rows, SUITES[name].targets)
        print(f"\n{name}\n\n{_table(rows)}\n")
        _print_summary(figures, judged=cuda and not arguments.quick and not arguments.match)
        report["suites"][name] = {"cases": [dataclasses.asdict(row) for row in rows], "summary": figures}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
        wrong |= any(row.us is None for row in rows)
    return int(wrong)
