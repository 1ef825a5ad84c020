"""Prepares a dynamic segment for sizes that it has not been called with, by dry runs on a sample of them.

A driver takes up to half a second for a pipeline, and a template takes milliseconds to trace. Both are better spent in
the first call, where the driver can also create the pipelines in parallel.
"""

import contextlib
import gc
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from torch_vkops import runtime
from torch_vkops.compiler.graph import is_size, value
from torch_vkops.compiler.sizes import Numbers, SizeProgram
from torch_vkops.compiler.steps import Binder
from torch_vkops.compiler.symbols import Bounds, Symbols
from torch_vkops.execution import bound
from torch_vkops.execution.bound import Layout
from torch_vkops.runtime.adapters import Recipe
from torch_vkops.torch_device import module

_LARGEST, _TIMES = 2048, 64  # samples reach this size, but no more than this many times the first call's
_SECONDS = 3.0  # for the dry runs of one graph
_COLLECTION_SECONDS = 0.4  # about as long as a full garbage collection takes in a process with a large model
_PIPELINES = 128  # the most that the samples of one segment may need


def wanted() -> bool:
    """Whether to prepare. A software driver compiles too slowly, and autotuning would time every sample."""
    return not runtime.context().limits.software and not module.benchmark


def _sizes_near(example: int, most: float) -> list[int]:
    """Returns sizes at which plans are likely to differ.

    Plans follow a size's power of two and its alignment, so each power of two comes with neighbours of each alignment.
    """
    largest = max(min(_LARGEST, _TIMES * example), 2 * example)
    powers = [1 << bits for bits in range(1, largest.bit_length() + 1)]
    sizes = {power - step for power in powers for step in (0, 1, 2, 4, 8, 16, 32, 64) if step < power // 2}
    sizes |= {power + step for power in powers for step in (1, 2, 4, 8, 16, 32, 64) if step < power}
    return [size for size in sizes if size <= min(largest, most)]


def numbers(symbols: Symbols, bounds: Bounds, accepts: Callable[[Numbers], bool]) -> list[Numbers]:
    """Returns the numbers of the traced call, and then of calls that differ from it in one size, the nearest first."""
    examples, found = symbols.numbers, []
    consistent = symbols.program.completer()
    for name, position in symbols.positions():
        example = examples[position]
        for size in _sizes_near(example, bounds[name]) if name in bounds and example > 0 else ():
            with contextlib.suppress(ArithmeticError, ValueError):
                if accepts(sample := consistent([*examples[:position], size, *examples[position + 1 :]])):
                    found.append((abs(math.log(size / example)), sample))
    return [examples, *(sample for _, sample in sorted(found, key=lambda pair: pair[0]))]


def calls(inputs: Sequence[Node], program: SizeProgram, sampled: Iterable[Numbers]) -> Iterator[list[Any]]:
    """Yields the layouts and sizes of a segment's `inputs` for each of the `sampled` numbers."""
    formulas = [[node.meta["size"]] if is_size(node) else [*value(node).shape, *value(node).strides] for node in inputs]
    evaluate = program.evaluator([formula for own in formulas for formula in own])

    def described(node: Node, found: Iterator[Any]) -> Any:
        if is_size(node):
            return next(found)
        shape, strides = (tuple(itertools.islice(found, len(value(node).shape))) for _ in range(2))
        return Layout(shape, strides, value(node).dtype)

    for sample in sampled:
        with contextlib.suppress(ArithmeticError, ValueError):
            found = iter(evaluate(sample))
            yield [described(node, found) for node in inputs]


def prepare(binder: Binder, calls: Iterable[Sequence[Any]], share: float, bind: Callable[[Any], object]) -> None:
    """Makes the templates and pipelines for `calls`, within a `share` of the time, and `bind`s those that added any.

    Each call lists the segment's inputs, as layouts and sizes. One that fails is skipped: it may never be made.
    """
    context, start = runtime.context(), time.thread_time()
    recipes: set[Recipe] = set()
    seen: dict[Any, Any] = {}
    novel = []
    for inputs in calls:
        with contextlib.suppress(Exception):
            if plans := binder.dry_run(inputs, seen):
                recipes.update(recipe for plan in plans for recipe in bound.recipes(plan, context.limits))
                novel.append(inputs)
        if time.thread_time() - start > share * _SECONDS or len(recipes) >= _PIPELINES:
            break
    with contextlib.suppress(Exception):
        context.pipelines.prepare(recipes)
        for inputs in reversed(novel):
            bind(inputs)
    if time.thread_time() - start > _COLLECTION_SECONDS:
        gc.collect()  # this much work makes a full collection due, which would otherwise stall one of the next calls
