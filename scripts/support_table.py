"""Rewrites the table at the end of docs/operators.md from the registry of kernels."""

import itertools
from pathlib import Path

from torch_vkops.dispatch import fallback
from torch_vkops.dispatch.registry import KERNELS

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARK = "<!-- scripts/support_table.py writes the rest of this page. -->\n"


def _names() -> list[str]:
    """An in-place form goes by its operator's name."""
    names = {
        operator.overloadpacket.__name__
        for operator, kernel in KERNELS.items()
        if getattr(kernel, "func", None) is not fallback.run
    }
    names -= {f"{name}_" for name in names} | {f"__i{name[2:]}" for name in names if name.startswith("__")}
    return sorted(names, key=lambda name: (name.lstrip("_"), name))


def page() -> str:
    rows = [
        f"| {initial} | {', '.join(f'`{name}`' for name in names)} |\n"
        for initial, names in itertools.groupby(_names(), key=lambda name: name.lstrip("_")[0])
    ]
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return f"{introduction}{MARK}\n| | `aten` operators |\n|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
