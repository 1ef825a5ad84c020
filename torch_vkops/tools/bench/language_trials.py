"""The whole-model cases of the `language` suite. They are never autotuned."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from torch_vkops.tools.bench import language, llama_peer, timing
from torch_vkops.tools.bench.library_trials import LARGE_INDUCTOR
from torch_vkops.tools.bench.measure import Row
from torch_vkops.tools.bench.networks import Workload
from torch_vkops.tools.bench.trials import Rows, Setup, Trial, row_of
from torch_vkops.tools.bench.workers import Outcome, Turn, Worker
from torch_vkops.torch_device.registration import DEVICE

BITS = (16, 8, 4)
_TURNS = 3


def _rows(trial: Trial, tags: dict[str, str], worker: Worker, peers: dict[str, Worker]) -> Rows:
    """Gives a row for each of the sides' first figures. `tags` maps the end of each row's name to its tag."""

    def rows(expected: torch.Tensor) -> Iterator[Row]:
        ours, theirs = worker.take_turn(expected), {name: peer.take_turn(expected) for name, peer in peers.items()}
        for at, (name, tag) in enumerate(tags.items()):
            others = {peer: outcome._replace(figures=outcome.figures[at:]) for peer, outcome in theirs.items()}
            row = row_of(f"{trial.name}: {name}", tag, ours, others, slice(at, at + 1))
            if len(ours.figures) > len(tags):
                row.ratios["memory"] = ours.figures[-1]
            yield row

    return rows


def _against_llama_cpp(bits: int, trial: Trial, setup: Setup) -> Rows:
    workload = trial.workload
    ours = setup.spawn(partial(language.steps, workload, bits, True, DEVICE), OMP_NUM_THREADS="1")
    peers = {"llama.cpp": setup.spawn(partial(llama_peer.run, workload, bits))} if llama_peer.is_installed() else {}
    prompt = f"a prompt of {language.lengths(workload)[0]}"
    return _rows(trial, {"a token": f"a token, {bits} bits", prompt: f"a prompt, {bits} bits"}, ours, peers)


def _against_inductor(
    side: Callable[[torch.device, Turn], Outcome], tags: dict[str, str], trial: Trial, setup: Setup
) -> Rows:
    """Begins a trial against Inductor or, without CUDA, against the CPU's eager mode."""
    spawn, device = partial(setup.spawn, OMP_NUM_THREADS="1"), timing.peer_device()
    peer = spawn(partial(side, device), **LARGE_INDUCTOR | {"TORCHINDUCTOR_FREEZING": "0"})  # as in transformers
    peers = {"inductor" if device.type == "cuda" else "eager": peer}
    return _rows(trial, tags, spawn(partial(side, DEVICE)), peers)


def trials(shrink: int) -> Iterator[Trial]:
    trial = partial(Trial, library="transformers", spread=True, self_checked=True)
    llama = Workload("1B Llama", 1, shrink > 1, turns=_TURNS)
    for bits in BITS:
        yield trial(f"1B Llama, {bits} bits", llama, partial(_against_llama_cpp, bits))
    tags = {f"a token, {way}": f"generate, {way}" for way in language.SAMPLING}
    yield trial("1B Llama, generate", llama, partial(_against_inductor, partial(language.generation, llama), tags))
    for workload in (llama._replace(network=network) for network in ("Qwen3 0.6B", "Gemma 3 1B")):
        side = partial(language.steps, workload, 16, False)
        begin = partial(_against_inductor, side, {"a token": "a token, Qwen and Gemma"})
        yield trial(f"{workload.network}, 16 bits", workload, begin)
