"""`torch.compile(model, backend="vkops")`. The package's metadata names `backend` as an entry point."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from torch_vkops import fallback, runtime
from torch_vkops.backend import dispatch, tracing
from torch_vkops.compiler import executable, weights
from torch_vkops.compiler.executable import Executable, Settings
from torch_vkops.errors import NoDeviceError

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


class _Call(NamedTuple):
    key: Any
    first_weight: int
    variant: Executable
    function: Callable[..., Any]


class _Compiled:
    """Traces for each set of input shapes, and binds that to each set of weights: modules of one class share this."""

    def __init__(self, source: GraphModule, examples: Sequence[Any], settings: Settings) -> None:
        self._source, self._settings = source, settings
        self._floats = _unwrap_floats(source)
        nodes = list(source.graph.nodes)
        self._on_cpu = executable.is_on_cpu(dispatch.leaves([node.meta.get("example_value") for node in nodes]))
        state = [tracing.is_module_state(*pair) for pair in zip(nodes, examples, strict=False)]
        self._weights = [index for index, is_state in enumerate(state) if is_state and index not in self._floats]
        self._others = [index for index in range(len(examples)) if index not in self._weights]
        self._grad_mode = [node.args[0] for node in nodes if node.target is tracing.SET_GRAD_ENABLED][-1:]
        self._variants: OrderedDict[Any, tuple[Executable, dict[_Addresses, Callable[..., Any]]]] = OrderedDict()
        self._states: dict[_Addresses, weights.Weights] = {}
        self._last: _Call | None = None
        self._lock = threading.RLock()
        self._warn = executable.gradient_warning()

    @dispatch.untraced
    def __call__(self, *args: Any) -> Sequence[Any]:
        runtime.context()  # raises in a forked child, where the lock may never be released
        if torch.is_grad_enabled():
            self._warn()
        if self._floats:
            args = tuple(item.item() if index in self._floats else item for index, item in enumerate(args))
        others = [args[index] for index in self._others]
        key = tuple([(a.shape, a.stride()) if isinstance(a, torch.Tensor) else repr(a) for a in others])
        # Checking hundreds of weights takes as long as a small model, so the last call's replay starts meanwhile.
        last, results = self._last, None
        if last and last.key == key and _address_of(args[last.variant.frozen[0]]) == last.first_weight:
            results = last.function(*[args[index] for index in last.variant.varying])
        with self._lock:
            variant, function = self._bound(key, args)
        if results is None or not last or function is not last.function:
            results = function(*[args[index] for index in variant.varying])
        for enabled in self._grad_mode:
            torch.set_grad_enabled(bool(enabled))
        return results

    def _bound(self, key: Any, args: Sequence[Any]) -> tuple[Executable, Callable[..., Any]]:
        variant, bound = self._variants.get(key) or self._add_variant(key, args)
        self._variants.move_to_end(key)
        frozen = [args[index] for index in variant.frozen]
        addresses = tuple(map(_address_of, frozen))
        state = self._states.get(addresses)
        if state is None or not state.unchanged(frozen):
            self._forget(addresses)
            self._forget_old_buffers(frozen)
            state = self._states[addresses] = weights.Weights(frozen, functools.partial(self._forget, addresses))
        function = bound.get(addresses)
        if function is None:
            function = variant.bind(lambda index: weights.detached(args[index], self._on_cpu), state.store)
            bound[addresses] = function
        harmless = frozen and variant.is_pure and not self._on_cpu
        self._last = _Call(key, addresses[0], variant, function) if harmless else None
        return variant, function

    def _add_variant(self, key: Any, args: Sequence[Any]) -> tuple[Executable, dict[_Addresses, Callable[..., Any]]]:
        self._variants[key] = Executable(self._source, args, self._weights, self._on_cpu, self._settings), {}
        if len(self._variants) > SHAPES_KEPT:
            self._variants.popitem(last=False)
        return self._variants[key]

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
