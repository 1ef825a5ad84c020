"""Show or clear the pipelines and autotuning results that are cached on disk."""

import argparse
import sys
import time
from collections.abc import Sequence

from torch_vkops.execution import console
from torch_vkops.runtime import disk


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="show by default")


def folder_line() -> str:
    return f"Cache folder: {disk.locate('') or 'none can be found, so nothing is kept; set VKOPS_CACHE_DIR'}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"


def _total(entries: Sequence[disk.Entry]) -> str:
    return f"{len(entries)} file{'s' * (len(entries) != 1)}, {_size(sum(entry.nbytes for entry in entries))}"


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a file could not be deleted."""
    folder = disk.locate("")
    print(folder_line())
    if folder is None:
        return 0
    if arguments.action == "clear":
        print(f"Deleted {_total(disk.clear(folder))}.", flush=True)
        if left := disk.entries(folder):
            print(f"Could not delete {', '.join(entry.path.name for entry in left)}.", file=sys.stderr)
        return int(bool(left))
    if entries := disk.entries(folder):
        rows = [(e.path.name, _size(e.nbytes), time.strftime("%Y-%m-%d", time.localtime(e.used))) for e in entries]
        print(f"\n{console.table(('file', 'size', 'last used'), rows)}\n")
        print(f"{_total(entries)}. `{arguments.prog} cache clear` empties the cache, which is rebuilt as needed.")
    else:
        print("It holds nothing of ours.")
    return 0
