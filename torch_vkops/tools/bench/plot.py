"""Plots the main ratios of a benchmark run. This is the only module that needs matplotlib."""

import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import figure, ticker
from matplotlib.backend_bases import FigureCanvasBase

from torch_vkops.tools.bench import report as reports
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.report import Record

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())
_WIN, _LOSS, _INK, _FAINT = "#2a7ab9", "#e0731d", "#222222", "#666666"
_COMPILED, _MODELS, _OPERATORS = "torch_vkops.compile", "Other ways to run models", "Single operators"
_LIBRARIES, _LANGUAGE = "torch.compile of library models", "Language models"
_WIDTH, _LINE, _ABOVE, _BELOW = 9.5, 0.27, 0.85, 0.8  # inches
_TITLES = {"lrn": "local response norm", "scan": "cumsum and sum", "dropin": "CPU tensors in and out"}


class Bar(NamedTuple):
    section: str
    label: str
    peer: str


def _bars_of(suite: str, row: Row) -> list[tuple[str, str, str]]:
    """Returns the section, label and ratio column of each bar that `row` contributes to."""
    tag = row.tags[0] if row.tags else ""
    match suite:
        case "models" if tag.endswith("torch_vkops.compile"):
            return [(_COMPILED, row.name.partition(" on the device")[0], "fastest")]
        case "models" if tag == "host to host":
            return [(_MODELS, "CNNs, host to host", "ncnn")]
        case "models":
            return [(_MODELS, tag, "inductor" if "inductor" in row.ratios else "fastest")]
        case "eager" if tag == "CNNs":
            return [(_MODELS, "CNNs, eager", "eager")]
        case "eager":
            return [(_OPERATORS, "host time of small operators", "eager")]
        case "work" if tag == "torch.compile":
            return [(_LIBRARIES, row.name.partition(" batch")[0], "fastest")]
        case "work":
            return [(_MODELS, f"library models, {tag}", "eager")]
        case "lengths" | "decode":
            return [(_MODELS, f"{suite}, {tag.partition(',')[0]}", "eager")] if tag.endswith("new lengths") else []
        case "language" if tag == "1 to 16 rows":
            return [(_OPERATORS, f"matmul, {tag}", "torch")]
        case "language":
            return [(_LANGUAGE, tag, column) for column in row.peers]
        case "host":
            return [(_OPERATORS, f"host time of add, {tag}", "eager")]
        case "dropin" if tag == "batch 1":
            return [(_OPERATORS, "CPU tensors, batch 1", "torch")]
        case "memory":
            return [(_MODELS, "peak memory, theirs over ours", "eager")]
        case "conv":
            return [(_OPERATORS, "conv2d, bias, relu: all layers", "torch"), (_OPERATORS, f"conv2d {tag}", "bare")]
        case "depthwise":
            return [(_OPERATORS, "depthwise conv2d", "bare")]
        case "matmul":
            kind = "one row" if row.name.split()[1].startswith("1x") else row.name.split()[-1]
            return [(_OPERATORS, f"matmul, {kind}", "torch")]
    return [(_OPERATORS, _TITLES.get(suite, suite), "torch")]


def bars(report: Record) -> dict[Bar, list[float]]:
    """Returns the ratios of the cases behind each bar, with the bars in drawing order."""
    found = defaultdict(list)
    for name in reports.names(report):
        for row in reports.rows(report["suites"][name]):
            for section, label, column in _bars_of(name, row):
                if column in row.ratios:
                    found[Bar(section, label, reports.peer_name(report, name, column))].append(row.ratios[column])
    order = (_LIBRARIES, _LANGUAGE, _COMPILED, _MODELS, _OPERATORS)
    return dict(sorted(found.items(), key=lambda item: order.index(item[0].section)))


