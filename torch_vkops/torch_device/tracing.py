"""Wraps the private tracing APIs of torch (Dynamo, export, fake tensors) that the compiler needs."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.wrap import wrap_with_autocast
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import compute_elementwise_output_strides as pointwise_strides
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from torch_vkops.torch_device.registration import KEY

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "is_wrapper",
    "pointwise_strides",
    "tree_flatten",
    "tree_map",
    "tree_unflatten",
]

is_autocast_enabled, autocast_dtype = torch._C.is_autocast_enabled, torch._C.get_autocast_dtype
without_tracing = torch.utils._python_dispatch._disable_current_modes  # suspends the tracing dispatch modes
VALUE_DEPENDENT = DataDependentOutputException, DynamicOutputShapeException  # what fake tensors cannot compute
SET_GRAD_ENABLED = torch._C._set_grad_enabled
AUTOCAST_SWITCHES = torch.amp._enter_autocast, torch.amp._exit_autocast
AUTOCAST_BLOCK = wrap_with_autocast  # what export makes of the operators between those two
READ_INNER_TENSOR = "export.access_subclass_inner_tensor.default"  # how export reads a part of a wrapper subclass
# These calls appear in Dynamo's graphs. The compiler's trace ignores them, as it ignores changes of grad mode.
INFERENCE_MODE_SWITCHES = (
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)


def compile_lock() -> Any:
    """Returns the lock that Dynamo holds while it traces.

    Hold it around `torch.export`, which also patches the whole process but takes no lock.
    """
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def is_module_state(placeholder: Node, example: Any) -> bool:
    """Whether an input of one of Dynamo's graphs is a parameter or a buffer, or a part of one."""
    if isinstance(example, torch.nn.Parameter) or placeholder.meta.get("is_module_state"):
        return True
    source = getattr(placeholder, "_dynamo_source", None)
    return isinstance(example, torch.Tensor) and source is not None and "._buffers[" in source.name


def copy_graph(original: GraphModule, examples: Sequence[Any]) -> GraphModule:
    """Returns a copy of a graph, for which `is_module_state` still works. Dynamo's own must keep its inputs."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(original.graph, {}))
    for node, first, example in zip(graph.nodes, original.graph.nodes, examples, strict=False):
        node.meta["is_module_state"] = is_module_state(first, example)
    return GraphModule(original, graph)


def has_own_kernel(operator: OpOverload) -> bool:
    """Whether an operator has a kernel registered for the Vulkan device's own dispatch key."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), KEY)


def cpu_autocast_kernel(operator: OpOverload) -> Any:
    """Returns an operator's AutocastCPU kernel, or None if it has none."""
    key = torch._C.DispatchKey.AutocastCPU
    has_one = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return functools.partial(operator._op_dk, key) if has_one else None


def hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """Returns a module's dicts of forward pre-hooks and forward hooks."""
    return [module._forward_pre_hooks, module._forward_hooks]


def global_hooks() -> list[dict[int, Any]]:
    """Returns the dicts of forward pre-hooks and forward hooks that apply to every module."""
    return [torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks]


def dynamo_frames() -> Any:
    """Returns `torch._dynamo.convert_frame`, the module in which Dynamo compiles a frame."""
    from torch._dynamo import convert_frame

    return convert_frame


def around_frames(wrapper: Callable[[Mapping[str, Any], Callable[[], Any]], Any]) -> None:
    """Patches Dynamo's `_compile`, which compiles one frame. `wrapper` gets its arguments by name, and the call."""
    frames = dynamo_frames()
    original, signature = frames._compile, inspect.signature(frames._compile)

    @functools.wraps(original)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        return wrapper(signature.bind(*args, **kwargs).arguments, functools.partial(original, *args, **kwargs))

    frames._compile = compile_frame


def backend_in(wrapped: Any) -> Any:
    """Strips Dynamo's wrappers from a backend, and returns the function that was given to `torch.compile`."""
    while inner := getattr(wrapped, "_torchdynamo_orig_backend", None):
        wrapped = inner
    return getattr(wrapped, "compiler_fn", wrapped)


def is_past_limit(given: Mapping[str, Any]) -> bool:
    """Whether a frame has hit the recompile limit, so that Dynamo would silently stop compiling it for good.

    `given` holds the arguments of Dynamo's `_compile`, by name.
    """
    raises = given["one_graph"] or torch._dynamo.config.fail_on_recompile_limit_hit
    return not raises and dynamo_frames().exceeds_recompile_limit(given["cache_size"], given["compile_id"])[0]


def run_eagerly_this_time() -> Any:
    """Returns a result for Dynamo's `_compile` that leaves the frame uncompiled for this call only."""
    actions = torch._C._dynamo.eval_frame
    strategy = actions._FrameExecStrategy(actions._FrameAction.RUN_ONLY, actions._FrameAction.RUN_ONLY)
    return dynamo_frames().ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


@contextlib.contextmanager
def dynamo_settings() -> Iterator[None]:
    """A context in which Dynamo guards on forward hooks, global ones too. By default it misses later additions.

    To keep calls short, a module's other tables of hooks get no guard, and loading the arguments no profiler range.
    A module's float, such as an `eps`, is a constant until it first changes, even with `dynamic=True`: Dynamo makes a
    tensor of each dynamic float on every call.
    """
    guards: Any = torch._dynamo.guards.GuardBuilder
    guard_empty, builders = guards.EMPTY_NN_MODULE_HOOKS_DICT, set()
    names = (f"torch.nn.modules.module._global_forward_{kind}" for kind in ("pre_hooks", "hooks"))
    same_counts = [f"len({name}) == {len(table)}" for name, table in zip(names, global_hooks(), strict=True)]

    @functools.wraps(guard_empty)
    def guard_forward(builder: Any, guard: Any) -> None:
        if guard.name.endswith(("._forward_hooks", "._forward_pre_hooks")):
            guard_empty(builder, guard)
        if builder not in builders:
            builders.add(builder)
            builder.add_python_lambda_leaf_guard_to_root(same_counts, same_counts)

    variables: Any = torch._dynamo.variables.builder.VariableBuilder
    wrap_float, config = variables.wrap_symfloat, torch._dynamo.config

    def wrap_changed_float(builder: Any, number: float) -> Any:
        attribute = builder.source.guard_source.is_unspecialized_nn_module()
        # Dynamo's guard on a constant does not tell 0.0 from -0.0.
        with config.patch(assume_static_by_default=config.assume_static_by_default or (attribute and number != 0)):
            return wrap_float(builder, number)

    try:
        guards.EMPTY_NN_MODULE_HOOKS_DICT, variables.wrap_symfloat = guard_forward, wrap_changed_float
        with config.patch(skip_nnmodule_hook_guards=False, record_runtime_overhead=False):
            yield
    finally:
        guards.EMPTY_NN_MODULE_HOOKS_DICT, variables.wrap_symfloat = guard_empty, wrap_float


def graph_breaks() -> Counter[str]:
    """Counts this process's graph breaks so far, by reason."""
    return Counter(torch._dynamo.utils.counters["graph_break"])


def unsupported() -> tuple[type[Exception], ...]:
    """Returns the exception types after which Dynamo runs a frame eagerly."""
    return torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError
