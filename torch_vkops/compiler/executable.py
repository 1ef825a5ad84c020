"""The steps that both front ends share: trace, run the passes, fold constants, split into stages, and replay."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_vkops import runtime
from torch_vkops.compiler import constants, garbage, host, passes, samples, stages
from torch_vkops.compiler.graph import is_foreign, reads_raw_memory, touches, value
from torch_vkops.compiler.passes import batch_norm
from torch_vkops.compiler.segment import DynamicSegment, Segment, interpret, listeners
from torch_vkops.compiler.symbols import Bounds, Names, Symbols
from torch_vkops.compiler.trace import NeedsSizes, trace
from torch_vkops.dispatch import fallback
from torch_vkops.errors import warn
from torch_vkops.execution import bound, capture
from torch_vkops.torch_device import internals, module, placeholders
from torch_vkops.torch_device.placeholders import NeedsHost
from torch_vkops.torch_device.registration import DEVICE

_AUTOTUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_MODES = (None, "default", "reduce-overhead", *_AUTOTUNING_MODES)


class Settings(NamedTuple):
    """Whether to autotune, and the names of the passes to skip."""

    tuned: bool
    skip: frozenset[str]


def settings(mode: str | None, options: Mapping[str, Any] | None) -> Settings:
    """Validates and parses the `mode` and `options` arguments of either front end."""
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, but got {mode!r}")
    others = dict(options or {})
    skip = others.pop("skip", ())
    skip = frozenset([skip] if isinstance(skip, str) else skip)
    if others:
        raise ValueError(f"the only option is 'skip', but got {', '.join(map(repr, others))}")
    if unknown := skip.difference(passes.NAMES):
        raise ValueError(f"skip takes any of {', '.join(passes.NAMES)}, but got {', '.join(map(repr, unknown))}")
    return Settings(mode in _AUTOTUNING_MODES, skip)


def is_on_cpu(items: Sequence[Any]) -> bool:
    """Returns True if all tensors in `items` are on the CPU, and False if any is on our device. Other devices raise."""
    devices = {item.device for item in items if isinstance(item, torch.Tensor)}
    if others := {device for device in devices if device != DEVICE and device.type != "cpu"}:
        raise RuntimeError(f"the compiler takes a model and inputs on {DEVICE} or the CPU, but found {others.pop()}")
    return DEVICE not in devices


def gradient_warning() -> Callable[[], None]:
    """Returns a function that warns, on its first call only, that a compiled model gives no gradients."""
    message = "A compiled model is for inference, and its results carry no gradient. Call it under torch.no_grad()."
    return functools.cache(lambda: warn(message))


def without_device(source: GraphModule, reason: str) -> Callable[..., Sequence[Any]]:
    """Returns a function that runs `source` on the CPU, and reports the lack of a device as a fallback."""

    def run(*args: Any) -> Sequence[Any]:
        fallback.report_no_device("the compiled model", reason)
        with torch.no_grad():
            return source(*args)

    return run


class Executable:
    """A graph that is traced and optimised once, for all the inputs that it `accepts`. `bind` supplies its weights.

    Four attributes list inputs by index: `varying` must be passed on each call, `written` may be written by a call,
    `returned` may share memory with a result, and `stable` are the weights that must not change during a call.
    """

    @garbage.collecting_rarely()
    def __init__(
        self,
        source: GraphModule,
        examples: Sequence[Any],
        weights: Sequence[int],
        on_cpu: bool,
        settings: Settings,
        names: Names,
        bounds: Bounds,
        unfolded: frozenset[str] = frozenset(),
    ) -> None:
        """Traces `source` and runs the passes.

        `examples` come from `trace.describe`, `weights` are the indices of the inputs that are weights, `names` tells
        which numbers are symbolic, `bounds` how large they may be, and `unfolded` names the fp16 batch norms that must
        not be folded.
        """
        try:
            graph = trace(source, symbols := Symbols(examples, names), weights, to_device=on_cpu)
        except NeedsSizes as reason:
            graph = trace(source, symbols := Symbols(examples, names, enabled=False), weights, to_device=on_cpu)
            graph.notes.append(f"{reason}, so each size is traced")
        self._graph = graph
        graph.may_fold = lambda name: name not in unfolded
        self._recompiled = functools.lru_cache(2)(
            lambda more: Executable(source, examples, weights, on_cpu, settings, names, bounds, unfolded | more)
        )
        self._on_cpu, self._tuned = on_cpu, settings.tuned or bool(module.benchmark)
        passes.run(graph, settings.skip)
        self._places = "placement" not in settings.skip
        self._stages: list[stages.Stage] | None = None
        self.accepts = symbols.program.checker()  # whether the graph is valid for a call's `symbols.numbers_of`
        self.fixed, self._dynamic, self._number_count = symbols.fixed(), symbols.is_dynamic(), len(symbols.numbers)
        self._program = symbols.program
        # The numbers of the calls that the first `bind` prepares for.
        self._samples = samples.numbers(symbols, bounds, self.accepts) if self._dynamic and samples.wanted() else []
        sizes = {size: node for size, node in graph.sizes.items() if node.users}
        self._sizes = symbols.program.evaluator(list(sizes))
        inputs = graph.inputs[: len(examples)]
        used = [index for index, node in enumerate(inputs) if node.users]
        mutated, exposed = graph.mutated(), graph.exposed()
        self.input_count = len(inputs)
        self.written, self.returned = graph.inputs_in(mutated), graph.inputs_in(graph.returned())
        self.stable = [index for index in used if inputs[index] in graph.weights and index not in self.written]
        self._frozen = [index for index in used if inputs[index] in graph.constants]
        self.varying = [index for index in used if inputs[index] not in graph.constants]
        self._inputs = [inputs[index] for index in self.varying] + list(sizes.values())
        self._results: tuple[Any, ...] = tuple(graph.output.args[0])  # type: ignore[arg-type]
        self._sharing = host.Sharing(*map(self._varying_in, (mutated | exposed, graph.viewed_raw(), mutated)))

    def _varying_in(self, memories: set[object]) -> list[int]:
        """Returns the positions, among the varying inputs, of those that use one of `memories`."""
        return [index for index, node in enumerate(self._inputs) if touches(memories, node)]

    @property
    def is_pure(self) -> bool:
        """Whether a call is known to have no side effects. False until `bind` has run once."""
        return self._stages is not None and not self.written and all(stage.replayed for stage in self._stages)

    @garbage.collecting_rarely()
    def bind(self, weight: Callable[[int], torch.Tensor], store: constants.Store) -> Callable[..., Sequence[Any]]:
        """Computes the constants, and returns a function from the varying inputs, and then the numbers, to the results.

        `weight(index)` returns the input with that index, on the device. If a folded batch norm turns out not to fit in
        fp16, the graph is compiled again without that fold. A CPU model's function takes `host.round_trip`'s keywords.
        """
        with torch.no_grad(), internals.without_autocast():  # the trace has already made its casts
            self._stages = self._stages or self._dry_run()
            fixed = self._constants(weight, store)
            checks = {name: fixed.pop(node) for node, name in self._graph.fp16_checks.items()}
            if unfit := frozenset(name for name in checks if not batch_norm.fits(checks[name])):
                return self._recompiled(unfit).bind(weight, store)
            if self._stages is None:
                self._stages = stages.split(self._graph, fixed, capture.Capture((), (), tuned=False))
        run = self._chain([self._stage_function(stage, fixed) for stage in self._stages])
        self._samples = []
        call = functools.partial(host.round_trip, run, self._sharing) if self._on_cpu else run
        if not self._number_count:
            return call
        sizes, first = self._sizes, -self._number_count
        return lambda *given, **options: call(*given[:first], *sizes(given[first:]), **options)

    def _constants(self, weight: Callable[[int], torch.Tensor], store: constants.Store) -> dict[Node, Any]:
        """Computes the constants, and waits for any index error among them.

        Such an error empties `store`, so that every later call raises it again, as in eager mode.
        """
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
        """Splits the graph using placeholder tensors as constants, and requests the pipelines that it will need.

        The driver then creates them in parallel, while the constants are being computed. Returns None if the constants
        cannot be computed without real data.
        """
        inputs = self._graph.inputs
        needs_data = any(is_foreign(node.target) or reads_raw_memory(node) for node in self._graph.constants)
        if needs_data or not all(value(inputs[index]).on_device for index in self._frozen):
            return None
        collected = capture.Capture((), (), tuned=False)
        try:
            given = self._graph, lambda index: self._graph.example_of(inputs[index]), constants.Store()
            fixed = placeholders.capturing(collected, constants.compute, *given, constants.once_per_layout())
        except NeedsHost:
            return None
        found, context = stages.split(self._graph, fixed, collected), runtime.context()
        context.pipelines.request(bound.recipes(collected.finish(()), context.limits))
        return found

    def _stage_function(self, stage: stages.Stage, fixed: dict[Node, Any]) -> tuple[Any, ...]:
        """Returns a stage's function, its input nodes, its output nodes, and the inputs that no later stage needs."""

        def eagerly(*inputs: Any) -> list[Any]:
            place = host.redirect_to_device() if self._on_cpu else contextlib.nullcontext()
            with torch.no_grad(), internals.without_autocast(), place:
                return interpret(stage.nodes, fixed | dict(zip(stage.inputs, inputs, strict=True)), stage.outputs)

        last = stage.nodes[-1]
        dead = [node for node in stage.inputs if all(user <= last for user in node.users)]
        if not stage.replayed:
            return eagerly, stage.inputs, stage.outputs, dead
        kind = DynamicSegment if self._dynamic else Segment
        # A dynamic graph keeps its copies: a size would otherwise need new pipelines at the call that records it.
        notes = self._graph.notes if self._places and not self._dynamic else None
        for_host = self._on_cpu and all(user.op == "output" or user <= last for n in stage.outputs for user in n.users)
        segment = kind(stage.nodes, stage.inputs, stage.outputs, fixed, self._tuned, notes, for_host)
        if self._samples and isinstance(segment, DynamicSegment):
            calls = samples.calls(stage.inputs, self._program, self._samples)
            segment.prepare(calls, len(stage.nodes) / sum(len(each.nodes) for each in self._stages or ()))
        return segment, stage.inputs, stage.outputs, dead

    def _chain(self, functions: Sequence[tuple[Any, ...]]) -> Callable[..., Sequence[Any]]:
        """Joins the stages into one function. Most graphs have one stage, and get a fast path that skips `_run`."""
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
        """Runs the stages in order, and frees each value after the last stage that needs it."""
        for listener in listeners:
            listener(self._graph.notes)
        values = dict(zip(self._inputs, inputs, strict=True))
        for function, sources, outputs, dead in functions:
            values.update(zip(outputs, function(*[values[node] for node in sources]), strict=True))
            for node in dead:
                del values[node]
        return map_arg(self._results, values.__getitem__)
