"""The whole-network benchmark cases: which sides each one runs, in which processes, and the rows that result."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from torch_vkops.tools.bench import sides, timing
from torch_vkops.tools.bench.cases import BenchCase
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.networks import CONVOLUTIONAL, NETWORKS, Workload
from torch_vkops.tools.bench.workers import Outcome, Side, Worker, attempt
from torch_vkops.torch_device.registration import DEVICE

_COMPILERS = ("torch_vkops.compile", "torch.compile")
_CACHES = ("VKOPS_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_HOST_TURNS = 5
INDUCTOR = {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}


class Setup:
    """What the trials of one round share: the worker processes, and an exit stack that cleans up after them."""

    def __init__(self, stack: contextlib.ExitStack, tune: bool) -> None:
        self.stack, self.tune = stack, tune
        self.workers: list[Worker] = []

    def spawn(self, side: Side, **settings: str) -> Worker:
        """Starts a worker for `side`, with `settings` added to its environment."""
        worker = Worker(side, **settings)
        self.stack.callback(worker.close)
        self.workers.append(worker)
        return worker

    def empty_caches(self) -> dict[str, str]:
        """Returns settings that point our caches, the driver's and Inductor's at a new folder."""
        return dict.fromkeys(_CACHES, self.stack.enter_context(tempfile.TemporaryDirectory()))


# Runs a trial's measurements, given the expected result. It is called once every worker is ready.
Rows = Callable[[torch.Tensor], Iterator[Row]]


class Trial(NamedTuple):
    """A whole-network case. `begin` starts its workers, and returns the function that takes its measurements."""

    name: str
    workload: Workload
    begin: Callable[["Trial", Setup], Rows]
    library: str = ""  # an optional module that it needs
    spread: bool = False  # whether its workers have several turns, which alternate with those of other such trials
    self_checked: bool = False  # whether its sides check their own results, and need no expected one


def lacks_library(case: BenchCase | Trial) -> bool:
    return bool(case.library) and not importlib.util.find_spec(case.library)


def row_of(name: str, tag: str, ours: Outcome, peers: dict[str, Outcome], figures: slice = slice(None)) -> Row:
    """Builds a row from the sides' outcomes. `figures` selects our untuned figure, followed by any tuned one."""
    row = Row(name, [tag], ours.error)
    for peer, outcome in peers.items():
        if outcome.figures:
            row.peers[peer] = outcome.figures[0]
        else:
            row.failures[peer] = outcome.failure or f"wrong by {outcome.error:.1e}"
    if ours.figures:
        row.compare(ours.figures[figures])
        if ours.counts:
            row.launches, row.submits = ours.counts[figures][-1]
    elif ours.failure:
        row.failures["ours"] = ours.failure
    return row


def with_fastest(row: Row) -> Row:
    """Adds the ratio to the fastest peer to `row`, and returns it."""
    if row.value and row.peers:
        row.ratios["fastest"] = min(row.peers.values()) / row.value
    return row


def eager_row(name: str, tag: str, both: Outcome) -> Row:
    """Builds a row from an outcome that has our figure and then the eager peer's."""
    return row_of(name, tag, both, {"eager": Outcome(both.figures[1:])} if both.figures else {}, slice(1))


def _eager(trial: Trial, setup: Setup) -> Rows:
    """Begins a trial of our eager mode against the peer's, both in one process."""
    worker = setup.spawn(partial(sides.both_eager, trial.workload), OMP_NUM_THREADS="1")

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        yield eager_row(trial.name, "CNNs", worker.take_turn(expected))

    return rows


def _on_device(trial: Trial, setup: Setup) -> Rows:
    """Begins a trial of both front ends against the peer's eager mode and, on CUDA, a CUDA graph and Inductor."""
    workload, cuda = trial.workload, torch.cuda.is_available()
    inductor = setup.spawn(partial(sides.inductor, workload), OMP_NUM_THREADS="1", **INDUCTOR) if cuda else None
    worker = setup.spawn(partial(sides.compiled, workload, _COMPILERS, setup.tune), OMP_NUM_THREADS="1")
    family, each = "CNNs" if workload.network in CONVOLUTIONAL else "ViT", 1 + setup.tune

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        peers = {"eager": attempt(partial(sides.peer_eager, workload), lambda: expected)}
        if inductor:
            peers["graph"] = attempt(partial(sides.cuda_graph, workload), lambda: expected)
            peers["inductor"] = inductor.take_turn(expected)
        ours = worker.take_turn(expected)
        for index, front_end in enumerate(_COMPILERS):
            figures = slice(index * each, (index + 1) * each)
            yield with_fastest(row_of(f"{trial.name}, {front_end}", f"{family}, {front_end}", ours, peers, figures))

    return rows


