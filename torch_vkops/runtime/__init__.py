"""The Vulkan runtime, which knows nothing about tensors. This module opens the process's one device on first use.

Importing the `vulkan` binding raises if no Vulkan loader is installed, so modules that use it are imported lazily.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from typing import TYPE_CHECKING

from torch_vkops import config, errors
from torch_vkops.errors import AllocationError, NoDeviceError, VulkanError, warn
from torch_vkops.runtime import shutdown
from torch_vkops.runtime.adapters import DRIVER_HELP, Adapter, choose

if TYPE_CHECKING:
    from torch_vkops.runtime.loader import Instance
    from torch_vkops.runtime.logical import Context

BACKGROUND_THREAD = "vkops pipelines"  # the name of each thread of our own. They do not use torch
_lock = threading.RLock()
_instance: Instance | None = None
_opened: Context | None = None
_context: Context | None = None  # `_opened` while every thread may use it, so `context()` usually makes one test
_refusal = ""  # why this process can no longer use Vulkan
_started = _shutting_down = False


def _check_usable() -> None:
    """Raises if Vulkan can no longer be used, and ends the calling thread if it is a daemon during shutdown."""
    if _shutting_down and threading.current_thread().daemon:
        raise SystemExit  # ends this thread, silently
    if _refusal:
        raise VulkanError(_refusal)


def instance() -> Instance:
    """Returns the Vulkan instance, created on first use. Raises `NoDeviceError` if there is no loader or driver."""
    global _instance, _started
    _check_usable()
    with _lock:
        if _instance is None:
            try:
                _started = True
                from torch_vkops.runtime.loader import Instance

                _instance = Instance(config.validate(), config.disabled())
            except OSError as error:
                raise NoDeviceError(f"The Vulkan loader is not installed.\n{DRIVER_HELP}") from error
            except ImportError as error:
                raise NoDeviceError(
                    f"The Python package vulkan cannot be imported ({error}). Run: pip install vulkan"
                ) from error
            finally:
                _started = _instance is not None
        return _instance


@functools.cache
def _choice() -> Adapter | str:
    """Returns the device to use, or the reason why there is none."""
    if config.device() == "none":
        return "Vulkan is switched off by VKOPS_DEVICE=none; unset it to use a device."
    try:
        return choose(instance().adapters, config.device())
    except NoDeviceError as error:
        return str(error)


def adapter() -> Adapter:
    """Describes the device that this process uses, without opening it. Raises `NoDeviceError` if there is none."""
    choice = _choice()
    if isinstance(choice, str):
        raise NoDeviceError(choice)
    return choice


def is_available() -> bool:
    return isinstance(_choice(), Adapter)


def is_open() -> bool:
    return _opened is not None


def opened() -> Context | None:
    """Returns the context if the device is open, else None. Raises, like `context`, once Vulkan cannot be used."""
    _check_usable()
    return _opened


def lost(reason: str) -> VulkanError:
    """Marks the device as lost, and returns the error to raise. Every later use of the device raises the same."""
    global _context, _refusal
    _refusal = _refusal or f"the Vulkan device is lost and its tensors with it ({reason}); restart the process"
    _context = None
    return VulkanError(_refusal)


def context() -> Context:
    """Returns the process's `Context`, opening the device on first use."""
    global _context, _opened
    if _context is not None:
        return _context
    _check_usable()
    with _lock:
        if _opened is None:
            chosen, owner = adapter(), instance()
            from torch_vkops.runtime.logical import Context

            if chosen.kind == "software" and not config.device():
                warn(
                    f"torch_vkops found no GPU and uses the software driver {chosen.name}, which is slow. "
                    "Run `python -m torch_vkops info` for help, or set VKOPS_DEVICE to choose it silently."
                )
            try:
                _opened = Context(owner, chosen)
            except AllocationError as error:
                raise errors.OutOfMemoryError(f"Vulkan has too little memory to open {chosen.name}: {error}") from None
        if not (_refusal or _shutting_down):
            _context = _opened
        return _opened


def _after_fork() -> None:
    """Drops the parent's device in a forked child. If the parent has loaded a driver, the child cannot use Vulkan."""
    global _context, _opened, _refusal, _lock
    _context, _opened, _lock = None, None, threading.RLock()
    no_device = _choice.cache_info().currsize and not is_available()  # then nothing calls the driver again
    if _started and not no_device:
        shutdown.skip_native_exit_handlers()
        _refusal = (
            "Vulkan was in use before this process forked, and drivers do not survive a fork. "
            "Start worker processes with the 'spawn' method."
        )


@atexit.register  # at import, so that the exit handlers of the user's program run first
def _at_exit() -> None:
    """Waits for daemon threads and for the device at shutdown, and saves the pipeline cache."""
    global _context, _shutting_down
    _context, _shutting_down = None, True
    if _started:
        shutdown.wait_for_daemons()
    if _opened and not _refusal:
        with contextlib.suppress(VulkanError):
            _opened.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
