"""Cache files with a checksum. A file that is missing, damaged or unwritable only costs the time to rebuild it."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

_DIGEST = hashlib.sha256().digest_size
_NAME = re.compile(r"(pipelines|tuning)(-[0-9a-f]{16}){1,2}\.bin(\.[0-9a-f]{16}\.draft)?")


class Entry(NamedTuple):
    path: Path
    kind: str  # "pipelines", "tuning" or "draft"
    nbytes: int
    used: float  # as `time.time` counts


def entries(folder: Path) -> list[Entry]:
    """Our files in a folder that may hold anything else too. Links and folders are never ours."""
    found = []
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir()):
            with contextlib.suppress(OSError):
                if (name := _NAME.fullmatch(path.name)) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append(Entry(path, "draft" if name[3] else name[1], status.st_size, status.st_mtime))
    return found


def clear(folder: Path) -> list[Entry]:
    """Deletes our files and returns them. Those that cannot be deleted are still among the `entries`."""
    return [entry for entry in entries(folder) if _remove(entry.path)]


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True


def _digest(path: Path, data: bytes) -> bytes:
    # The name identifies device and driver, so a file copied from another one fails the check too.
    return hashlib.sha256(path.name.encode() + data).digest()


def read(path: Path) -> bytes:
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    return stored[_DIGEST:] if stored[:_DIGEST] == _digest(path, stored[_DIGEST:]) else b""


def write(path: Path, data: bytes) -> None:
    """Replaces the file in one step, so that other processes see the old one or the new one."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_digest(path, data) + data)
            os.replace(draft, path)
