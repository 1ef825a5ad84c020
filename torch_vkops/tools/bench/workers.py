"""Subprocesses that get ready side by side, and then take turns to be timed on a quiet machine."""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_vkops.tools.child import Child, Ended, Receive, Send

Turn = Callable[[], torch.Tensor]  # blocks until nothing else runs, and gives the right result
_LEAVING_SECONDS = 30


class Outcome(NamedTuple):
    """There are no figures if the result was wrong, or if there was none."""

    figures: tuple[float, ...] = ()
    error: float = 0.0
    failure: str = ""
    counts: tuple[tuple[int, int], ...] = ()  # of launches and submits, for each figure of a compiled model


Side = Callable[[Turn], Outcome]


def attempt(side: Side, turn: Turn) -> Outcome:
    try:
        with torch.no_grad():
            return side(turn)
    except Exception:
        return Outcome(failure=traceback.format_exc(limit=-8))


def _serve(side: Side, send: Send, receive: Receive) -> None:
    def turn() -> torch.Tensor:
        send(None)
        return receive()

    send(attempt(side, turn))


class Worker:
    """Runs `side`, with `settings` added to the environment. Its output is hidden, so a fallback is an error."""

    def __init__(self, side: Side, **settings: str) -> None:
        fallback = os.environ.get("VKOPS_FALLBACK", "error")
        self._child = Child(functools.partial(_serve, side), VKOPS_FALLBACK=fallback, **settings)
        self._outcome: Outcome | None = None

    def wait(self) -> None:
        """Until it is ready for its turn, or has failed."""
        try:
            self._outcome = self._child.receive()
        except Ended as ended:
            self._outcome = Outcome(failure=str(ended))

    def take_turn(self, expected: torch.Tensor) -> Outcome:
        """Follows `wait`."""
        while self._outcome is None:
            self._child.send(expected)
            self.wait()
        return self._outcome

    def dismiss(self) -> None:
        """Lets it leave, without waiting. One that has not had its turn is killed."""
        self._child.dismiss(kill=self._outcome is None)

    def close(self) -> None:
        """Waits until it has left, and so has saved its caches."""
        self.dismiss()
        with contextlib.closing(self._child), contextlib.suppress(Ended):
            self._child.join(_LEAVING_SECONDS)
