"""A function that runs in a fresh interpreter, where it may crash or hang, and exchanges messages with this one."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

Send = Callable[[object], None]
Receive = Callable[[], Any]  # raises EOFError once the child is dismissed
_DYING_SECONDS = 5  # a process that is stuck in a driver may outlast its killing


class ChildExited(Exception):
    """The child has died or been killed. The text is the end of its output, and then a line that says which."""


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _describe(status: int) -> str:
    """Formats an exit status. A crash gives a negated signal number, or on Windows an NTSTATUS such as 0xC0000005."""
    if status < 0:
        return f"{status} ({signal.strsignal(-status)})"
    return f"0x{status:08X}" if status >= 2**31 else str(status)


def serve() -> None:
    """The child. It lingers until it is dismissed, since tearing a device down would disturb another's timing."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    with contextlib.suppress(EOFError):
        function = pickle.load(sys.stdin.buffer)
        function(lambda message: _send(replies, message), lambda: pickle.load(sys.stdin.buffer))
    sys.stdin.buffer.read()


class Child:
    """Runs `function(send, receive)`, with `settings` added to the environment. Its output is hidden."""

    def __init__(self, function: Callable[[Send, Receive], None], **settings: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (see `close`)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as child; child.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **settings},
        )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self.send(function)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` tells why it has died
            _send(self._process.stdin, message)

    def receive(self, seconds: float | None = None) -> Any:
        try:
            message = self._messages.get(timeout=seconds)
        except queue.Empty:
            raise self._silent(seconds) from None
        if message is ChildExited:
            self.join(seconds)
            raise self._ended("its process ended with status 0")
        return message

    def request_exit(self, kill: bool = False) -> None:
        """Lets it leave, without waiting."""
        if kill:
            self._process.kill()
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def join(self, seconds: float | None = None) -> None:
        """Waits until it has left, and so has saved its caches. Raises `ChildExited` unless it left cleanly."""
        self.request_exit()
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise self._silent(seconds) from None
        if status:
            raise self._ended(f"its process ended with status {_describe(status)}")

    def close(self) -> None:
        """Kills it, if it is still there."""
        self.request_exit(kill=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)
        self._log.close()

    def _listen(self) -> None:
        with self._process.stdout as pipe, contextlib.suppress(Exception):  # a dying child may leave half a message
            while True:
                self._messages.put(pickle.load(pipe))
        self._messages.put(ChildExited)

    def _silent(self, seconds: float | None) -> ChildExited:
        self.request_exit(kill=True)
        return self._ended(f"its process gave no answer in {seconds:g} s, and was killed")

    def _ended(self, how: str) -> ChildExited:
        if not self._log.closed:
            self._log.seek(0)
            how = f"{self._log.read()[-2000:].decode(errors='replace').strip()}\n{how}"
        return ChildExited(how.strip())
