"""The command line, which runs as `vkops` or as `python -m torch_vkops`."""

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

import torch_vkops
from torch_vkops import config
from torch_vkops.errors import VulkanError
from torch_vkops.tools.commands import bench, cache, check, demo, info, run

_AS_MODULE = "python -m torch_vkops"
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # the exit statuses that a shell gives for SIGINT and SIGPIPE


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description="PyTorch on any GPU through Vulkan.")
    parser.add_argument("--version", action="version", version=f"torch_vkops {torch_vkops.__version__}")
    parser.set_defaults(prog=prog)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (info, run, demo, check, bench, cache):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


def _fail(error: Exception) -> int:
    sys.stdout.flush()
    print(error, file=sys.stderr)
    return 1


def _is_closed_pipe(error: OSError) -> bool:
    """Windows reports a write to a closed pipe as EINVAL. It reports a bad path so too, but then names the file."""
    on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return on_windows or isinstance(error, BrokenPipeError)


def _run(arguments: argparse.Namespace) -> int:
    try:
        config.check()
    except ValueError as error:
        return _fail(error)
    try:
        return arguments.run(arguments)
    except (VulkanError, torch.OutOfMemoryError) as error:
        return _fail(error)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status, which is 1 for a wrong result, a bad setting or no usable device."""
    prog = "vkops" if Path(sys.argv[0]).stem == "vkops" else _AS_MODULE
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["run"]:  # the program gets Python's own handling of output, warnings and errors
        return run.run(_parser(prog).parse_args(words))
    # Print warnings without a file and line, since there is no user code to point at.
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n".replace(_AS_MODULE, prog)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        try:
            return _run(_parser(prog).parse_args(words))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        for stream in (sys.stdout, sys.stderr):  # either may be the pipe, and Python flushes both as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _PIPE_CLOSED
