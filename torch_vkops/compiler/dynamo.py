"""The front end for `torch.compile(model, backend="vkops")`. `backend` is an entry point in pyproject.toml."""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from torch_vkops import runtime
from torch_vkops.compiler import executable, offsets, skipped, subclasses, trace, weights
from torch_vkops.compiler.executable import Executable, Settings
from torch_vkops.compiler.symbols import DynamicInputs, numbers_of
from torch_vkops.dispatch import library
from torch_vkops.errors import NoDeviceError
from torch_vkops.execution.bound import selector
from torch_vkops.torch_device import internals, tracing

TRACES_KEPT = 8  # for each Dynamo graph
STATES_KEPT = 8  # sets of module buffers that are kept for one set of parameters
_Addresses = tuple[int, ...]
_address_of = torch.Tensor.data_ptr


def _unwrap_floats(source: GraphModule) -> list[int]:
    """Rewrites `source` to take its dynamic floats as numbers, and returns the indices of those inputs.

    Dynamo passes a float that varies between calls as a 0-dim CPU tensor, on which the graph calls `item()`.
    """
    found = []
    for index, node in enumerate(source.graph.find_nodes(op="placeholder")):
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.is_cpu and example.dim() == 0 and node.users:  # noqa: SIM102
            if all(user.op == "call_method" and user.target == "item" for user in node.users):
                found.append(index)
                for user in list(node.users):
                    user.replace_all_uses_with(node)
                    source.graph.erase_node(user)
    return found


def _layouts(indices: Iterable[int], args: Sequence[Any]) -> tuple[Any, ...]:
    """Returns a key for the arguments at `indices`: each tensor's shape, strides and dtype, or a value's repr."""
    items = [args[index] for index in indices]
    return tuple([(a.shape, a.stride(), a.dtype) if isinstance(a, torch.Tensor) else repr(a) for a in items])


