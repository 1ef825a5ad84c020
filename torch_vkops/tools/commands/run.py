"""Run a Python program that was written for CUDA, with the Vulkan device in its place."""

import argparse
import os
import runpy
import sys
from multiprocessing import spawn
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
    sys.path.insert(0, os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(program)))
    if arguments.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")
    return 0
