"""Turns a graph from Dynamo or `torch.export` into a `Graph`, by running it on fake tensors of our device.

It does not use `make_fx`, which patches `nn.Module` for all threads while it traces, and rejects a whole graph because
of one data-dependent node.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate

from torch_vkops.compiler import autocast, subclasses
from torch_vkops.compiler.aliasing import Regions
from torch_vkops.compiler.graph import Graph, Untraced, Value, is_tensor, name_of, value
from torch_vkops.compiler.host import on_device
from torch_vkops.compiler.symbols import Symbols
from torch_vkops.dispatch.library import no_derivative
from torch_vkops.dispatch.registry import OVERRIDES
from torch_vkops.ops.common import images
from torch_vkops.ops.common.window import is_channels_last
from torch_vkops.torch_device import internals, symbolic, tensors, tracing
from torch_vkops.torch_device.autocast import suspended
from torch_vkops.torch_device.registration import DEVICE
from torch_vkops.torch_device.symbolic import SYMBOLIC
from torch_vkops.torch_device.tracing import (
    VALUE_DEPENDENT,
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
)

aten = torch.ops.aten
_serial = itertools.count()
_WRITERS = {"setitem", "__setitem__"}
_WRITERS |= {f"i{name}" for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()}  # noqa: SIM905
_DERIVATIVES = {"_make_dual", "make_dual", "_grad_increment_nesting", "_jvp_increment_nesting", "grad", "backward"}
# Their fake kernels return contiguous tensors, unlike the real ones.
_KEEP_CHANNELS_LAST = {aten.roll.default, aten.pixel_shuffle.default, aten.channel_shuffle.default}
_OFFSET_QUERIES = {"storage_offset", "sym_storage_offset"}  # both front ends leave these only in dynamic graphs
_FAKE_RESULTS_KEPT = 8192


class NeedsSizes(Exception):
    """Raised by a symbolic trace for a graph that only a trace with constant sizes can handle."""


class Example(NamedTuple):
    """The properties of an input tensor that a trace depends on. Tensors that share memory have the same `memory`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    memory: int

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def describe(items: Sequence[Any], first_memory: int = 0) -> list[Any]:
    """Returns `items` with each tensor replaced by its `Example`. Memories are numbered from `first_memory`."""
    regions = Regions(item for item in items if isinstance(item, torch.Tensor))
    return [
        Example(tuple(item.shape), item.stride(), item.dtype, item.device, first_memory + (regions.find(item) or 0))
        if isinstance(item, torch.Tensor)
        else item
        for item in items
    ]


@dataclasses.dataclass(eq=False)
class _Symbolic:
    """Holds a symbolic number in a node's arguments until the trace ends, since later guards may simplify it."""

    number: Any


