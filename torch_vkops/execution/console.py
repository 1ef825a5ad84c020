"""Tables and a progress bar for the terminal. They import rich on first use, since importing it is slow."""

import contextlib
import io
import sys
from collections.abc import Iterable, Iterator, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Formats a table that also pastes into Markdown. All columns but the first are right-aligned."""
    from rich import box, console, table

    grid = table.Table(box=box.MARKDOWN)
    for index, title in enumerate(header):
        grid.add_column(title, justify="right" if index else "left")
    for row in rows:
        grid.add_row(*map(str, row))
    text = io.StringIO()
    console.Console(file=text, width=400, markup=False, color_system=None, force_jupyter=False).print(grid)
    return text.getvalue().strip()


class ProgressBar:
    """A progress bar on stderr, if that is a terminal. It has no refresh thread, which would disturb timings."""

    def __init__(self, total: int) -> None:
        from rich import console, progress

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
        """Shows the bar, and buffers other output to stderr until the block ends. Nested bars stay hidden."""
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
        """Sets the text beside the bar."""
        self._progress.update(self._task, description=text, refresh=self._progress.live.is_started)

    def advance(self) -> None:
        self._progress.update(self._task, advance=1, refresh=self._progress.live.is_started)
