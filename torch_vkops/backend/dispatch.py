"""The parts of torch's dispatcher that the layers above need and that have no public name."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_C: Any = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)

Overload = Any  # such as torch.ops.aten.add.Tensor
below_autograd = _C._AutoDispatchBelowAutograd
any_requires_grad = _C._any_requires_grad
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)


def schema(operator: Overload) -> Any:
    return operator._schema


def cpu_kernel(operator: Overload) -> Callable[..., Any]:
    """torch's CPU kernel, to be called on our tensors. Only for operators that touch no data."""
    return functools.partial(operator._handle.redispatch_boxed, _CPU)


def composite_kernel(operator: Overload) -> Callable[..., Any]:
    return functools.partial(operator._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def autograd_kernel(operator: Overload) -> Callable[..., Any]:
    """torch's generated autograd kernel, which is the same for every back end."""
    return functools.partial(operator._op_dk, _C.DispatchKey.Autograd)


def copy_lazy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """Marks `target` as lazily conjugated and negated if `source` is."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def untyped(storage: Any) -> torch.UntypedStorage:
    """Unlike `TypedStorage.untyped`, this does not warn of deprecation."""
    return storage._untyped_storage


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass with its own dispatch, such as a fake tensor, and so has no buffer of ours."""
    return _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)