class _GraphBuilder(TorchDispatchMode):
    """A dispatch mode that adds each operator call on fake tensors to a `Graph`, decomposed as on our device."""

    def __init__(self, graph: Graph, to_device: bool, environment: Any) -> None:
        super().__init__()
        self._graph, self.to_device = graph, to_device
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False, shape_env=environment)
        self._dispatcher: Any = symbolic.python_dispatcher if environment else contextlib.nullcontext
        # `nodes` and `_memories` are keyed by id, so they also hold the tensor or storage to keep its id in use.
        self.nodes: dict[int, tuple[Node, torch.Tensor]] = {}  # the node that computes each fake tensor
        self._entered: list[Any] = []  # the operators that are being decomposed
        self._memories: dict[int, tuple[object, Any]] = {}  # the memory token of each fake storage
        self._given: defaultdict[int, object] = defaultdict(object)  # the inputs' memory tokens, by `Example.memory`
        self.autocast = False  # whether autocast on the model's device would apply to the next operator

    def fake(self, example: Example, node: Node) -> torch.Tensor:
        """Returns a new fake tensor like `example`, and records it as the result of `node`."""
        with self.fakes:
            fake = (example._replace(device=DEVICE) if self.to_device else example).empty()
        if node.op == "placeholder":  # inputs that overlap share a memory, since a write to one changes the other
            self._memories[id(fake.untyped_storage())] = self._given[example.memory], fake.untyped_storage()
        self._bind(fake, node)
        return fake

    def _bind(self, result: Any, node: Node) -> None:
        """Records `result` as the value of `node`. Each tensor in a list or tuple gets a `getitem` node."""
        if isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, torch.Tensor):
                    self._bind(item, self._graph.fx.call_function(operator.getitem, (node, index)))
        elif isinstance(result, torch.Tensor):
            storage, is_ours = result.untyped_storage(), result.device == DEVICE
            memory, _ = self._memories.setdefault(id(storage), (object(), storage))
            node.meta["value"] = Value(tuple(result.shape), result.stride(), result.dtype, is_ours, memory)
            self.nodes[id(result)] = (node, result)

    def faked(self, item: Any) -> Any:
        """Adds a real tensor to the graph as a constant, and returns a fake tensor for it. Other items pass through."""
        if not isinstance(item, torch.Tensor) or isinstance(item, FakeTensor):
            return item
        with internals.without_dispatch_modes():
            kept = item.detach().to(DEVICE if self.to_device else item.device, copy=True)
            (example,) = describe([item])
        node = self._graph.fx.create_node("call_function", lambda: kept, name="constant")
        node.meta["identity"] = next(_serial)
        self._graph.constants.add(node)
        self.fake(example, node)
        # The graph uses a clone, since it may write to the tensor.
        return self.fake(example, self._graph.fx.call_function(aten.clone.default, (node,)))

    def node_of(self, item: Any) -> Any:
        if isinstance(item, SYMBOLIC):
            return _Symbolic(item)
        return self.nodes[id(item)][0] if isinstance(item, torch.Tensor) else item

    def _decomposition(self, function: Any, args: Sequence[Any]) -> Any:
        """Returns the kernel to trace in place of `function`, or False if `function` should become a node.

        Fake tensors lack our dispatch keys, so this chooses the kernel as the dispatcher would for real tensors.
        """
        if function in OVERRIDES and function not in self._entered and any(map(tensors.is_ours, args)):
            return OVERRIDES[function]
        if self.fakes.shape_env and (kernel := symbolic.python_kernel(function)):
            return kernel
        return internals.is_composite(function) and internals.composite_kernel(function)

    @contextlib.contextmanager
    def _inside(self, function: Any, casts: bool) -> Iterator[None]:
        """Enters this mode again, to trace the operators that `function` calls. Unless `casts`, autocast skips them."""
        self._entered.append(function)
        outer, self.autocast = self.autocast, self.autocast and casts
        try:
            with self:
                yield
        finally:
            self.autocast = outer
            self._entered.pop()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(tracing.is_wrapper, internals.leaves([args, kwargs]))):
            return NotImplemented  # the subclass then calls operators on its inner tensors
        if function.namespace == "prim":
            return function(*args)
        if function is aten._assert_tensor_metadata.default:
            return None
        args, kwargs = tracing.tree_map(self.faked, (args, kwargs or {}))
        if self.to_device:
            kwargs = {name: on_device(item) for name, item in kwargs.items()}
        if function is aten.lift_fresh.default:
            return args[0]
        if function is aten.detach_.default and self.node_of(args[0]).op != "placeholder":  # as in `torch.tensor`
            return args[0]
        if self.autocast and (rule := autocast.rule(function, self.to_device, args, kwargs)):
            with self._inside(None, casts=False):
                return rule(function, *args, **kwargs)
        if parts := self._decomposition(function, args):
            with self._inside(function, casts=self.to_device or parts is not OVERRIDES.get(function)):
                return parts(*args, **kwargs)
        outs = [(item, item.shape) for item in internals.leaves(kwargs) if isinstance(item, torch.Tensor)]
        with self._dispatcher():
            result = function(*args, **kwargs)
        resizes = any(item.shape != shape for item, shape in outs)
        # The fake kernel makes a resized `out` contiguous, whereas the real one follows the strides of the inputs.
        if resizes and torch.Tag.pointwise in function.tags and len(outs) == 1:
            inputs = [item.expand(result.shape) for item in args if isinstance(item, torch.Tensor)]
            result.as_strided_(result.shape, tracing.pointwise_strides(*inputs))
        if function in _KEEP_CHANNELS_LAST and result.numel() and is_channels_last(args[0]):
            result.as_strided_(result.shape, _real_strides(function, result, *args, **kwargs))
        if result is None or any(isinstance(item, torch.Tensor) for item in internals.leaves(result)):
            args, kwargs = tracing.tree_map(self.node_of, (args, kwargs))
            node = self._graph.fx.create_node("call_function", function, args, kwargs, name=name_of(function))
            if resizes:
                node.meta["resizes"] = True
            self._bind(result, node)
        return result


