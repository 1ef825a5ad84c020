"""Implements the methods of `torch.Event` and `torch.Stream` for the Vulkan device. All streams share its one queue.

torch's methods call the device guard, and a guard written in Python cannot implement them. The classes are patched in
place, so that earlier imports of them are patched too.
"""

import ctypes
import functools
import gc
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torch_vkops import runtime
from torch_vkops.torch_device import internals
from torch_vkops.torch_device.registration import DEVICE, NAME, check_device

if TYPE_CHECKING:
    from torch_vkops.runtime.events import Point

_points: weakref.WeakKeyDictionary[torch.Event, "Point"] = weakref.WeakKeyDictionary()  # for recorded events


def _check(*items: Any) -> None:
    """Raises unless each event or stream is None or is on the Vulkan device."""
    for item in items:
        if item is not None:
            check_device(item.device)


def _record(event: torch.Event, stream: torch.Stream | None = None) -> None:
    _check(event, stream)
    timed = "event_flag=0" not in torch.Event.__repr__(event)  # the only place where torch shows `enable_timing`
    _points[event] = runtime.context().events.record(timed)


def _has_passed(event: torch.Event) -> bool:
    return event not in _points or runtime.context().stream.query(_points[event].epoch)


def _wait_for(event: torch.Event) -> None:
    if event in _points:
        context = runtime.context()
        context.stream.wait(_points[event].epoch)
        context.faults.check()


def _elapsed_time(event: torch.Event, end_event: torch.Event) -> float:
    _check(end_event)
    if event not in _points or end_event not in _points:
        raise ValueError("Both events must be recorded before calculating elapsed time.")
    if not (_points[event].timed and _points[end_event].timed):
        raise ValueError("Both events must be created with argument 'enable_timing=True'.")
    if not (_has_passed(event) and _has_passed(end_event)):
        raise RuntimeError("Both events must be completed before calculating elapsed time. Call synchronize() first.")
    return runtime.context().events.milliseconds(_points[event], _points[end_event])


def _wait(event: torch.Event, stream: torch.Stream | None = None) -> None:
    """Implements `Event.wait`.

    Vulkan streams need no wait, since the queue runs in order. Another device's stream cannot wait, so the host does.
    """
    if stream is not None and stream.device.type != NAME:
        _wait_for(event)


def _is_idle(stream: torch.Stream) -> bool:
    context = runtime.context()
    return context.stream.query(context.events.record(timed=False).epoch)


def _record_event(stream: torch.Stream, event: torch.Event | None = None) -> torch.Event:
    event = torch.Event(DEVICE) if event is None else event
    _record(event, stream)
    return event


def _replace(owner: type, name: str, ours: Callable[..., Any]) -> None:
    """Patches a method so that it calls `ours` for Vulkan events or streams, and the original for others."""
    stock = getattr(owner, name)

    @internals.untraced
    @functools.wraps(stock)
    def method(item: Any, *args: Any, **kwargs: Any) -> Any:
        device = item.device
        return (ours if device is not None and device.type == NAME else stock)(item, *args, **kwargs)

    gc.get_referents(vars(owner))[0][name] = method  # `setattr` fails on a class defined in C
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def apply() -> None:
    _replace(torch.Event, "record", _record)
    _replace(torch.Event, "query", _has_passed)
    _replace(torch.Event, "synchronize", _wait_for)
    _replace(torch.Event, "elapsed_time", _elapsed_time)
    _replace(torch.Event, "wait", _wait)
    _replace(torch.Stream, "query", _is_idle)
    _replace(torch.Stream, "synchronize", lambda stream: runtime.context().synchronize())
    _replace(torch.Stream, "record_event", _record_event)
    _replace(torch.Stream, "wait_event", lambda stream, event: _check(event))
    _replace(torch.Stream, "wait_stream", lambda own, stream: _check(stream))