def _ncnn(workload: Workload, turn: Callable[[], torch.Tensor]) -> Outcome:
    from torch_vkops.tools.bench import ncnn_peer  # deferred: the fx passes that it needs are slow to import

    return ncnn_peer.run(workload, turn)


def _host_to_host(trial: Trial, setup: Setup) -> Rows:
    """Begins a trial from CPU images to CPU scores, against ncnn if it is installed."""
    ours = setup.spawn(partial(sides.from_host, trial.workload, setup.tune), OMP_NUM_THREADS="1")
    peers = {"ncnn": setup.spawn(partial(_ncnn, trial.workload))} if importlib.util.find_spec("ncnn") else {}

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        theirs = {name: worker.take_turn(expected) for name, worker in peers.items()}
        yield row_of(trial.name, "host to host", ours.take_turn(expected), theirs)

    return rows


def _start(front_end: str, trial: Trial, setup: Setup) -> Rows:
    """Begins a trial of start-up time: one process starts with empty caches, and a second reuses those caches."""
    caches = setup.empty_caches()
    side = partial(sides.first_result, trial.workload, front_end)
    workers = {state: setup.spawn(side, **caches) for state in ("empty", "warm")}

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        for state, worker in workers.items():
            outcome = worker.take_turn(expected)
            worker.close()
            for figure, what in enumerate(("first result", "pipelines")):
                tag = f"{what}, {state} caches"
                yield row_of(f"{trial.name}: {tag}", tag, outcome, {}, slice(figure, figure + 1))

    return rows


def _memory(trial: Trial, setup: Setup) -> Rows:
    """Begins a trial of peak memory. Without CUDA the peer is our own eager mode, as the CPU tracks no peak."""
    peer = timing.peer_device() if torch.cuda.is_available() else DEVICE
    eager = setup.spawn(partial(sides.peak, trial.workload, "eager", peer))
    ours = {front_end: setup.spawn(partial(sides.peak, trial.workload, front_end, DEVICE)) for front_end in _COMPILERS}

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        peers = {"eager": eager.take_turn(expected)}
        for front_end, worker in ours.items():
            yield row_of(f"{trial.name}, {front_end}", front_end, worker.take_turn(expected), peers)

    return rows


def name_of(workload: Workload) -> str:
    return f"{workload.network} batch {workload.batch} fp{torch.finfo(workload.dtype).bits}"


def _large(network: str, shrink: int) -> Workload:
    return Workload(network, max(1, 64 // shrink), small=shrink > 1)


def _both_batches(networks: Iterable[str], begin: Callable[[Trial, Setup], Rows], shrink: int) -> Iterator[Trial]:
    """Yields trials of each network at batch size 1 and at the large batch size."""
    for network in networks:
        large = _large(network, shrink)
        for workload in dict.fromkeys((large._replace(batch=1), large)):
            yield Trial(f"{name_of(workload)} on the device", workload, begin)


def eager(shrink: int) -> Iterator[Trial]:
    return _both_batches(CONVOLUTIONAL, _eager, shrink)


def models(shrink: int) -> Iterator[Trial]:
    yield from _both_batches(NETWORKS, _on_device, shrink)
    for network in CONVOLUTIONAL:
        for dtype in (torch.float16, torch.float32):
            workload = Workload(network, 1, shrink > 1, dtype, turns=_HOST_TURNS)
            yield Trial(f"{name_of(workload)} host to host", workload, _host_to_host, spread=True)


def start(shrink: int) -> Iterator[Trial]:
    workload = _large("ResNet-50", shrink)
    for front_end in _COMPILERS:
        yield Trial(f"{name_of(workload)}, {front_end}", workload, partial(_start, front_end))


def memory(shrink: int) -> Iterator[Trial]:
    workload = _large("ResNet-50", shrink)
    yield Trial(name_of(workload), workload, _memory)
