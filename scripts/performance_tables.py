"""Rewrites the marked parts of docs/performance.md from the run in docs/benchmark.json."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from torch_vkops.tools.bench import report as reports
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.report import Record

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
RUN = PAGE.with_name("benchmark.json")
_MOST_UNFOLDED = 30  # rows in a suite


def _table(lines: Sequence[dict[str, str]]) -> str:
    header, rows = reports.grid(lines)
    top, *rest = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([top, "|---" * len(header) + "|", *rest])


def _machine(report: Record) -> str:
    return (
        "The figures are for torch_vkops {version}, on {date}: {device} with driver\n"
        "{driver}, and {cores} cores. The peer is torch {torch} with {peer}.\nCopy ran at {copy_gb_per_s:,.0f} GB/s."
    ).format(**report)


def _with_untuned(cells: dict[str, str], tuned: str, untuned: str) -> dict[str, str]:
    """The untuned figure goes in brackets."""
    if untuned in cells:
        cells[tuned] += f" ({cells.pop(untuned)})"
    return cells


def _summary(report: Record) -> str:
    lines = []
    for name in reports.names(report):
        for index, line in enumerate(reports.summary(report, name)):
            if (verdict := line.pop("verdict", "met")) != "met":
                line["target"] += f": {verdict}"
            lines.append({"suite": "" if index else f"`{name}`"} | _with_untuned(line, "result", "untuned"))
    return _table(lines)


def _group(suite: str, row: Row) -> str:
    """The end of a row's name that it shares with the others of its table, or the tag of the large layers."""
    if row.tags == ["large"]:
        return "large"
    ending = re.search(r"(on the device, .*|host to host|fp\d+ batch \d+(, high)?)$", row.name)
    return ending[0] if ending and suite in ("models", "conv", "depthwise") else ""


def _suite(name: str, suite: Record) -> str:
    unit, groups = suite["unit"], defaultdict(list)
    for row in reports.rows(suite):
        cells, group = _with_untuned(reports.cells(row, unit), unit, f"untuned {unit}"), _group(name, row)
        hidden = {"case", "vs eager", "vs graph"} if "vs fastest" in cells else {"case"}
        first = {group or "case": row.name.removesuffix(group).removesuffix(" on the device").strip()}
        groups[group].append(first | {title: cell for title, cell in cells.items() if title not in hidden})
    parts = [*map(_table, groups.values()), *reports.failures(suite)]
    if len(suite["cases"]) > _MOST_UNFOLDED:
        parts = [f"<details><summary>{len(suite['cases'])} cases</summary>", *parts, "</details>"]
    return "\n\n".join([f"### {name}", *parts])


def _cases(report: Record) -> str:
    return "\n\n".join(_suite(name, report["suites"][name]) for name in reports.names(report))


def page(report: Record) -> str:
    text = PAGE.read_text(encoding="utf-8")
    for name, write in (("machine", _machine), ("summary", _summary), ("cases", _cases)):
        start, end = f"<!-- scripts/performance_tables.py writes the {name} -->\n", f"\n<!-- end of the {name} -->"
        text = f"{text[: text.index(start)]}{start}\n{write(report)}\n{text[text.index(end) :]}"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(json.loads(RUN.read_bytes())), encoding="utf-8")
