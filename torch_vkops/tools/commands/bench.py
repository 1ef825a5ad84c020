"""Time operators and models against PyTorch on CUDA, or on the CPU if there is no CUDA."""

import argparse
import contextlib
import datetime
import importlib.util
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

import torch_vkops
from torch_vkops import runtime
from torch_vkops.execution.console import ProgressBar
from torch_vkops.tools.bench import measure, schedule, timing
from torch_vkops.tools.bench import report as reports
from torch_vkops.tools.bench.cases import BenchCase
from torch_vkops.tools.bench.report import Record
from torch_vkops.tools.bench.suites import SUITES
from torch_vkops.tools.bench.trials import Trial, lacks_library

_QUICK_SHRINK = 128  # --quick divides batch sizes by this
_NO_MATPLOTLIB = "A plot needs matplotlib: pip install matplotlib"


def _suite(name: str) -> str:
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", type=_suite, help=f"any of {', '.join(SUITES)}; all by default")
    add("--json", type=Path, metavar="FILE", help="where to write the results (benchmark.json)")
    add("--plot", type=Path, metavar="FILE", help="where to write the plot; a PNG beside the JSON by default")
    add("--tune", action="store_true", help="time with the autotuner on, as well as off")
    add("--quick", action="store_true", help="tiny cases, for software drivers and small boards")
    add("--match", default="", metavar="TEXT", help="run only the cases with this in their name")
    add("--setup-limit", type=float, metavar="SECONDS", help="fail a side that takes longer than this to get ready")
    add("--from", dest="stored", type=Path, metavar="FILE", help="show and plot this JSON instead of timing")


def _check_writable(option: str, path: Path) -> None:
    """Exits with a message unless `path` can be written. It leaves no new file behind."""
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise SystemExit(f"{option} must name a file in a folder that exists, but is {path}")
    try:
        new = not os.path.lexists(path)
        path.open("ab").close()
        if new:
            path.unlink()
    except OSError as error:
        raise SystemExit(f"{option} cannot write {path}: {error.strerror}") from None


def _plotter(requested: Path | None, source: Path, prog: str) -> Callable[[Record], None]:
    """Returns a function that plots a report, to the `requested` file or else beside the JSON file `source`.

    A `requested` file that cannot be written is an error, raised now rather than after a long run. If the default file
    cannot be written, the plot is skipped.
    """
    if not importlib.util.find_spec("matplotlib"):
        if requested:
            raise SystemExit(_NO_MATPLOTLIB)
        return lambda report: print(f"\n{_NO_MATPLOTLIB}, and then run: {prog} bench --from {source}")
    from torch_vkops.tools.bench import plot  # deferred: matplotlib is optional

    if requested:
        _check_writable("--plot", requested)
        if requested.suffix[1:].lower() not in plot.FORMATS:
            raise SystemExit(f"--plot must end in one of {', '.join(plot.FORMATS)}, but is {requested}")
    path = requested or source.with_suffix(".png")
    if path.resolve() == source.resolve():
        raise SystemExit(f"the plot would overwrite the JSON, {source}")

    def draw(report: Record) -> None:
        if not (requested or source.is_file()):  # the JSON went to something like /dev/null
            return
        try:
            plot.save(report, path)
        except OSError as error:
            if requested:
                raise SystemExit(f"--plot cannot write {path}: {error.strerror}") from None
            print(f"\nNo plot, since {path} cannot be written: {error.strerror}. Choose a file with --plot.")
        else:
            print(f"\nPlot: {path}")

    return draw


