"""The cases of the `work`, `lengths` and `decode` suites, whose models come from other libraries.

Their figures are in milliseconds, and are never autotuned.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from torch_vkops.tools.bench import changing_shapes, sides
from torch_vkops.tools.bench.library_models import MODELS
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.networks import Workload
from torch_vkops.tools.bench.trials import INDUCTOR, Rows, Setup, Trial, eager_row, name_of, row_of, with_fastest
from torch_vkops.tools.bench.workers import Outcome, Side

FIRST_RESULT = "UNet's first eager result, empty caches"
_UNET = "Stable Diffusion 1.5 UNet"
_WORK = [
    Workload(_UNET, 2, small=False),
    Workload("Stable Diffusion 1.5 VAE decoder", 1, small=False),
    Workload("Whisper-small encoder", 4, small=False),
    Workload("torchvision ResNet-50", 32, small=False, dtype=torch.float32, tf32=True),
    *(Workload(network, 32, small=False) for network in ("ConvNeXt-T", "EfficientNet-B0", "Swin-T", "DenseNet-121")),
]
_TURNS = 3
_REQUEST_TURNS = 5
# Every process waits for the largest model's Triton kernels, which can use the cores that the others have left.
LARGE_INDUCTOR = INDUCTOR | {"TORCHINDUCTOR_COMPILE_THREADS": str(min(8, max(2, (os.cpu_count() or 1) // 2)))}


def _scaled(outcome: Outcome, factor: float = 1e-3) -> Outcome:
    """Converts an outcome's figures, by default from microseconds to milliseconds."""
    return outcome._replace(figures=tuple(figure * factor for figure in outcome.figures))


def _trial(name: str, workload: Workload, begin: Callable[[Trial, Setup], Rows], self_checked: bool = False) -> Trial:
    return Trial(name, workload, begin, MODELS[workload.network].library, workload.turns > 1, self_checked)


def _whole(trial: Trial, setup: Setup) -> Rows:
    """Begins a trial of our eager mode against the peer's, and of `torch.compile` against the fastest peer."""
    workload, spawn = trial.workload, partial(setup.spawn, OMP_NUM_THREADS="1")
    eager = spawn(partial(sides.both_eager, workload))
    compiled = spawn(partial(sides.compiled, workload, ["torch.compile"], False))
    others = {}
    if torch.cuda.is_available():
        others["graph"] = spawn(partial(sides.cuda_graph, workload))
        others["inductor"] = spawn(partial(sides.inductor, workload), **LARGE_INDUCTOR)

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        both = _scaled(eager.take_turn(expected))
        yield eager_row(f"{trial.name}, eager", "eager", both)
        peers = {"eager": Outcome(both.figures[1:])} if both.figures else {}
        peers |= {name: _scaled(worker.take_turn(expected)) for name, worker in others.items()}
        ours = _scaled(compiled.take_turn(expected))
        yield with_fastest(row_of(f"{trial.name}, torch.compile", "torch.compile", ours, peers))

    return rows


def _first_result(trial: Trial, setup: Setup) -> Rows:
    """Begins a trial of the time to the first eager result, in a process with empty caches."""
    worker = setup.spawn(partial(sides.first_result, trial.workload, "eager"), **setup.empty_caches())

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        yield row_of(trial.name, FIRST_RESULT, _scaled(worker.take_turn(expected), 1e3), {}, slice(1))

    return rows


def _changing(side: Side, front_end: str, states: Sequence[str], trial: Trial, setup: Setup) -> Rows:
    """Begins a trial of a side from `changing_shapes`, with a row for each of `states`. Its caches start empty."""
    worker = setup.spawn(side, OMP_NUM_THREADS="1", **setup.empty_caches())

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        outcome = _scaled(worker.take_turn(expected))
        peers = {"eager": Outcome(outcome.figures[-1:])} if outcome.figures else {}
        for state in states:
            at = changing_shapes.STATES.index(state)
            yield row_of(f"{trial.name}: {state}", f"{front_end}, {state}", outcome, peers, slice(at, at + 1))

    return rows


def work(shrink: int) -> Iterator[Trial]:
    for full in _WORK:
        workload = full._replace(batch=max(1, full.batch // shrink), small=shrink > 1)
        yield _trial(name_of(workload), workload._replace(turns=_TURNS), _whole)
        if workload.network == _UNET:
            yield _trial(f"{name_of(workload)}: first eager result, empty caches", workload, _first_result)


def lengths(shrink: int) -> Iterator[Trial]:
    workload = Workload("BERT-base", max(1, 4 // shrink), shrink > 1, turns=_REQUEST_TURNS)
    for front_end, states in (("eager", changing_shapes.STATES), ("torch.compile", changing_shapes.STATES[1:])):
        begin = partial(_changing, partial(changing_shapes.requests, workload, front_end != "eager"), front_end, states)
        yield _trial(f"a request to {name_of(workload)}, {front_end}", workload, begin, self_checked=True)


def decode(shrink: int) -> Iterator[Trial]:
    workload = Workload("1B Llama", 1, shrink > 1, turns=_TURNS)
    begin = partial(_changing, partial(changing_shapes.decoding, workload), "eager", changing_shapes.STATES)
    yield _trial(f"a token from {name_of(workload)}, eager", workload, begin, self_checked=True)