def _layout_check(indices: Sequence[int], args: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """Returns a fast test that another call has the same `_layouts` at `indices`."""
    rest = [index for index in indices if not isinstance(args[index], torch.Tensor)]
    tensors, values = selector([index for index in indices if index not in rest]), _layouts(rest, args)
    same = internals.layout_checker(tensors(args))
    return lambda args: same(*tensors(args)) and (not rest or _layouts(rest, args) == values)


class _BoundCall(NamedTuple):
    """An `Executable` bound to one set of weights, with what is needed to tell whether a later call can reuse it."""

    variant: Executable
    function: Callable[..., Any]
    stable: Callable[[Sequence[Any]], tuple[Any, ...]]  # selects the weights in `variant.stable` from the arguments
    state: weights.Weights  # watches the stable weights
    addresses: _Addresses  # the addresses of the stable weights
    identities: weights.Identities  # the objects that they were when they were bound
    same_layouts: Callable[[Sequence[Any]], bool]  # checks the static inputs that are not weights, or that are written

    def matches(self, args: Sequence[Any]) -> bool:
        """Returns whether `args` can reuse this binding. Every call runs it, so it must take only microseconds."""
        if not self.state.untouched() or not self.same_layouts(args):
            return False
        stable = self.stable(args)
        return self.identities.match(stable) or self.addresses == tuple(map(_address_of, stable))


class _Compiled:
    """The callable that the backend returns for one Dynamo graph.

    It traces the graph once, with the sizes that Dynamo left symbolic, and again only if a guard of that trace fails.
    It binds each trace to each set of weights, since Dynamo uses one graph for all modules of the same class. It also
    checks the weights' layouts, because some releases of Dynamo miss changes to them.
    """

    def __init__(self, source: GraphModule, examples: Sequence[Any], settings: Settings) -> None:
        self._source, self._settings, self._floats = source, settings, set(_unwrap_floats(source))
        for node in (nodes := list(source.graph.nodes)):
            if str(node.target) == "aten.shallow_copy_data_":  # torch 2.14's `x.data = y`, which passes do not know
                node.target = torch.Tensor.set_
        self._on_cpu = executable.is_on_cpu(internals.leaves([node.meta.get("example_value") for node in nodes]))
        state = [tracing.is_module_state(*pair) for pair in zip(nodes, examples, strict=False)]
        fakes = [float if i in self._floats else nodes[i].meta.get("example_value") for i in range(len(examples))]
        self._dynamic = DynamicInputs(fakes)
        self._static = [index for index in range(len(examples)) if index - len(examples) not in self._dynamic.indices]
        self._weights = [index for index in self._static if state[index]]
        self._grad_mode = [node.args[0] for node in nodes if node.target is tracing.SET_GRAD_ENABLED][-1:]
        self._variants: OrderedDict[int, tuple[Any, Executable, dict[_Addresses, _BoundCall]]] = OrderedDict()
        self._serial = itertools.count()
        self._states: dict[_Addresses, weights.Weights] = {}
        self._last: _BoundCall | None = None
        self._lock = threading.RLock()
        self._warn = executable.gradient_warning()

    @internals.untraced
    def __call__(self, *args: Any) -> Sequence[Any]:
        runtime.context()  # raises in a forked child, where the lock may never be released
        if torch.is_grad_enabled():
            self._warn()
        if self._floats:
            args = tuple([item.item() if index in self._floats else item for index, item in enumerate(args)])
        library.refuse_derivatives("a compiled model", args)
        call, numbers = self._last, numbers_of(self._dynamic.indices, args) if self._dynamic.indices else ()
        if call is None or not call.matches(args) or (numbers and not call.variant.accepts(numbers)):
            call = self._last = self._bind(args, numbers, self._weights)
        # If the call writes to a weight through another input that aliases it, treat all weights as ordinary inputs.
        if call.variant.written and call.state.overlaps([args[index] for index in call.variant.written]):
            call = self._bind(args, numbers, ())
        results = call.function(*[args[index] for index in call.variant.varying], *numbers)
        for enabled in self._grad_mode:
            torch.set_grad_enabled(bool(enabled))
        return results

    def _bind(self, args: Sequence[Any], numbers: Sequence[Any], weight_indices: Sequence[int]) -> _BoundCall:
        """Returns the binding for `args`. It traces if no trace accepts them, and refolds if weights have changed."""
        layouts = _layouts(range(len(args)), args)
        with self._lock:
            static = [layouts[index] for index in self._static], len(weight_indices)
            fitting = (key for key, (own, made, _) in self._variants.items() if own == static and made.accepts(numbers))
            if (key := next(fitting, None)) is None:
                examples, dynamic = trace.describe(args), (self._dynamic.names(args), self._dynamic.bounds)
                made = Executable(self._source, examples, weight_indices, self._on_cpu, self._settings, *dynamic)
                self._dynamic.learn(made.fixed)
                self._variants[key := next(self._serial)] = static, made, {}
                if len(self._variants) > TRACES_KEPT:
                    self._variants.popitem(last=False)
            self._variants.move_to_end(key)
            _, variant, bound = self._variants[key]
            pick = selector(variant.stable)
            addresses, own = tuple(map(_address_of, pick(args))), pick(layouts)
            state = self._states.get(addresses)
            if state is None or not state.unchanged(own):
                stable, forget = pick(args), functools.partial(self._forget, addresses)
                forget()
                self._forget_old_buffers(stable)
                state = self._states[addresses] = weights.Weights(stable, own, forget)
            call = bound.get(addresses)
            if call is None:
                function = variant.bind(lambda index: weights.detached(args[index], self._on_cpu), state.store)
                others = [index for index in self._static if index not in weight_indices or index in variant.written]
                identities = weights.Identities(pick(args))
                call = _BoundCall(variant, function, pick, state, addresses, identities, _layout_check(others, args))
                bound[addresses] = call
            return call

    def _forget_old_buffers(self, stable: Sequence[torch.Tensor]) -> None:
        """Evicts the oldest bindings that have the same parameters as `stable`, to stay within `STATES_KEPT`.

        A model may replace a buffer on every call. If its caller keeps the old buffers alive, nothing else frees their
        bindings.
        """
        parameters = {_address_of(weight) for weight in stable if isinstance(weight, torch.nn.Parameter)}
        alike = [addresses for addresses in list(self._states) if parameters and parameters.issubset(addresses)]
        for addresses in alike[: 1 - STATES_KEPT]:
            self._forget(addresses)

    def _forget(self, addresses: _Addresses) -> None:
        """Drops the bindings to the weights at `addresses`. It takes no lock, as the garbage collector may call it."""
        self._last = None
        self._states.pop(addresses, None)
        for _, _, bound in list(self._variants.values()):
            bound.pop(addresses, None)


def backend(
    source: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Sequence[Any]]:
    """Compiles one graph from Dynamo. With no usable device, the graph runs on the CPU as a reported fallback."""
    settings = executable.settings(mode, options)
    try:
        runtime.adapter()
    except NoDeviceError as error:
        return executable.without_device(source, str(error))
    compile_graph = functools.partial(offsets.compile_with_offsets, functools.partial(_Compiled, settings=settings))
    if not any(map(tracing.is_wrapper, examples)):
        return compile_graph(source, examples)
    unwrap = subclasses.unwrapper(examples)
    compiled = compile_graph(subclasses.with_inner_inputs(source, examples, "example_value"), unwrap(examples))
    return internals.untraced(lambda *args: compiled(*unwrap(args)))


skipped.watch(backend)
