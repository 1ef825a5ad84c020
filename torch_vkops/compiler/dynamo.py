"""`torch.compile(model, backend="vkops")`. The package's metadata names `backend` as an entry point."""

import functools
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from torch_vkops import runtime
from torch_vkops.compiler import executable, skipped, trace, weights
from torch_vkops.compiler.executable import Executable, Settings
from torch_vkops.dispatch import fallback, library
from torch_vkops.errors import NoDeviceError
from torch_vkops.torch_device import internals, tracing

SHAPES_KEPT = 8
STATES_KEPT = 8  # of the buffers that go with one set of parameters
_Addresses = tuple[int, ...]
_address_of = torch.Tensor.data_ptr


def _unwrap_floats(source: GraphModule) -> list[int]:
    """Dynamo passes a float that varies as a tensor, whose `item` the graph takes. Returns the indices of these."""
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


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*indices) if len(indices) > 1 else lambda args: [args[index] for index in indices]


def _layouts(indices: Iterable[int], args: Sequence[Any]) -> tuple[Any, ...]:
    items = [args[index] for index in indices]
    return tuple([(a.shape, a.stride(), a.dtype) if isinstance(a, torch.Tensor) else repr(a) for a in items])


class _LastCall(NamedTuple):
    variant: Executable
    function: Callable[..., Any]
    settled: Callable[[Sequence[Any]], Sequence[Any]]  # picks the weights that it takes as settled
    state: weights.Weights  # of those
    addresses: _Addresses  # of those
    others: list[int]  # the indices of the other inputs
    layouts: tuple[Any, ...]  # of those

    def serves(self, args: Sequence[Any]) -> bool:
        """The quick test, which has to cost microseconds for hundreds of weights."""
        alike = self.state.untouched() and self.layouts == _layouts(self.others, args)
        return alike and self.addresses == tuple(map(_address_of, self.settled(args)))


class _Compiled:
    """Traces for each set of input shapes, and binds that to each set of weights: modules of one class share this.

    It checks the weights' layouts too, since some releases of Dynamo miss a change to them.
    """

    def __init__(self, source: GraphModule, examples: Sequence[Any], settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._floats = _unwrap_floats(source)
        nodes = list(source.graph.nodes)
        self._on_cpu = executable.is_on_cpu(internals.leaves([node.meta.get("example_value") for node in nodes]))
        state = [tracing.is_module_state(*pair) for pair in zip(nodes, examples, strict=False)]
        self._weights = [index for index, is_state in enumerate(state) if is_state and index not in self._floats]
        self._grad_mode = [node.args[0] for node in nodes if node.target is tracing.SET_GRAD_ENABLED][-1:]
        self._variants: OrderedDict[Any, tuple[Executable, dict[_Addresses, _LastCall]]] = OrderedDict()
        self._states: dict[_Addresses, weights.Weights] = {}
        self._last: _LastCall | None = None
        self._lock = threading.RLock()
        self._warn = executable.gradient_warning()

    @internals.untraced
    def __call__(self, *args: Any) -> Sequence[Any]:
        runtime.context()  # raises in a forked child, where the lock may never be released
        if torch.is_grad_enabled():
            self._warn()
        if self._floats:
            args = tuple(item.item() if index in self._floats else item for index, item in enumerate(args))
        library.refuse_derivatives("a compiled model", args)
        call = self._last
        if call is None or not call.serves(args):
            call = self._last = self._bound(args, self._weights)
        # A weight that changes during the call, through another tensor, is an input like any other.
        if call.variant.written and any(call.state.regions.find(args[i]) is not None for i in call.variant.written):
            call = self._bound(args, ())
        results = call.function(*[args[index] for index in call.variant.varying])
        for enabled in self._grad_mode:
            torch.set_grad_enabled(bool(enabled))
        return results

    def _bound(self, args: Sequence[Any], weight_indices: Sequence[int]) -> _LastCall:
        layouts = _layouts(range(len(args)), args)
        with self._lock:
            if (key := (layouts, len(weight_indices))) not in self._variants:
                made = Executable(self._source, trace.describe(args), weight_indices, self._on_cpu, self._settings)
                self._variants[key] = made, {}
                if len(self._variants) > SHAPES_KEPT:
                    self._variants.popitem(last=False)
            self._variants.move_to_end(key)
            variant, bound = self._variants[key]
            pick = _picker(variant.settled)
            addresses, own = tuple(map(_address_of, pick(args))), pick(layouts)
            state = self._states.get(addresses)
            if state is None or not state.unchanged(own):
                settled, forget = pick(args), functools.partial(self._forget, addresses)
                forget()
                self._forget_old_buffers(settled)
                state = self._states[addresses] = weights.Weights(settled, own, forget)
            call = bound.get(addresses)
            if call is None:
                function = variant.bind(lambda index: weights.detached(args[index], self._on_cpu), state.store)
                others = sorted({*range(len(args))}.difference(weight_indices).union(variant.written))
                call = _LastCall(variant, function, pick, state, addresses, others, _layouts(others, args))
                bound[addresses] = call
            return call

    def _forget_old_buffers(self, frozen: Sequence[torch.Tensor]) -> None:
        """A model may replace a buffer on each call, and its caller may keep them all."""
        parameters = {_address_of(weight) for weight in frozen if isinstance(weight, torch.nn.Parameter)}
        alike = [addresses for addresses in list(self._states) if parameters and parameters.issubset(addresses)]
        for addresses in alike[: 1 - STATES_KEPT]:
            self._forget(addresses)

    def _forget(self, addresses: _Addresses) -> None:
        """The garbage collector may call this anywhere, so it takes no lock."""
        self._last = None
        self._states.pop(addresses, None)
        for _, bound in list(self._variants.values()):
            bound.pop(addresses, None)


def backend(
    source: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Sequence[Any]]:
    settings = executable.settings(mode, options)
    try:
        runtime.adapter()
    except NoDeviceError as error:
        reason = str(error)

        def on_cpu(*args: Any) -> Any:
            fallback.report_no_device("the compiled model", reason)
            with torch.no_grad():
                return source(*args)

        return on_cpu
    return _Compiled(source, examples, settings)


skipped.watch(backend)
