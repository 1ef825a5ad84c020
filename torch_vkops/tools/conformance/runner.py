"""Runs cases in a child process, so that a driver that crashes or hangs takes only one case with it."""

import traceback

from torch_vkops import runtime
from torch_vkops.errors import VulkanError
from torch_vkops.tools.child import Child, Ended, Receive, Send
from torch_vkops.tools.conformance import cases

_SECONDS, _SLOW_SECONDS = 120, 900  # for one case


class CannotOpen(Exception):
    """No case can run."""


def _serve(send: Send, receive: Receive) -> None:
    """For each title, sends what is wrong, and whether the device can still be trusted."""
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
    """Its methods return what went wrong, or nothing. A fallback is wrong, since then no shader was tested."""

    def __init__(self, slow: bool) -> None:
        self._seconds = _SLOW_SECONDS if slow else _SECONDS
        self._child: Child | None = None

    def run(self, title: str) -> str:
        child = self._child or self._start()
        child.send(title)
        try:
            fault, trusted = child.receive(self._seconds)
        except Ended as ended:
            fault, trusted = str(ended), False
        if not trusted:
            self.close()
        return fault

    def finish(self) -> str:
        try:
            if self._child:
                self._child.join(self._seconds)
        except Ended as ended:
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
        except Ended as ended:
            raise CannotOpen(str(ended)) from None
        return self._child
