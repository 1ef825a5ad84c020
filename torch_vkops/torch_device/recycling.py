"""Recycles the storage objects of eager results, since building one takes as long as the rest of a call.

A *shell* is a storage and a private tensor on it, which a result is a shallow copy of. Before each allocation, the
shells of the latest results are checked. One that nothing else refers to gives up its buffer, just as a freed storage
would, and waits for the next result of its layout. An older shell is dropped, and its storage then lives and dies like
any other. So no allocation and no statistic finds memory that is held only for recycling.
"""

from __future__ import annotations

import ctypes
import functools
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

import torch

from torch_vkops.runtime import allocator
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import tensors

_CHECKS = 16  # most results are dead after this many allocations
_LAYOUTS_KEPT = 256
_SOLE = 2  # what `getrefcount` gives for an attribute that has no other reference
_in_inference_mode = torch.is_inference_mode_enabled


class Shell:
    """`header` is the start of torch's C++ StorageImpl: its strong and weak reference counts, data pointer and size.

    `idle` and `references` are that header and the storage's Python reference count, when only the shell holds it.
    """

    __slots__ = ("checks", "header", "idle", "inference", "references", "spares", "storage", "tensor")
    checks: int  # how many are left

    def __init__(self, spares: Spares, buffer: Buffer, layout: tuple[Any, ...]) -> None:
        self.spares, self.inference = spares, _in_inference_mode()
        self.tensor = tensors.wrap(buffer, *layout)
        self.storage: Any = self.tensor.untyped_storage()
        self.header = _header_type().from_address(self.storage._cdata)
        self.idle, self.references = self.header.raw, getrefcount(self.storage)


Spares = list[Shell | None]
_watched: list[Shell] = []
_header_type = functools.cache(lambda: ctypes.c_char * (tensors.size_offset() + 8))


@functools.lru_cache(_LAYOUTS_KEPT)
def spares_for(layout: tuple[Any, ...]) -> Spares:
    """Returns the list of unused shells that all calls with a result of this layout share.

    It starts with None, which stands for no shell: where sizes keep changing, many layouts are used only once.
    """
    return [None]


def result(spares: Spares, buffer: Buffer, layout: tuple[Any, ...]) -> torch.Tensor:
    """Like `tensors.wrap(buffer, *layout)`. `spares` is from `spares_for(layout)`."""
    try:
        shell = spares.pop()
    except IndexError:
        shell = Shell(spares, buffer, layout)
    if shell is None:
        return tensors.wrap(buffer, *layout)
    if shell.inference is not _in_inference_mode():
        shell = Shell(spares, buffer, layout)
    shell.storage.buffer, shell.checks = buffer, _CHECKS
    tensor = shell.tensor.data  # a new tensor with its own version counter
    _watched.append(shell)
    return tensor


def _sweep(wanted: int) -> Buffer | None:
    """Frees the buffers of dead results, but returns one instead if it has the `wanted` size.

    With -1, it stops watching the others: one whose storage has been resized or weakly referenced may be dead too.
    A shell is in one list at most, so this may be interrupted or reentered.
    """
    global _watched
    shells, _watched, found = _watched, [], None
    for shell in shells:
        if shell.header.raw != shell.idle:
            shell.checks -= 1
            if shell.checks and wanted >= 0:
                _watched.append(shell)
        elif (
            not getweakrefcount(shell.storage)
            and getrefcount(shell.storage) == shell.references
            and shell.header.raw == shell.idle  # again: another thread may have swapped its storage for a tensor
        ):
            if shell.storage.buffer.span.asked == wanted and getrefcount(shell.storage.buffer) == _SOLE:
                found = shell.storage.buffer
            shell.storage.buffer = None
            shell.spares.append(shell)
    return found


allocator.sweeps.append(_sweep)
