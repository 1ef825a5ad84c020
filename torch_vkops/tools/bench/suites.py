"""The benchmark suites, and the performance targets of each."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch_vkops.tools.bench import cases, indexing, language_trials, library_trials, trials


class Target(NamedTuple):
    """A bound on a statistic of `column`, over the rows that have `tag`. Only "most" makes it an upper bound."""

    statistic: str  # "mean" (geometric), "least" or "most"
    column: str  # a key of `Row.ratios`, or "value" for our own figure
    bound: float
    tag: str = ""


class Suite(NamedTuple):
    cases: Callable[[int], Iterable[cases.BenchCase | trials.Trial]]  # takes the number that batch sizes are divided by
    targets: tuple[Target, ...]
    unit: str = "us"


SUITES = {
    "lrn": Suite(
        cases.lrn, (Target("mean", "copy", 0.7), Target("least", "copy", 0.8, "fp32 NCHW"), Target("least", "torch", 5))
    ),
    "scan": Suite(
        cases.scan, (Target("mean", "copy", 0.75), Target("least", "copy", 0.5), Target("mean", "torch", 1.3))
    ),
    "depthwise": Suite(cases.depthwise, (Target("mean", "bare", 1.0),)),
    "dropin": Suite(
        cases.dropin, (Target("mean", "torch", 1.0, "large batches"), Target("mean", "torch", 1.0, "batch 1"))
    ),
    "conv": Suite(
        cases.conv,
        (
            Target("mean", "bare", 0.72, "fp16 batch 64"),
            Target("mean", "torch", 1.2, "fp16 batch 64"),
            Target("least", "bare", 0.3, "fp16 batch 64"),
            Target("mean", "bare", 0.8, "fp16 batch 1"),
            Target("mean", "bare", 0.6, "fp32 batch 64"),
            Target("mean", "bare", 1.7, "fp32, high precision"),
            Target("mean", "bare", 0.58, "large"),
        ),
    ),
    "matmul": Suite(
        cases.matmul,
        (
            Target("least", "torch", 0.5, "fp16"),
            Target("least", "torch", 0.65, "fp32"),
            Target("least", "torch", 0.9, "one row"),
        ),
    ),
    "attention": Suite(cases.attention, (Target("mean", "torch", 0.45), Target("least", "torch", 0.25))),
    "indexing": Suite(indexing.cases, (Target("mean", "torch", 0.7), Target("least", "torch", 0.25))),
    "host": Suite(
        cases.host,
        (
            Target("least", "eager", 1 / 1.3, "cached"),
            Target("least", "eager", 1 / 5, "new scalar"),
            Target("least", "eager", 1 / 5, "new size"),
        ),
    ),
    "eager": Suite(
        lambda shrink: [*cases.small_operators(), *trials.eager(shrink)],
        (Target("mean", "eager", 0.8, "CNNs"), Target("least", "eager", 1 / 2.5, "small add")),
    ),
    "start": Suite(
        trials.start,
        (
            Target("most", "value", 15, "first result, empty caches"),
            Target("most", "value", 0.5, "pipelines, warm caches"),
        ),
        "s",
    ),
    "memory": Suite(trials.memory, (Target("least", "eager", 1.0),), "MiB"),
    # `models` needs a round to itself. The three suites before it can share one, and so can the three after it.
    "models": Suite(
        trials.models,
        (
            Target("mean", "fastest", 1.5, "CNNs, torch_vkops.compile"),
            Target("mean", "inductor", 1.0, "CNNs, torch.compile"),
            Target("least", "ncnn", 3, "host to host"),
            Target("mean", "fastest", 0.8, "ViT, torch_vkops.compile"),
        ),
    ),
    "work": Suite(
        library_trials.work,
        (
            Target("mean", "eager", 0.95, "eager"),
            Target("mean", "fastest", 1.1, "torch.compile"),
            Target("least", "fastest", 0.7, "torch.compile"),
            Target("most", "value", 10_000, library_trials.FIRST_RESULT),
        ),
        "ms",
    ),
    "lengths": Suite(
        library_trials.lengths,
        (
            Target("least", "eager", 0.7, "eager, new lengths"),
            Target("least", "eager", 1.3, "torch.compile, new lengths"),
        ),
        "ms",
    ),
    "decode": Suite(library_trials.decode, (Target("least", "eager", 0.65, "eager, new lengths"),), "ms"),
    "language": Suite(
        lambda shrink: [*cases.few_rows(shrink), *language_trials.trials(shrink)],
        (
            *(Target("least", "llama.cpp", 1.0, f"a token, {bits} bits") for bits in language_trials.BITS),
            *(Target("least", "llama.cpp", 1.2, f"a prompt, {bits} bits") for bits in language_trials.BITS),
            Target("least", "inductor", 1.0, "generate, greedy"),
            Target("least", "inductor", 1.0, "generate, sampled"),
            Target("least", "inductor", 0.8, "a token, Qwen and Gemma"),
            Target("least", "torch", 0.9, "1 to 16 rows"),
            Target("most", "memory", 0.56, "a token, 8 bits"),
            Target("most", "memory", 0.33, "a token, 4 bits"),
        ),
    ),
}
