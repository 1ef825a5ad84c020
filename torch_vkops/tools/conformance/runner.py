"""Runs conformance cases in a child process, so that a driver crash or hang fails only one case."""

import traceback

from torch_vkops import runtime
from torch_vkops.errors import VulkanError
from torch_vkops.tools.child import Child, ChildExited, Receive, Send
from torch_vkops.tools.conformance import cases

_SECONDS, _SLOW_SECONDS = 120, 900  # the time limit for one case, on a GPU and on a software driver


class CannotOpen(Exception):
    """The child process could not open the device, so no case can run."""


def _serve(send: Send, receive: Receive) -> None:
    """Runs in the child. For each title received, it sends the case's failure and whether the device is usable."""
    by_title = {case.title: case for case in cases.every()}
    runtime.context()
    send(None)
    while True:
        case = by_title[receive()]
        try:
            send((case.compare()[1], True))
        except Exception as error:
            send((traceback.format_exc(limit=-3).strip(), not isinstance(error, VulkanError)))


class Runner:
    """Runs cases by title in a child process, which it restarts after a crash or a Vulkan error.

    A CPU fallback counts as a failure, since it means that no shader was tested.
    """

    def __init__(self, slow: bool) -> None:
        self._seconds = _SLOW_SECONDS if slow else _SECONDS
        self._child: Child | None = None

    def run(self, title: str) -> str:
        """Runs one case, and returns a description of its failure, or "" if it passed."""
        child = self._child or self._start()
        child.send(title)
        try:
            failure, usable = child.receive(self._seconds)
        except ChildExited as ended:
            failure, usable = str(ended), False
        if not usable:
            self.close()
        return failure

    def finish(self) -> str:
        """Waits for the child to exit, and returns what went wrong, or "" if it exited cleanly."""
        try:
            if self._child:
                self._child.join(self._seconds)
        except ChildExited as ended:
            return str(ended)
        return ""

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _start(self) -> Child:
        self._child = Child(_serve, VKOPS_FALLBACK="error")
        try:
            self._child.receive(self._seconds)
        except ChildExited as ended:
            raise CannotOpen(str(ended)) from None
        return self._child
