"""Wraps the private dispatcher and autograd APIs of torch that the rest of the package needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import _pytree

_C: Any = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_has_cuda = torch.cuda.is_available
_forward_ad, _grad_enabled = torch.autograd.forward_ad, torch.is_grad_enabled

Function = TypeVar("Function", bound=Callable[..., Any])
Overload = Any  # such as torch.ops.aten.add.Tensor
below_autograd = _C._AutoDispatchBelowAutograd
without_autocast = _C._DisableAutocast
without_dispatch_modes = _C._DisableTorchDispatch
without_subclass_overrides = _C.DisableTorchFunctionSubclass
any_requires_grad = _C._any_requires_grad
fp32_precision = _C._get_fp32_precision_getter
parse_schema = _C.parse_schema
leaves = _pytree.tree_leaves
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)


def other_accelerator() -> torch.device | None:
    """Returns torch's own accelerator if one is available, whatever `replace_cuda` has made `torch.accelerator` say."""
    device = _C._accelerator_getAccelerator()
    if device is None:
        return None
    return device if (_has_cuda if device.type == "cuda" else getattr(torch, device.type).is_available)() else None


def layout_checker(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a fast test that its arguments are distinct, with the layouts, dtypes and flags of `tensors`."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def schema(operator: Overload) -> Any:
    return operator._schema


def may_write(operator: Overload) -> bool:
    """Returns False if no call of `operator` has `written_arguments`."""
    return operator._schema.is_mutable or "batch_norm" in operator._schema.name


def written_arguments(operator: Overload, named: dict[str, Any]) -> set[str]:
    """Returns the names of the arguments that a call writes to, given its arguments by name."""
    written = {p.name for p in operator._schema.arguments if p.alias_info and p.alias_info.is_write}
    name = operator._schema.name
    if "batch_norm" in name and named.get("training", "update_stats" in name):
        written |= {"running_mean", "running_var"} & named.keys()  # written, although the schema does not say so
    return written


def cpu_kernel(operator: Overload) -> Callable[..., Any]:
    """Returns an operator's CPU kernel, for use on Vulkan tensors. Only safe if it touches no tensor data."""
    return functools.partial(operator._handle.redispatch_boxed, _CPU)


def composite_kernel(operator: Overload) -> Callable[..., Any]:
    """Returns an operator's CompositeImplicitAutograd kernel."""
    return functools.partial(operator._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def is_composite(operator: Overload) -> bool:
    """Whether an operator has a CompositeImplicitAutograd kernel in the C++ dispatcher.

    The operator's own method for this also counts Python decompositions, on which `composite_kernel` would crash.
    """
    return _C._dispatch_has_kernel_for_dispatch_key(operator.name(), _C.DispatchKey.CompositeImplicitAutograd)


def is_only_for_cuda(operator: Overload) -> bool:
    has_kernel = functools.partial(_C._dispatch_has_computed_kernel_for_dispatch_key, operator.name())
    return has_kernel("CUDA") and not has_kernel("CPU")


def generic_kernel(operator: Overload) -> Callable[..., Any]:
    """Returns an operator's CompositeExplicitAutograd kernel, which calls other operators on any device type."""
    return functools.partial(operator._op_dk, _C.DispatchKey.CompositeExplicitAutograd)


def autograd_kernel(operator: Overload) -> Callable[..., Any]:
    """Returns an operator's generated autograd kernel, which is the same for every device type."""
    return functools.partial(operator._op_dk, _C.DispatchKey.Autograd)


def register_fake(library: torch.library.Library, operator: Overload, kernel: Callable[..., Any]) -> None:
    """Registers a fake kernel.

    `torch.library.register_fake` does the same but is slow, since it searches every loaded module for its caller.
    """
    entry = torch._library.simple_registry.singleton.find(operator.name())
    library._registration_handles.append(entry.fake_impl.register(kernel, __name__, lib=library))


def inductor(graph: Any, inputs: Any, options: dict[str, Any]) -> Any:
    """Compiles a graph with Inductor, the default `torch.compile` backend."""
    from torch import _inductor

    return _inductor.compile(graph, inputs, options)


def copy_lazy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """Marks `target` as lazily conjugated and negated if `source` is."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def untyped(storage: Any) -> torch.UntypedStorage:
    """Returns a `TypedStorage`'s untyped storage, without the deprecation warning of `TypedStorage.untyped`."""
    return storage._untyped_storage


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a `__torch_dispatch__` subclass, such as a fake tensor, and so has no Vulkan buffer."""
    return _C._dispatch_keys(tensor).has(_C.DispatchKey.Python) and not hasattr(type(tensor), "is_symbolic")


def differentiated(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call needs a gradient, or its tensors may carry tangents, as they do under `torch.func.jvp`."""
    return _forward_ad._current_level >= 0 or (_grad_enabled() and any_requires_grad(*args, **kwargs))


def asks_for_derivative(values: Sequence[Any]) -> bool:
    """Whether any value is a forward-mode dual tensor, or is being differentiated by `torch.func`.

    Unlike `requires_grad`, neither happens unless the user has asked for a derivative.
    """
    if _forward_ad._current_level < 0 and not _C._are_functorch_transforms_active():
        return False
    return any(
        (_C._functorch.is_gradtrackingtensor(value) and value.requires_grad)
        or (_forward_ad._current_level >= 0 and _forward_ad.unpack_dual(value).tangent is not None)
        for value in leaves(list(values))
        if isinstance(value, torch.Tensor)
    )


def counts_flops() -> bool:
    """Whether a `FlopCounterMode` is active. That mode can only count torch's own operators."""
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def intercepted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether autograd or a dispatch mode has to see a call."""
    return _C._len_torch_dispatch_stack() or differentiated(args, kwargs)


def untraced(function: Function) -> Function:
    """Makes Dynamo skip a function and all that it calls. After a graph break it would otherwise trace our kernels.

    Unlike `torch.compiler.disable`, this adds no overhead per call and does not import Dynamo.
    """
    frames = _C._dynamo.eval_frame
    if code := getattr(getattr(function, "func", function), "__code__", None):
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        )
    return function


def break_graph() -> None:
    """Forces a graph break if Dynamo is tracing.

    Call it first in an `untraced` function that user code calls directly, which Dynamo would otherwise inline.
    """
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()
