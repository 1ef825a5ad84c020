"""Converts benchmark results to and from JSON records, and formats them as tables."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from torch_vkops.execution import console
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.suites import SUITES, Suite, Target

Record = dict[str, Any]
_MODELS_FIRST = dict.fromkeys(("models", "work", "lengths", "decode", "language", "eager", "start", "memory", *SUITES))
_SHARES = {"copy": "share of copy", "memory": "peak memory as a share of the fp16 weights"}
_ON_CUDA = {"bare": "bare cuDNN", "fastest": "the fastest CUDA path", "eager": "CUDA eager", "inductor": "Inductor"}


def _figure(rows: Sequence[Row], target: Target) -> Record | None:
    """Returns the summary figure for `target`, or None if no row has its column.

    A wrong result misses the target. A row whose peer failed is left out, and "met" is then None.
    """
    chosen = [row for row in rows if not target.tag or target.tag in row.tags]
    found = [(row, x) for row in chosen if (x := (row.ratios | {"value": row.value}).get(target.column)) is not None]
    figure = target._asdict()
    figure["most" if target.statistic == "most" else "least"] = figure.pop("bound")
    if any(row.value is None for row in chosen):
        return figure | {"value": None, "met": False}
    if not found:
        return None
    combine: Any = {"mean": statistics.geometric_mean, "least": min, "most": max}[target.statistic]
    value = combine([x for _, x in found])
    met = value <= target.bound if target.statistic == "most" else value >= target.bound
    incomplete = any(row.failures for row in rows if row in chosen or not row.tags)  # a failed trial may have no tags
    figure |= {"value": value, "met": None if incomplete else met}
    if all("tuning" in row.ratios for row, _ in found):
        figure["untuned"] = combine([x / row.ratios["tuning"] for row, x in found])
    return figure


def _keys(unit: str) -> dict[str, str]:
    """Returns the JSON keys for the `Row` fields whose keys include the unit."""
    return {"value": unit, "untuned": f"untuned_{unit}", "peers": f"peers_{unit}"}


def record(suite: Suite, rows: Sequence[Row], seconds: float) -> Record:
    """Returns the JSON record of one suite's results."""
    keys = _keys(suite.unit)
    return {
        "unit": suite.unit,
        "seconds": seconds,
        "cases": [{keys.get(key, key): value for key, value in dataclasses.asdict(row).items()} for row in rows],
        "summary": [figure for target in suite.targets if (figure := _figure(rows, target))],
    }


def rows(suite: Record) -> list[Row]:
    """Rebuilds the rows from a suite's JSON record."""
    keys = {field.name: field.name for field in dataclasses.fields(Row)} | _keys(suite["unit"])
    return [Row(**{name: case[key] for name, key in keys.items() if key in case}) for case in suite["cases"]]


def names(report: Record) -> list[str]:
    """Returns the names of the report's suites in display order, with whole models first."""
    return [name for name in _MODELS_FIRST if name in report["suites"]]


def heading(report: Record) -> str:
    text = "{device}, {driver}; torch {torch} with {peer}; copy {copy_gb_per_s:.0f} GB/s".format(**report)
    text += "; quick, with tiny cases" if report.get("quick") else ""
    return text + ("; torch_vkops {version}, {date}".format(**report) if "version" in report else "")


def peer_name(report: Record, suite: str, column: str) -> str:
    """Returns the display name of the peer behind a ratio column."""
    if column in ("ncnn", "llama.cpp"):
        return column
    if report["peer"].startswith("CUDA"):
        return _ON_CUDA.get(column, "cuBLAS" if suite in ("matmul", "language") else "PyTorch CUDA")
    return "our eager mode" if suite == "memory" else "PyTorch CPU" + " with no bias" * (column == "bare")


def cells(row: Row, unit: str) -> dict[str, str]:
    """Returns the row's formatted cells, by column title."""
    digits = 2 if unit in ("s", "ms") else 1
    missing = "FAILED" if "ours" in row.failures else f"WRONG by {row.error:.1e}"
    found = {"case": row.name, unit: missing if row.value is None else f"{row.value:.{digits}f}"}
    if row.untuned:
        found[f"untuned {unit}"] = f"{row.untuned:.{digits}f}"
    if row.launches:
        found |= {"launches": str(row.launches), "submits": str(row.submits)}
    if row.tflops:
        found["TFLOP/s"] = f"{row.tflops:.1f}"
    if "copy" in row.ratios:
        found["of copy"] = f"{row.ratios['copy']:.0%}"
    if "memory" in row.ratios:
        found["memory"] = f"{row.ratios['memory']:.1%}"
    for name in (*row.peers, "fastest"):
        if name in row.peers:
            found[f"{name} {unit}"] = f"{row.peers[name]:.{digits}f}"
        if name in row.ratios:
            found[f"vs {name}"] = f"{row.ratios[name]:.2f}"
    return found


def grid(lines: Sequence[dict[str, str]]) -> tuple[list[str], list[list[str]]]:
    """Returns the header and rows of a table that has all the columns of all the `lines`."""
    header = list(dict.fromkeys(title for line in lines for title in line))
    return header, [[line.get(title, "") for title in header] for line in lines]


def failures(suite: Record) -> list[str]:
    """Returns a one-line message for each side that failed in the suite."""
    return [
        f"{row.name}, {side}: {why.strip().splitlines()[-1]}"
        for row in rows(suite)
        for side, why in row.failures.items()
    ]


def summary(report: Record, name: str) -> list[dict[str, str]]:
    """Returns the suite's summary lines, each as cells by column title.

    Targets and verdicts are included only if the run is "judged": unfiltered, full-size, and against CUDA.
    """
    suite, lines = report["suites"][name], []
    for figure in suite["summary"]:
        column, tag, most = figure["column"], figure["tag"], "most" in figure
        unit = "milliseconds" if suite["unit"] == "ms" else "seconds"
        what = (_SHARES | {"value": unit}).get(column, f"ratio to {peer_name(report, name, column)}")
        number = ("{:.1%}" if column in _SHARES else "{:.0f}" if what == "milliseconds" else "{:#.3g}").format
        line = {"figure": f"{tag}{tag and ': '}{figure['statistic']} {what}"}
        line["result"] = "none" if figure["value"] is None else number(figure["value"])
        if "untuned" in figure:
            line["untuned"] = number(figure["untuned"])
        if report.get("judged"):
            bound = figure["most" if most else "least"]
            line["target"] = "at most " * most + (f"{bound:.0%}" if column in _SHARES else f"{round(bound, 2):g}")
            line["verdict"] = {True: "met", False: "MISSED", None: "not judged, as a part failed"}[figure["met"]]
        lines.append(line)
    return lines


def text(report: Record, name: str) -> str:
    """Returns the printed form of one suite: its table, its failures and its summary."""
    suite, figures = report["suites"][name], summary(report, name)
    table = console.table(*grid([cells(row, suite["unit"]) for row in rows(suite)]))
    parts = name, table, "\n".join(failures(suite)), console.table(*grid(figures)) if figures else ""
    return "".join(f"\n{part}\n" for part in parts if part)
