"""The pipeline that both entrances share: trace, run the passes, compute the constants, split, and replay."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_vkops import runtime
from torch_vkops.compiler import constants, host, passes, stages
from torch_vkops.compiler.graph import is_foreign, reads_raw_memory, touches, value
from torch_vkops.compiler.passes import batch_norm
from torch_vkops.compiler.segment import Segment, interpret
from torch_vkops.compiler.trace import trace
from torch_vkops.errors import warn
from torch_vkops.execution import bound, capture
from torch_vkops.torch_device import module, placeholders
from torch_vkops.torch_device.placeholders import NeedsHost
from torch_vkops.torch_device.registration import DEVICE

_MODES = {
    None: False,
    "default": False,
    "reduce-overhead": False,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": True,
}
listeners: list[Callable[[Sequence[str]], None]] = []  # each gets the notes of every graph that runs


class Settings(NamedTuple):
    tuned: bool
    skip: frozenset[str]


def settings(mode: str | None, options: Mapping[str, Any] | None) -> Settings:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, but got {mode!r}")
    others = dict(options or {})
    skip = others.pop("skip", ())
    skip = frozenset([skip] if isinstance(skip, str) else skip)
    if others:
        raise ValueError(f"the only option is 'skip', but got {', '.join(map(repr, others))}")
    if unknown := skip.difference(passes.NAMES):
        raise ValueError(f"skip takes any of {', '.join(passes.NAMES)}, but got {', '.join(map(repr, unknown))}")
    return Settings(_MODES[mode], skip)


def is_on_cpu(items: Sequence[Any]) -> bool:
    """Whether these are all CPU tensors, rather than some on our device."""
    devices = {item.device for item in items if isinstance(item, torch.Tensor)}
    if others := {device for device in devices if device != DEVICE and device.type != "cpu"}:
        raise RuntimeError(f"the compiler takes a model and inputs on {DEVICE} or the CPU, but found {others.pop()}")
    return DEVICE not in devices


def gradient_warning() -> Callable[[], None]:
    """A function that warns the first time that it is called."""
    message = "A compiled model is for inference, and its results carry no gradient. Call it under torch.no_grad()."
    return functools.cache(lambda: warn(message))


class Executable:
    """A graph for one layout of its inputs. It lists, by index, the inputs that each call passes (`varying`), those
    that a call may write to (`written`) or give a view of (`returned`), and the weights that it takes to be unchanged
    meanwhile (`settled`).
    """

    def __init__(
        self,
        source: GraphModule,
        examples: Sequence[Any],
        weights: Sequence[int],
        on_cpu: bool,
        settings: Settings,
        unfolded: frozenset[str] = frozenset(),
    ) -> None:
        """`examples` are from `trace.describe`, and `unfolded` names batch norms."""
        self._graph = graph = trace(source, examples, weights, moving=on_cpu)
        graph.may_fold = lambda name: name not in unfolded
        self._without = functools.lru_cache(2)(
            lambda more: Executable(source, examples, weights, on_cpu, settings, unfolded | more)
        )
        self._on_cpu, self._tuned = on_cpu, settings.tuned or bool(module.benchmark)
        passes.run(graph, settings.skip)
        self._stages: list[stages.Stage] | None = None
        inputs = graph.inputs
        used = [index for index, node in enumerate(inputs) if node.users]
        mutated, exposed = graph.mutated(), graph.exposed()
        self.input_count = len(inputs)
        self.written, self.returned = graph.inputs_in(mutated), graph.inputs_in(graph.returned())
        self.settled = [index for index in used if inputs[index] in graph.weights and index not in self.written]
        self._frozen = [index for index in used if inputs[index] in graph.constants]
        self.varying = [index for index in used if inputs[index] not in graph.constants]
        self._inputs = [inputs[index] for index in self.varying]
        self._sharing = host.Sharing(*map(self._among, (mutated | exposed, graph.viewed_raw(), mutated)))

    def _among(self, memories: set[object]) -> list[int]:
        return [index for index, node in enumerate(self._inputs) if touches(memories, node)]

    @property
    def is_pure(self) -> bool:
        """Whether a call is known to have no effect but its results. That takes one `bind`."""
        return self._stages is not None and not self.written and all(stage.replayed for stage in self._stages)

    def bind(self, weight: Callable[[int], torch.Tensor], store: constants.Store) -> Callable[..., Sequence[Any]]:
        """A function of the varying inputs. `weight` gives the frozen input with an index, on the device."""
        with torch.no_grad():
            self._stages = self._stages or self._dry_run()
            fixed = self._constants(weight, store)
            evidence = {name: fixed.pop(node) for node, name in self._graph.evidence.items()}
            if unfit := frozenset(name for name in evidence if not batch_norm.fits(evidence[name])):
                return self._without(unfit).bind(weight, store)
            if self._stages is None:
                self._stages = stages.split(self._graph, fixed, capture.Capture((), (), tuned=False))
        run = self._chained([self._function(stage, fixed) for stage in self._stages])
        return (lambda *inputs: host.round_trip(run, inputs, self._sharing)) if self._on_cpu else run

    def _constants(self, weight: Callable[[int], torch.Tensor], store: constants.Store) -> dict[Node, Any]:
        """An index out of range among them has to raise on every call, as in eager mode, so none is kept then."""
        faults = runtime.context().faults
        faults.settle()
        fixed = constants.compute(self._graph, weight, store)
        try:
            faults.settle()
        except BaseException:
            store.clear()
            raise
        return fixed

    def _dry_run(self) -> list[stages.Stage] | None:
        """Splits the graph without its real constants, so that all pipelines, theirs too, are created side by side."""
        inputs = self._graph.inputs
        needs_data = any(is_foreign(node.target) or reads_raw_memory(node) for node in self._graph.constants)
        if needs_data or not all(value(inputs[index]).on_device for index in self._frozen):
            return None
        collected = capture.Capture((), (), tuned=False)
        try:
            given = self._graph, lambda index: value(inputs[index]).placeholder_tensor(), constants.Store()
            fixed = placeholders.capturing(collected, constants.compute, *given)
        except NeedsHost:
            return None
        found, context = stages.split(self._graph, fixed, collected), runtime.context()
        context.pipelines.prepare(bound.recipes(collected.finish(()), context.limits))
        return found

    def _function(self, stage: stages.Stage, fixed: dict[Node, Any]) -> tuple[Any, ...]:
        """A stage's function, its inputs and outputs, and the values that are not needed after it."""

        def eagerly(*inputs: Any) -> list[Any]:
            with torch.no_grad(), host.moving() if self._on_cpu else contextlib.nullcontext():
                return interpret(stage.nodes, fixed | dict(zip(stage.inputs, inputs, strict=True)), stage.outputs)

        last = stage.nodes[-1]
        dead = [node for node in stage.inputs if all(user <= last for user in node.users)]
        function = Segment(stage.nodes, stage.inputs, stage.outputs, fixed, self._tuned) if stage.replayed else eagerly
        return function, stage.inputs, stage.outputs, dead

    def _chained(self, functions: Sequence[tuple[Any, ...]]) -> Callable[..., Sequence[Any]]:
        """Most graphs are a single stage, which then needs no table of values."""
        if len(functions) != 1 or not all(isinstance(result, Node) for result in self._results):
            return functools.partial(self._run, functions)
        (function, sources, outputs, _), notes = functions[0], self._graph.notes
        if not set(outputs).issuperset(self._results):
            return functools.partial(self._run, functions)
        taken, given = list(map(self._inputs.index, sources)), list(map(outputs.index, self._results))

        def run(*inputs: Any) -> Sequence[Any]:
            for listener in listeners:
                listener(notes)
            results = function(*[inputs[index] for index in taken])
            return [results[index] for index in given]

        return run

    def _run(self, functions: Sequence[tuple[Any, ...]], *inputs: Any) -> Sequence[Any]:
        for listener in listeners:
            listener(self._graph.notes)
        values = dict(zip(self._inputs, inputs, strict=True))
        for function, sources, outputs, dead in functions:
            values.update(zip(outputs, function(*[values[node] for node in sources]), strict=True))
            for node in dead:
                del values[node]
        return map_arg(self._results, values.__getitem__)

    @functools.cached_property
    def _results(self) -> tuple[Any, ...]:
        return tuple(self._graph.output.args[0])  # type: ignore[arg-type]
