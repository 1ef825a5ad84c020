"""Cache files with a checksum. A file that is missing, damaged or unwritable only costs the time to rebuild it."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST = hashlib.sha256().digest_size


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
