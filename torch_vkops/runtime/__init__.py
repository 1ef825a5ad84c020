"""Vulkan alone, with no torch: the one device of this process, opened on first use.

The `vulkan` binding raises at import where there is no loader, so modules that use it are imported late.
"""

from __future__ import annotations

import functools
import os
import threading
from typing import TYPE_CHECKING

from torch_vkops import config
from torch_vkops.errors import NoDeviceError, VulkanError, warn
from torch_vkops.runtime.adapters import DRIVER_HELP, Adapter, choose

if TYPE_CHECKING:
    from torch_vkops.runtime.loader import Instance
    from torch_vkops.runtime.logical import Context

_lock = threading.RLock()
_instance: Instance | None = None
_context: Context | None = None
_forked = False


def instance() -> Instance:
    """The Vulkan instance. Raises `NoDeviceError` where there is no loader or driver."""
    global _instance
    if _forked:
        raise VulkanError(
            "Vulkan was in use before this process forked, and drivers do not survive a fork. "
            "Start worker processes with the 'spawn' method."
        )
    with _lock:
        if _instance is None:
            try:
                from torch_vkops.runtime.loader import Instance
            except OSError as error:
                raise NoDeviceError(f"The Vulkan loader is not installed.\n{DRIVER_HELP}") from error
            _instance = Instance(config.validate(), config.disabled())
        return _instance


@functools.cache
def _choice() -> Adapter | str:
    """The device to use, or the reason why there is none."""
    if config.device() == "none":
        return "Vulkan is switched off by VKOPS_DEVICE=none; unset it to use a device."
    try:
        return choose(instance().adapters, config.device())
    except NoDeviceError as error:
        return str(error)


def adapter() -> Adapter:
    """The device that this process uses, without opening it."""
    choice = _choice()
    if isinstance(choice, str):
        raise NoDeviceError(choice)
    return choice


def is_available() -> bool:
    return isinstance(_choice(), Adapter)


def opened() -> Context | None:
    """The context, if something has opened it."""
    return _context


def context() -> Context:
    global _context
    if _context is not None:
        return _context
    with _lock:
        if _context is None:
            chosen, owner = adapter(), instance()
            from torch_vkops.runtime.logical import Context

            if chosen.kind == "software" and not config.device():
                warn(
                    f"torch_vkops found no GPU and uses the software driver {chosen.name}, which is slow. "
                    "Run `python -m torch_vkops info` for help, or set VKOPS_DEVICE to choose it silently."
                )
            _context = Context(owner, chosen)
        return _context


def _after_fork() -> None:
    global _context, _forked, _lock
    _forked, _context, _lock = _instance is not None, None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
