"""Subprocesses that get ready side by side, and then take turns to be timed on a quiet machine."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import IO, NamedTuple

import torch

Turn = Callable[[], torch.Tensor]  # blocks until nothing else runs, and gives the right result


class Outcome(NamedTuple):
    """There are no figures if the result was wrong, or if there was none."""

    figures: tuple[float, ...] = ()
    error: float = 0.0
    failure: str = ""


Side = Callable[[Turn], Outcome]


def attempt(side: Side, turn: Turn) -> Outcome:
    try:
        with torch.no_grad():
            return side(turn)
    except Exception:
        return Outcome(failure=traceback.format_exc(limit=-8))


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pickle.dump(message, pipe)
    pipe.flush()


def serve() -> None:
    """The subprocess. It lingers until its input closes, since tearing a device down would disturb the next turn."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print

    def turn() -> torch.Tensor:
        _send(replies, None)
        return pickle.load(sys.stdin.buffer)

    _send(replies, attempt(pickle.load(sys.stdin.buffer), turn))
    sys.stdin.buffer.read()


class Worker:
    """Runs `side`, with `settings` added to the environment. Its output is hidden, so a fallback is an error."""

    def __init__(self, side: Side, **settings: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (see `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as workers; workers.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"VKOPS_FALLBACK": "error", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **settings},
        )
        self._outcome: Outcome | None = None
        with contextlib.suppress(OSError):  # `wait` tells why it has died
            _send(self._process.stdin, side)

    def wait(self, *messages: object) -> None:
        """Until it is ready for its turn, or has failed."""
        assert self._process.stdout
        try:
            for message in messages:
                _send(self._process.stdin, message)
            self._outcome = pickle.load(self._process.stdout)
        except (EOFError, OSError):
            status = self._process.wait()
            self._log.seek(0)
            output = self._log.read()[-2000:].decode(errors="replace")
            self._outcome = Outcome(failure=f"{output}\nits process ended with status {status}")

    def take_turn(self, expected: torch.Tensor) -> Outcome:
        """Follows `wait`."""
        while self._outcome is None:
            self.wait(expected)
        return self._outcome

    def dismiss(self) -> None:
        """Lets it leave, without waiting. One that has not had its turn is killed."""
        assert self._process.stdin
        if self._outcome is None:
            self._process.kill()
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def close(self) -> None:
        """Waits until it has left, and so has saved its caches."""
        assert self._process.stdout
        self.dismiss()
        self._process.wait()
        self._process.stdout.close()
        self._log.close()
