"""Run a Python program that was written for CUDA, with the Vulkan device in its place."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
import types
from multiprocessing import spawn
from pathlib import Path
from typing import Any

import torch_vkops
from torch_vkops.torch_device.patches.replacing import replace_function


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [-m] PROGRAM [ARGS ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as in python -m")
    parser.add_argument("words", metavar="PROGRAM [ARGS ...]", nargs=argparse.REMAINDER, help="as you give python them")
    parser.set_defaults(error=parser.error)


class _ReplacesCuda:
    """Calls `replace_cuda` when it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return torch_vkops.replace_cuda, ()


def _execute(program: str, is_module: bool) -> None:
    """Runs a module, a file, a folder or a zip file in a new `__main__`.

    `runpy`'s public functions restore the old one when they return, although threads and exit handlers still need it.
    """
    path, main = os.path.abspath(program), types.ModuleType("__main__")
    vars(main)["__builtins__"], sys.modules["__main__"] = builtins, main
    is_script = not is_module and pkgutil.get_importer(path) is None
    first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)) if is_script else path
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [first]  # in place of this command's own folder
    if is_script:
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    else:
        runpy._run_module_as_main(program if is_module else "__main__", is_module)  # type: ignore[attr-defined]


def run(arguments: argparse.Namespace) -> int:
    """Runs the program in this process as `python` would. Its exceptions, `SystemExit` included, pass through."""
    if not arguments.words:
        arguments.error("name the program to run")
    program = arguments.words[0]
    if not arguments.is_module and not os.path.exists(program):
        arguments.error(f"there is no file {program!r}. For a module, use -m")
    torch_vkops.replace_cuda()
    # A process that `multiprocessing` spawns unpickles this data before it imports the program.
    replace_function(spawn, "get_preparation_data", lambda stock, name: stock(name) | {"vkops": _ReplacesCuda()})
    sys.argv = list(arguments.words)
    _execute(program, arguments.is_module)
    return 0
