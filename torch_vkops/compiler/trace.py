"""Turns a graph from Dynamo or `torch.export` into a `Graph`, by running it on fake tensors of our device.

`make_fx` would patch `nn.Module` for all threads while it traces, and give up on a graph for one data-dependent node.
"""

import contextlib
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

from torch_vkops.compiler import autocast
from torch_vkops.compiler.aliasing import Regions
from torch_vkops.compiler.graph import Graph, Untraced, Value, name_of
from torch_vkops.compiler.host import on_device
from torch_vkops.dispatch.library import no_derivative
from torch_vkops.dispatch.registry import OVERRIDES
from torch_vkops.torch_device import internals, tensors, tracing
from torch_vkops.torch_device.registration import DEVICE
from torch_vkops.torch_device.tracing import (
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
_FAKE_RESULTS_KEPT = 8192


class Example(NamedTuple):
    """All that a trace depends on in a tensor. Those that share memory have the same number for it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    memory: int

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def describe(items: Sequence[Any], first_memory: int = 0) -> list[Any]:
    """An `Example` for each tensor. The other items stay as they are."""
    regions = Regions(item for item in items if isinstance(item, torch.Tensor))
    return [
        Example(tuple(item.shape), item.stride(), item.dtype, item.device, first_memory + (regions.find(item) or 0))
        if isinstance(item, torch.Tensor)
        else item
        for item in items
    ]


class _GraphBuilder(TorchDispatchMode):
    def __init__(self, graph: Graph, moving: bool) -> None:
        super().__init__()
        self._graph, self._moving = graph, moving
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.nodes: dict[int, tuple[Node, torch.Tensor]] = {}  # by the id of a tensor, which this keeps alive
        self._entered: list[Any] = []  # the operators that are being decomposed
        self._memories: dict[int, tuple[object, Any]] = {}  # the same for storages
        self._given: defaultdict[int, object] = defaultdict(object)  # the memories of the inputs
        self._autocast = False  # whether the CPU's autocast would see the next operator

    def fake(self, example: Example, node: Node) -> torch.Tensor:
        with self.fakes:
            fake = (example._replace(device=DEVICE) if self._moving else example).empty()
        if node.op == "placeholder":  # a write to one buffer may change another
            self._memories[id(fake.untyped_storage())] = self._given[example.memory], fake.untyped_storage()
        self._bind(fake, node)
        return fake

    def _memory(self, tensor: torch.Tensor) -> tuple[object, Any]:
        storage = tensor.untyped_storage()
        return self._memories.setdefault(id(storage), (object(), storage))

    def _bind(self, result: Any, node: Node) -> None:
        if isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, torch.Tensor):
                    self._bind(item, self._graph.fx.call_function(operator.getitem, (node, index)))
        elif isinstance(result, torch.Tensor):
            memory = self._memory(result)[0]
            node.meta["value"] = Value(
                tuple(result.shape), result.stride(), result.dtype, result.device == DEVICE, memory
            )
            self.nodes[id(result)] = (node, result)

    def faked(self, item: Any) -> Any:
        """A real tensor is a constant of the graph."""
        if not isinstance(item, torch.Tensor) or isinstance(item, FakeTensor):
            return item
        with internals.without_dispatch_modes():
            kept = item.detach().to(DEVICE if self._moving else item.device, copy=True)
            (example,) = describe([item])
        node = self._graph.fx.create_node("call_function", lambda: kept, name="constant")
        node.meta["identity"] = next(_serial)
        self._graph.constants.add(node)
        self.fake(example, node)
        return self.fake(example, self._graph.fx.call_function(aten.clone.default, (node,)))  # which may be written to

    def node_of(self, item: Any) -> Any:
        return self.nodes[id(item)][0] if isinstance(item, torch.Tensor) else item

    def _decomposition(self, function: Any, args: Sequence[Any]) -> Any:
        """Fake tensors lack our dispatch keys, so this does what the dispatcher would do for real ones."""
        if function in OVERRIDES and function not in self._entered and any(map(tensors.is_ours, args)):
            return OVERRIDES[function]
        return internals.is_composite(function) and internals.composite_kernel(function)

    @contextlib.contextmanager
    def _inside(self, function: Any) -> Iterator[None]:
        self._entered.append(function)
        try:
            with self:
                yield
        finally:
            self._entered.pop()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "prim":
            return function(*args)
        if function is aten._assert_tensor_metadata.default:
            return None
        args, kwargs = tracing.tree_map(self.faked, (args, kwargs or {}))
        if self._moving:
            kwargs = {name: on_device(item) for name, item in kwargs.items()}
        if function is aten.lift_fresh.default:
            return args[0]
        if not self._entered:
            with tracing.as_the_caller():
                self._autocast = self._moving and autocast.cpu_dtype() is not None
        if self._autocast and (dtypes := autocast.cast(function, args, kwargs)):
            return self._call_cast(function, iter(dtypes), args, kwargs)
        if parts := self._decomposition(function, args):
            with self._inside(function):
                return parts(*args, **kwargs)
        outs = [(item, item.shape) for item in internals.leaves(kwargs) if isinstance(item, torch.Tensor)]
        result = function(*args, **kwargs)
        resizes = any(item.shape != shape for item, shape in outs)
        if (
            resizes and torch.Tag.pointwise in function.tags and len(outs) == 1
        ):  # the fake kernel would leave it contiguous
            inputs = [item.expand(result.shape) for item in args if isinstance(item, torch.Tensor)]
            result.as_strided_(result.shape, tracing.pointwise_strides(*inputs))
        if result is None or any(isinstance(item, torch.Tensor) for item in internals.leaves(result)):
            args, kwargs = tracing.tree_map(self.node_of, (args, kwargs))
            node = self._graph.fx.create_node("call_function", function, args, kwargs, name=name_of(function))
            if resizes:
                node.meta["resizes"] = True
            self._bind(result, node)
        return result

    def _call_cast(self, function: Any, dtypes: Iterator[torch.dtype], args: Any, kwargs: Any) -> Any:
        """As under the CPU's autocast, which leaves alone the operators that this one calls."""
        self._autocast = False
        try:
            with self._inside(None):
                args, kwargs = internals.map_tensors(lambda tensor: tensor.to(next(dtypes)), (args, kwargs))
                return function(*args, **kwargs)
        finally:
            self._autocast = True


def _may_write(source: Node) -> bool:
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
    """Its values are fake tensors, or the nodes of results that are not known."""

    def __init__(self, source: GraphModule, graph: Graph, moving: bool) -> None:
        super().__init__(source)
        self._graph, self.recorder = graph, _GraphBuilder(graph, moving)

    def named(self, values: Any) -> Any:
        return map_aggregate(values, lambda item: self.recorder.node_of(self.recorder.faked(item)))

    def run_node(self, source: Node) -> Any:
        if source.op in ("placeholder", "get_attr", "output") or source.target in tracing.AUTOCAST_SWITCHES:
            return super().run_node(source)
        if source.target is tracing.SET_GRAD_ENABLED or source.target in tracing.INFERENCE_MODE_SWITCHES:
            return None
        given = self.fetch_args_kwargs_from_env(source)
        found: list[Any] = []
        map_aggregate(given, found.append)
        reason = "it uses a result that is not known ahead"
        if not any(isinstance(item, Node) for item in found):
            size, nodes = len(self._graph.fx.nodes), dict(self.recorder.nodes)
            try:
                with self.recorder.fakes, self.recorder, internals.below_autograd():  # composites arrive whole
                    return super().run_node(source)
            except Exception as error:  # if the fault is the model's, running it eagerly raises it again
                reason = f"it cannot be traced ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
            for node in reversed(self._graph.nodes[size:]):
                self._graph.fx.erase_node(node)
                self._graph.constants.discard(node)
            self.recorder.nodes = nodes
        call = functools.partial(_call_eagerly, Interpreter(self.module), source.op, source.target)
        args, kwargs = self.named(given)
        target = Untraced(call, reason, _may_write(source))
        return self._graph.fx.create_node("call_function", target, args, kwargs, name=name_of(source.target))


def _call_eagerly(interpreter: Interpreter, kind: str, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(interpreter, kind)(target, args, kwargs)


def trace(source: GraphModule, examples: Sequence[Any], weights: Sequence[int], moving: bool) -> Graph:
    """`examples` are from `describe`, and numbers keep their value. With `moving`, CPU tensors go to the device."""
    if any(name_of(node.target) in _DERIVATIVES for node in source.graph.nodes if node.op.startswith("call")):
        raise no_derivative("a compiled model")
    if len(FakeTensorMode.cache) > _FAKE_RESULTS_KEPT:  # torch keeps one for each operator and shape, with no bound
        FakeTensorMode.cache_clear()
    graph = Graph()
    tracer = _Tracer(source, graph, moving)
    inputs = [graph.fx.placeholder(f"input_{index}") for index in range(len(examples))]
    graph.weights = {inputs[index] for index in weights}
    with torch.inference_mode(False), torch.no_grad():
        fakes = [
            tracer.recorder.fake(example, node) if isinstance(example, Example) else example
            for example, node in zip(examples, inputs, strict=True)
        ]
        graph.fx.output(tuple(tracer.named(tracer.run(*fakes, enable_io_processing=False))))
    graph.prune()
    return graph
