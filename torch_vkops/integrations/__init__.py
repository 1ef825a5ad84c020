"""Helps other libraries that refuse our device by name, and programs that ask for CUDA.

Each library has a module here, which is imported only after that library is. Its `PATCHES` gives a function for each of
the library's modules that it patches. They change only calls that name our device.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from types import ModuleType

from torch_vkops.integrations.importing import after_import

_LIBRARIES = ("diffusers", "kernels", "safetensors", "torch._dynamo", "torchao", "transformers", "ultralytics")


def _try(patch: Callable[[ModuleType], None], module: ModuleType) -> None:
    with contextlib.suppress(AttributeError):  # this release of the library lacks what we patch, so it is left alone
        patch(module)


def _integrate(name: str, library: ModuleType) -> None:
    for target, patch in importlib.import_module(f"{__name__}.{name}").PATCHES.items():
        after_import(target, functools.partial(_try, patch))


def apply() -> None:
    for library in _LIBRARIES:
        after_import(library, functools.partial(_integrate, library.removeprefix("torch._")))