def _show_stored(arguments: argparse.Namespace) -> Record:
    """Prints the report that `--from` names, limited to the chosen suites, and returns it."""
    try:
        report = json.loads(arguments.stored.read_bytes())
        if absent := [name for name in arguments.suites if name not in report["suites"]]:
            raise SystemExit(f"the run in {arguments.stored} has no suite {absent[0]!r}")
        report["suites"] = {name: report["suites"][name] for name in arguments.suites or report["suites"]}
        texts = [reports.text(report, name) for name in report["suites"]]
        text = reports.heading(report) + "\n" + "".join(texts)
    except OSError as error:
        raise SystemExit(f"--from cannot read {arguments.stored}: {error.strerror}") from None
    except KeyError as error:
        raise SystemExit(f"--from needs the JSON of a run, but {arguments.stored} has no {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise SystemExit(f"--from needs the JSON of a run, but {arguments.stored} is not that: {error}") from None
    print(text, end="")
    return report


def _new_report(arguments: argparse.Namespace, bandwidth: float) -> Record:
    adapter, cuda = runtime.adapter(), timing.peer_device().type == "cuda"
    threads = torch.get_num_threads()
    peer = f"CUDA on {torch.cuda.get_device_name()}" if cuda else f"the CPU, {threads} thread{'s' * (threads > 1)}"
    return {
        "version": torch_vkops.__version__,
        "date": datetime.date.today().isoformat(),
        "device": adapter.name,
        "driver": adapter.driver,
        "torch": torch.__version__,
        "peer": peer,
        "cores": os.cpu_count(),
        "copy_gb_per_s": bandwidth / 1e3,
        "quick": arguments.quick,
        "judged": cuda and not arguments.quick and not arguments.match,
        "suites": {},
    }


def _chosen(arguments: argparse.Namespace, shrink: int) -> dict[str, list[BenchCase | Trial]]:
    """Returns the cases to run, by suite, and says which libraries they lack.

    A suite that lacks one is left out, unless the user has named it. Then the cases that need the library will fail.
    """
    suites = {
        name: cases
        for name in arguments.suites or SUITES
        if (cases := [case for case in SUITES[name].cases(shrink) if arguments.match in case.name])
    }
    if not suites:
        raise SystemExit(f"no case has {arguments.match!r} in its name")
    for name, cases in list(suites.items()):
        if missing := sorted({case.library for case in cases if lacks_library(case)}):
            effect = "has cases that will fail" if arguments.suites else "is left out"
            print(f"The suite {name} {effect}, since it needs: pip install {' '.join(missing)}", flush=True)
            if not arguments.suites:
                del suites[name]
    if not suites:
        raise SystemExit("no suite is left to run")
    return suites


def _measure(arguments: argparse.Namespace, path: Path) -> Record:
    """Runs the chosen cases and returns the report. The JSON is rewritten after each case, to survive a crash."""
    shrink = _QUICK_SHRINK if arguments.quick else 1
    suites = _chosen(arguments, shrink)
    _check_writable("--json", path)
    torch.manual_seed(0)
    bandwidth = measure.copy_bandwidth(shrink)
    report = _new_report(arguments, bandwidth)
    print(reports.heading(report), flush=True)
    left = {name: len(cases) for name, cases in suites.items()}
    rows: dict[str, list[measure.Row]] = {name: [] for name in suites}
    seconds = dict.fromkeys(suites, 0.0)
    bar = ProgressBar(sum(left.values()))
    with contextlib.closing(schedule.run(suites, bandwidth, arguments.tune, bar.say, arguments.setup_limit)) as results:
        while any(left.values()):
            start = time.perf_counter()
            with bar.shown():
                name, found = next(results)
            bar.advance()
            rows[name] += found
            left[name] -= 1
            seconds[name] += time.perf_counter() - start
            report["suites"][name] = reports.record(SUITES[name], rows[name], seconds[name])
            path.write_text(json.dumps(report, indent=1) + "\n")
            if not left[name]:
                print(reports.text(report, name), end="", flush=True)
    return report


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if one of our results is wrong or missing. A missed target does not affect the exit status."""
    if arguments.stored and (arguments.json or arguments.tune or arguments.quick or arguments.match):
        raise SystemExit("--from times nothing, so it goes only with suites and --plot")
    path = arguments.stored or arguments.json or Path("benchmark.json")
    if not path.name:
        raise SystemExit(f"the JSON must be a file, but is {path}")
    draw = _plotter(arguments.plot, path, arguments.prog)
    report = _show_stored(arguments) if arguments.stored else _measure(arguments, path)
    draw(report)
    return int(any(row.value is None for suite in report["suites"].values() for row in reports.rows(suite)))
