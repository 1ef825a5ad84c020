"""Reads and writes the checksummed cache files. Missing, damaged or unwritable files are never an error."""

import contextlib
import hashlib
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_vkops import config

MAX_BYTES = 64 << 20  # of one file's data
_FILES_KEPT = 8  # of each kind: devices, drivers and versions of this package may share a folder
_DRAFT_SECONDS = 3600  # a draft (a file still being written) older than this has been abandoned
_LOCK_SECONDS = 10
_RETRY_SECONDS = (0.01, 0.04, 0.2)  # the waits between attempts to replace a file
_DIGEST = hashlib.sha256().digest_size
_LOCK = "torch_vkops.lock"
_NAME = re.compile(r"(pipelines|tuning)(-[0-9a-f]{16}){1,2}\.bin(\.[0-9a-f]{16}\.draft)?")


class Entry(NamedTuple):
    """One of this package's files in the cache folder."""

    path: Path
    kind: str  # "pipelines", "tuning", "draft" or "lock"
    nbytes: int
    used: float  # when it was last read or written, as a `time.time()`


def entries(folder: Path) -> list[Entry]:
    """Lists this package's files in a folder, skipping other files, links and subfolders."""
    found = []
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir()):
            with contextlib.suppress(OSError):
                if (kind := _kind(path.name)) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append(Entry(path, kind, status.st_size, status.st_mtime))
    return found


def clear(folder: Path) -> list[Entry]:
    """Deletes this package's files in a folder, and returns the ones that it could delete."""
    return [entry for entry in entries(folder) if _remove(entry.path)]


def locate(name: str) -> Path | None:
    """Returns the path of a cache file, or None if that depends on a missing home or working folder."""
    try:
        return config.cache_dir().absolute() / name
    except (RuntimeError, KeyError, OSError):
        return None


def read(path: Path | None) -> bytes:
    """Returns a cache file's data, or empty bytes if the file is missing, too large or damaged."""
    if path is None:
        return b""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _DIGEST + MAX_BYTES:  # opening a FIFO would block
            return b""
        stored = path.read_bytes()
    except OSError:
        return b""
    if stored[:_DIGEST] != _digest(path, data := stored[_DIGEST:]):
        return b""
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used, for `_prune`
    return data


def write(path: Path | None, data: bytes) -> bool:
    """Replaces a cache file atomically, and returns whether that succeeded."""
    if path is None:
        return False
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _prune(path)
        draft.write_bytes(_digest(path, data) + data)
        _replace(draft, path)
    except OSError:
        return False
    finally:
        _remove(draft)
    return True


@contextlib.contextmanager
def locked(path: Path | None) -> Iterator[None]:
    """Holds the cache folder's lock, for a read-modify-write. If locking fails, the block runs unlocked."""
    import filelock  # deferred, since only tuning needs it

    with contextlib.ExitStack() as stack:
        if path:
            with contextlib.suppress(OSError, NotImplementedError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path.with_name(_LOCK), timeout=_LOCK_SECONDS))
        yield


def _kind(name: str) -> str | None:
    if match := _NAME.fullmatch(name):
        return "draft" if match[3] else match[1]
    return "lock" if name == _LOCK else None


def _digest(path: Path, data: bytes) -> bytes:
    # The name identifies device and driver, so a file copied from another one fails the check too.
    return hashlib.sha256(path.name.encode() + data).digest()


def _prune(new: Path) -> None:
    """Makes room for `new` by deleting the least recently used files, and abandoned drafts."""
    counts = Counter([_kind(new.name)])
    for path, kind, _, used in sorted(entries(new.parent), key=lambda entry: -entry.used):
        if path != new:
            counts[kind] += 1
            if counts[kind] > _FILES_KEPT or (kind == "draft" and used < time.time() - _DRAFT_SECONDS):
                _remove(path)


def _replace(draft: Path, path: Path) -> None:
    """Renames a draft. Windows refuses while a reader or a virus scanner briefly has either file open."""
    for seconds in _RETRY_SECONDS:
        try:
            return os.replace(draft, path)
        except PermissionError:
            time.sleep(seconds)
    os.replace(draft, path)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
