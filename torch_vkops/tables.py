"""Text tables that read well in a terminal and paste into Markdown."""

import io
from collections.abc import Iterable, Sequence


def render(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is left-aligned and the others right-aligned."""
    # Deferred: importing rich takes longer than importing this whole package.
    from rich import box, console, table

    grid = table.Table(box=box.MARKDOWN)
    for index, title in enumerate(header):
        grid.add_column(title, justify="right" if index else "left")
    for row in rows:
        grid.add_row(*map(str, row))
    text = io.StringIO()
    console.Console(file=text, width=400, markup=False, color_system=None, force_jupyter=False).print(grid)
    return text.getvalue().strip()