def _real_strides(function: Any, result: torch.Tensor, image: torch.Tensor, amounts: Any, dims: Any = ()) -> Any:
    """Returns the strides that the real kernel of one of `_KEEP_CHANNELS_LAST` gives for a channels-last image."""
    if function is not aten.roll.default:
        return torch.empty_like(result, memory_format=images.memory_format(image)).stride()
    for shift, dim in zip(amounts, dims, strict=False):  # it is a `cat` for each dimension
        size = image.shape[dim]
        start = -shift % size
        result = image = torch.cat([image.narrow(dim, start, size - start), image.narrow(dim, 0, start)], dim)
    return result.stride()


def _may_write(source: Node) -> bool:
    """Returns whether a node of the source graph may write to its arguments, judged by its schema or its name."""
    if isinstance(source.target, OpOverload):
        return internals.schema(source.target).is_mutable
    if source.op == "get_attr":  # such as a branch of `cond`
        part = operator.attrgetter(str(source.target))(source.graph.owning_module)
        return isinstance(part, GraphModule) and any(map(_may_write, part.graph.nodes))
    if isinstance(source.target, HigherOrderOperator):
        return any(_may_write(node) for node in source.all_input_nodes if node.op == "get_attr")
    if source.op == "placeholder":
        return False
    name, named = name_of(source.target), dict(source.kwargs)
    if inspect.isfunction(source.target):
        named |= zip(inspect.signature(source.target).parameters, source.args, strict=False)
    return name in _WRITERS or name.endswith("_") or named.get("out") is not None or bool(named.get("inplace"))


class _Tracer(Interpreter):
    """Runs the source graph under a `_GraphBuilder`. A node that cannot be traced becomes an `Untraced` node.

    The interpreter's values are fake tensors or, for results that are unknown until run time, nodes of the new graph.
    """

    def __init__(self, source: GraphModule, graph: Graph, builder: _GraphBuilder, symbols: Symbols) -> None:
        super().__init__(source)
        self._graph, self.builder, self._symbols, self.extra_traceback = graph, builder, symbols, False

    def as_nodes(self, values: Any) -> Any:
        """Returns the nested `values` with each tensor replaced by its node in the new graph."""
        return map_aggregate(values, self._as_node)

    def _as_node(self, item: Any) -> Any:
        if not tracing.is_wrapper(item):
            return self.builder.node_of(self.builder.faked(item))
        if any(map(symbolic.is_variable, (*item.shape, *item.stride()))):
            raise NeedsSizes(f"a {type(item).__name__} with symbolic sizes cannot be built")
        target = Untraced(subclasses.Rebuild(item), "its result is a tensor subclass", writes=False)
        parts = tuple(self._as_node(part) for _, part in subclasses.inner_tensors(item))
        return self._graph.fx.create_node("call_function", target, parts, name="rebuild")

    def run_node(self, source: Node) -> Any:
        if source.op in ("placeholder", "get_attr", "output") or source.target in tracing.AUTOCAST_SWITCHES:
            return super().run_node(source)
        if source.target is tracing.SET_GRAD_ENABLED or source.target in tracing.INFERENCE_MODE_SWITCHES:
            return None
        if source.target is tracing.AUTOCAST_BLOCK:
            given: Any = self.fetch_args_kwargs_from_env(source)[0]
            settings, body, operands = given[:4], given[4], given[5:]
            with torch.autocast(*settings):
                return _Tracer(body, self._graph, self.builder, self._symbols).run(*operands)
        with suspended() if self.builder.to_device else contextlib.nullcontext():  # ours is not for a CPU model
            return self._trace_node(source)

    def _trace_node(self, source: Node) -> Any:
        given, state = self.fetch_args_kwargs_from_env(source), autocast.state()
        self.builder.autocast = state.on_cpu if self.builder.to_device else state.on_device
        found: list[Any] = []
        map_aggregate(given, found.append)
        reason = "it uses a result that is unknown until run time"
        if source.users and name_of(source.target) in _OFFSET_QUERIES:
            reason = "a storage offset is unknown until run time"
        elif not any(isinstance(item, Node) for item in found):
            size, nodes = len(self._graph.fx.nodes), dict(self.builder.nodes)
            try:
                # Below autograd, composite operators reach the builder before PyTorch decomposes them.
                with self.builder.fakes, self.builder, internals.below_autograd():
                    result = super().run_node(source)
                if isinstance(result, torch.SymFloat) and not any(isinstance(item, torch.Tensor) for item in found):
                    return self._symbols.computed_by(source.target, given[0])  # type: ignore[arg-type]
                return result
            except Exception as error:  # if the model itself is at fault, the eager run raises the error again
                reason = f"it cannot be traced ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
                never_traced = isinstance(error, VALUE_DEPENDENT) or isinstance(source.target, HigherOrderOperator)
                if self._symbols.environment and not never_traced:
                    raise NeedsSizes(f"{name_of(source.target)}: with symbolic sizes {reason}") from error
            for node in reversed(self._graph.nodes[size:]):
                self._graph.fx.erase_node(node)
                self._graph.constants.discard(node)
            self.builder.nodes = nodes
        call = functools.partial(_call_eagerly, Interpreter(self.module), state, source.op, source.target)
        args, kwargs = self.as_nodes(given)
        target = Untraced(call, reason, _may_write(source))
        return self._graph.fx.create_node("call_function", target, args, kwargs, name=name_of(source.target))


