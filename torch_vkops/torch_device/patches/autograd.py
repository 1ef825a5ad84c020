"""Keeps autograd's engine from starting a thread for the Vulkan device, on a machine with no other accelerator.

At its first backward pass the engine starts a thread for each device that it can see, and from then on refuses to work
in a forked child. So the engine is started with the Vulkan device hidden, and passes that may reach the device run on
the calling thread. That also works if the first pass ran before this package was imported.
"""

import functools
import sys
import threading
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.torch_device import internals, module, registration

_autograd: Any = torch.autograd
_lock = threading.Lock()
_has_device_threads: bool | None = None  # whether torch has an accelerator of its own; None until the first pass


def _start_engine() -> None:
    """Starts the engine with an empty backward pass while the Vulkan device is hidden, if hiding it is safe."""
    global _has_device_threads
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        return  # compiled autograd takes over every pass: it starts no threads, and fails on an empty pass
    with _lock:
        if _has_device_threads is None:
            accelerated = internals.other_accelerator() is not None
            threads = [thread for thread in threading.enumerate() if thread.name != runtime.BACKGROUND_THREAD]
            others_may_need_the_guard = module.is_initialized() and len(threads) > 1
            if not accelerated and not others_may_need_the_guard:
                with registration.guard_hidden():
                    _autograd.Variable._execution_engine.run_backward((), (), False, False, (), True, True)
            _has_device_threads = accelerated


def apply() -> None:
    stock = _autograd._engine_run_backward

    @internals.untraced
    @functools.wraps(stock)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if _has_device_threads is None:
            _start_engine()
        if _has_device_threads or not module.is_initialized():
            return stock(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return stock(*args, **kwargs)

    _autograd._engine_run_backward = _autograd.graph._engine_run_backward = run_backward
