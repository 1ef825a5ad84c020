"""A progress bar that draws only when it is told to, so that no thread of its own disturbs a timing."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator


class Bar:
    """On standard error, if that is a terminal."""

    def __init__(self, total: int) -> None:
        from rich import console, progress  # deferred, as in tables.py

        self._progress = progress.Progress(
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(file=sys.stderr),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("", total=total)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Holds back what others write to standard error. They then see no terminal, and draw no bar of their own."""
        if not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        held = io.StringIO()
        try:
            with self._progress, contextlib.redirect_stderr(held):
                yield
        finally:
            sys.stderr.write(held.getvalue())

    def say(self, text: str) -> None:
        self._progress.update(self._task, description=text)
        if self._progress.live.is_started:
            self._progress.refresh()

    def advance(self) -> None:
        self._progress.advance(self._task)