def _call_eagerly(
    interpreter: Interpreter, state: autocast.AutocastState, kind: str, target: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with autocast.restored(state) if state.on_cpu or state.on_device else contextlib.nullcontext():
        return getattr(interpreter, kind)(target, args, kwargs)


def _use_expressions(graph: Graph, symbols: Symbols) -> None:
    """Replaces the symbolic numbers in a graph: by expressions in each `Value`, and by extra inputs in arguments."""

    def expression(item: Any) -> Any:
        if isinstance(item, torch.SymBool):
            return bool(item)  # adds a guard
        return symbolic.expression(item) if symbolic.is_variable(item) else symbolic.example(item)

    def argument(item: Any) -> Any:
        return graph.size(expression(item.number)) if isinstance(item, _Symbolic) else item

    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate(node.args, argument), map_aggregate(node.kwargs, argument)
        if is_tensor(node):
            shape, strides = (tuple(map(expression, sizes)) for sizes in (value(node).shape, value(node).strides))
            node.meta["value"] = dataclasses.replace(value(node), shape=shape, strides=strides)
    program, numbers = symbols.program, symbols.numbers
    evaluated = functools.cache(lambda size: program.evaluator([size])(numbers)[0])
    graph.example = lambda size: size if isinstance(size, int) else evaluated(size)


def trace(source: GraphModule, symbols: Symbols, weights: Sequence[int], to_device: bool) -> Graph:
    """Traces `source` for the examples of `symbols`. Numbers that are not symbolic become constants.

    `weights` are the indices of the inputs that are weights. With `to_device`, CPU tensors are traced as if they were
    on our device.
    """
    if any(name_of(node.target) in _DERIVATIVES for node in source.graph.nodes if node.op.startswith("call")):
        raise no_derivative("a compiled model")
    if len(FakeTensorMode.cache) > _FAKE_RESULTS_KEPT:  # torch's cache grows with each new shape, without limit
        FakeTensorMode.cache_clear()
    graph = Graph()
    builder, examples = _GraphBuilder(graph, to_device, symbols.environment), symbols.examples
    tracer = _Tracer(source, graph, builder, symbols)
    inputs = [graph.fx.placeholder(f"input_{index}") for index in range(len(examples))]
    graph.weights = {inputs[index] for index in weights}
    with torch.inference_mode(False), torch.no_grad():
        fakes = [
            builder.fake(example, node) if isinstance(example, Example) else example
            for example, node in zip(examples, inputs, strict=True)
        ]
        graph.fx.output(tuple(tracer.as_nodes(tracer.run(*fakes, enable_io_processing=False))))
    graph.prune()
    if symbols.environment:
        _use_expressions(graph, symbols)
    return graph
