"""Test planned shader on this device against the CPU, and print a report to paste into a bug report."""

import argparse
import contextlib
import dataclasses
import getpass
import os
import platform
import re
import textwrap
import time
from collections.abc import Sequence

import torch

import torch_vkops
from torch_vkops import config, runtime
from torch_vkops.execution.console import ProgressBar
from torch_vkops.ops.common.conformance import Case
from torch_vkops.runtime.adapters import Adapter
from torch_vkops.tools.commands import info
from torch_vkops.tools.conformance import cases, runner

_PORTABLE = "float16,int64"  # disabling these features selects the portable build of each shader


def _anonymous(text: str) -> str:
    """Removes private details from `text`: the user's name, and all but the last component of each path."""
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(rf"{re.escape(home)}(?!\w)", "~", text)
    text = re.sub(r"(?<![\w.])(~|[A-Za-z]:)?[/\\]+([^\s/\\'\"]+[/\\]+)+", ".../", text)
    with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
    return text


def _print_system() -> None:
    settings = [
        f"`{name}={'(a path)' if name.endswith('_DIR') else _anonymous(value)}`"
        for name, value in sorted(os.environ.items())
        if name.startswith("VKOPS_")
    ]
    print("## torch_vkops check\n")
    print(f"- versions: torch_vkops {torch_vkops.__version__}, torch {torch.__version__}, ", end="")
    print(f"Python {platform.python_version()}\n- system: {platform.platform()}, {os.cpu_count()} cores")
    print(f"- settings: {', '.join(settings) or 'none'}\n- torch device: {torch_vkops.device()}", flush=True)


def _print_device(adapter: Adapter) -> None:
    for title, text in zip(info.DEVICE_COLUMNS, info.device_row(adapter), strict=True):
        print(f"- {title}: {text}")
    limits = dataclasses.asdict(adapter.limits) | {"max_allocation": adapter.max_allocation}
    print(f"- limits: {', '.join(f'`{name}={value}`' for name, value in limits.items())}", flush=True)


def _hint(failed: Sequence[Case], adapter: Adapter, prog: str) -> str:
    """Returns advice on which `VKOPS_DISABLE` settings might avoid the failures, the most specific first."""
    features = {case.feature for case in failed}
    if "coopmat" in features:  # without cooperative matrices, the same cases use the dot product
        features.add("float16_dot")
    suspects = sorted(features & adapter.features)
    suspects += [_PORTABLE] * (not adapter.limits.portable)
    if not suspects:
        return "No feature that `VKOPS_DISABLE` can switch off is to blame. A newer driver may help."
    settings = (f"`VKOPS_DISABLE={','.join([*sorted(config.disabled()), name])}`" for name in suspects)
    return f"Run `{prog} check` again with {', then with '.join(settings)}. A setting that passes is a workaround."


def _print_failure(title: str, failure: str) -> None:
    print(f"\n### FAILED: {title}\n\n{textwrap.indent(_anonymous(failure), '    ')}", flush=True)


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a case fails. Each line is printed as soon as it is known, in case the machine crashes."""
    _print_system()
    adapter = runtime.adapter()
    _print_device(adapter)
    start, planned = time.perf_counter(), cases.every()
    bar = ProgressBar(len(planned))
    failed: list[Case] = []
    with contextlib.closing(runner.Runner(slow=adapter.limits.software)) as device:
        for done, case in enumerate(planned):
            bar.say(case.title)
            try:
                with bar.shown():
                    failure = device.run(case.title)
            except runner.CannotOpen as error:
                _print_failure("opening the device", str(error))
                print(f"\n**{len(planned) - done} cases could not run.**\n\n{_hint(planned, adapter, arguments.prog)}")
                return 1
            except KeyboardInterrupt:
                print(f"\n**Interrupted in: {case.title}.** Before it, {len(failed)} of {done} cases failed.")
                raise
            bar.advance()
            if failure:
                _print_failure(case.title, failure)
                failed.append(case)
        if unclean := device.finish():
            _print_failure("closing the device", unclean)
    verdict = f"{len(failed)} of {len(planned)} cases failed" if failed else f"All {len(planned)} cases passed"
    print(f"\n**{verdict}**, in {time.perf_counter() - start:.0f} s.")
    if failed:
        print(f"\n{_hint(failed, adapter, arguments.prog)}")
    return int(bool(failed or unclean))