def _notes(report: Record) -> str:
    """Returns the caption, which covers what the bars do not show."""
    rows = [row for suite in report["suites"].values() for row in reports.rows(suite)]
    notes = ["A bar is the geometric mean of its cases, which are the dots."]
    if "start" in report["suites"] and (first := reports.summary(report, "start")):
        notes.append(f"ResNet-50's first result takes {first[0]['result']} s with empty caches.")
    if tuned := [name for name, suite in report["suites"].items() if any(row.untuned for row in reports.rows(suite))]:
        notes.append(f"\nThe autotuner is on for: {', '.join(tuned)}.")
    if missing := sum(row.value is None for row in rows):
        notes.append(f"\nLEFT OUT: {missing} of {len(rows)} cases, which failed or were wrong.")
    return " ".join(notes)


def _draw_bar(axes: Any, y: float, bar: Bar, ratios: list[float]) -> None:
    mean, edge = statistics.geometric_mean(ratios), axes.get_yaxis_transform()
    colour = _WIN if mean >= 1 else _LOSS
    axes.barh(y, mean - 1, left=1, height=0.68, color=colour, zorder=2)
    if len(ratios) > 1:
        axes.scatter(ratios, [y] * len(ratios), s=9, color=_INK, alpha=0.55, linewidths=0, zorder=4)
    axes.text(-0.015, y, bar.label, transform=edge, ha="right", va="center", color=_INK)
    number = f"{mean:.{max(0, (2 if mean >= 1 else 1) - math.floor(math.log10(mean)))}f}\N{MULTIPLICATION SIGN}"
    axes.text(1.105, y, number, transform=edge, ha="right", va="center", color=colour, weight="bold")
    axes.text(1.12, y, bar.peer, transform=edge, va="center", color=_FAINT, size=9)


def draw(report: Record) -> figure.Figure:
    found = bars(report)
    lines = max(len(found) + 1.3 * len({bar.section for bar in found}), 3)
    height = _ABOVE + _BELOW + _LINE * lines
    picture = figure.Figure((_WIDTH, height), dpi=130, facecolor="white")
    axes = picture.add_axes((0.255, _BELOW / height, 0.5, _LINE * lines / height))
    every = [1 / 1.6, 1.6, *(ratio for ratios in found.values() for ratio in ratios)]
    low, high = min(every) / 1.2, max(every) * 1.2
    axes.set(xscale="log", xlim=(low, high), ylim=(lines + 0.1, 0.1), yticks=[])
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if math.log10(high / low) < 3.5 else (1,)))
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(axis="x", color="#e2e2e2", zorder=0)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.axvspan(low, 1, color=_LOSS, alpha=0.06, linewidth=0)
    axes.axvline(1, color=_INK, linewidth=1.2, zorder=3)
    for words, side, shift, colour in (("← we lose", "right", -6, _LOSS), ("we win →", "left", 6, _WIN)):
        where: Any = {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points"}
        axes.annotate(words, (1, 0), (shift, -22), ha=side, va="top", color=colour, weight="bold", **where)
    y, section = -0.5, ""
    for bar, ratios in found.items():
        if bar.section != section:
            y, section = y + 1.3, bar.section
            axes.text(-0.49, y, section, transform=axes.get_yaxis_transform(), va="center", weight="bold", color=_INK)
        y += 1
        _draw_bar(axes, y, bar, ratios)
    if not found:
        axes.text(0.5, 0.5, "No case in this run has a peer.", transform=axes.transAxes, ha="center", color=_FAINT)
    details = [report["driver"], f"torch {report['torch']} with {report['peer']}", report.get("date")]
    details.append(report.get("quick") and "quick, with tiny cases")
    title = f"torch_vkops against its peers on {report['device']}"
    picture.text(0.01, 1 - 0.15 / height, title, parse_math=False, va="top", size=13, weight="bold", color=_INK)
    picture.text(0.01, 1 - 0.45 / height, "; ".join(filter(None, details)), va="top", size=9, color=_FAINT)
    picture.text(0.01, 0.2 / height, _notes(report), va="top", size=8.5, color=_FAINT)
    return picture


def save(report: Record, path: Path) -> None:
    draw(report).savefig(path, bbox_inches="tight", pad_inches=0.15)
