"""Ways to patch torch's built-in functions and classes, so that TorchScript and Dynamo still recognise them."""

import ctypes
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.torch_device import internals


class _Builtin:
    """Stands in for a built-in function. It compares equal to the original, since torch's tables may hold either."""

    def __init__(self, stock: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock, updated=())
        self._stock, self._replacement = stock, replacement

    @internals.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self._stock, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or self._stock == other

    def __hash__(self) -> int:
        return hash(self._stock)

    def __reduce__(self) -> Any:
        return self._stock.__name__


class TensorMethod(_Builtin):
    """Stands in for a built-in method of tensors. Dynamo would take a Python function for a subclass's own method."""

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        return self if tensor is None else types.MethodType(self, tensor)

    def __reduce__(self) -> Any:
        return getattr, (torch.Tensor, self._stock.__name__)


def replace_builtin(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Makes calls of a built-in function or tensor method go to `replacement`, which gets the original first."""
    stock = getattr(owner, name)
    patched = (TensorMethod if owner is torch.Tensor else _Builtin)(stock, replacement)
    if operator := torch.jit._builtins._find_builtin(stock):
        torch.jit._builtins._register_builtin(patched, operator)
    setattr(owner, name, patched)


def replace_function(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Makes calls of a Python function or method go to `replacement`, which gets the original first."""
    stock = getattr(owner, name)

    @internals.untraced
    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    setattr(owner, name, patched)


def replace_constructor(cls: type, replacement: Callable[..., Any]) -> None:
    """Makes calls of a class that is defined in C go to `replacement`, which gets the original constructor first.

    The class stays the same object, so `isinstance`, pickles and earlier imports still work. Its `__new__` cannot be
    replaced, so it gets another metaclass.
    """
    base: Any = type(cls)
    stock = functools.partial(base.__call__, cls)

    @internals.untraced
    def call(called: type, *args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs) if called is cls else base.__call__(called, *args, **kwargs)

    inherited = {name: vars(base)[name] for name in ("__doc__", "__module__")}  # new ones would hide the class's own
    metaclass = type(base.__name__, (base,), inherited | {"__call__": call})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(metaclass))
    type_field = id(cls) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # an object's header ends with it
    ctypes.c_void_p.from_address(type_field).value = id(metaclass)
