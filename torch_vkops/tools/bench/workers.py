"""Worker processes that do their setup in parallel, and are then timed one at a time on an idle machine."""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_vkops.tools.child import Child, ChildExited, Receive, Send

Turn = Callable[[], torch.Tensor]  # blocks until nothing else is running, and returns the expected result
_EXIT_SECONDS = 30


class Outcome(NamedTuple):
    """What one side measured. `figures` is empty if its result was wrong, or if it raised or crashed (`failure`)."""

    figures: tuple[float, ...] = ()
    error: float = 0.0
    failure: str = ""
    counts: tuple[tuple[int, int], ...] = ()  # (launches, submits) for each figure of a compiled model


Side = Callable[[Turn], Outcome]


def attempt(side: Side, turn: Turn) -> Outcome:
    """Runs `side`, and turns any exception into a failed outcome."""
    try:
        with torch.no_grad():
            return side(turn)
    except Exception:
        return Outcome(failure=traceback.format_exc(limit=-8))


def _serve(side: Side, send: Send, receive: Receive) -> None:
    """Runs in the child. It sends None when it is ready for its turn, and finally the outcome."""

    def turn() -> torch.Tensor:
        send(None)
        return receive()

    send(attempt(side, turn))


class Worker:
    """Runs `side` in a child process, with `settings` added to the environment.

    A fallback warning would go unseen in the child's hidden output, so `VKOPS_FALLBACK` defaults to "error" there.
    """

    def __init__(self, side: Side, **settings: str) -> None:
        fallback = os.environ.get("VKOPS_FALLBACK", "error")
        self._child = Child(functools.partial(_serve, side), VKOPS_FALLBACK=fallback, **settings)
        self._outcome: Outcome | None = None

    def wait(self, seconds: float | None = None) -> None:
        """Blocks until the worker is ready for its turn, has finished or has failed. After `seconds`, it fails."""
        try:
            self._outcome = self._child.receive(seconds)
        except ChildExited as ended:
            self._outcome = Outcome(failure=str(ended))

    @property
    def finished(self) -> bool:
        return self._outcome is not None

    def step(self, expected: torch.Tensor) -> None:
        """Lets an unfinished worker measure until it waits for another turn, or finishes. Call `wait` first."""
        self._child.send(expected)
        self.wait()

    def take_turn(self, expected: torch.Tensor) -> Outcome:
        """Lets the worker take all its remaining measurements, and returns the outcome. Call `wait` first."""
        while self._outcome is None:
            self.step(expected)
        return self._outcome

    def request_exit(self) -> None:
        """Tells the worker to exit, without waiting for it. A worker that has not had its turn is killed."""
        self._child.request_exit(kill=self._outcome is None)

    def close(self) -> None:
        """Dismisses the worker and waits for it to exit, by which time it has saved its caches."""
        self.request_exit()
        with contextlib.closing(self._child), contextlib.suppress(ChildExited):
            self._child.join(_EXIT_SECONDS)
