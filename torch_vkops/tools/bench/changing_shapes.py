"""Times fp16 language models on inputs of changing lengths: BERT's requests, and a Llama's decoding.

A length is *new* the first time that the process runs it, and *seen* afterwards. The peer is timed on seen lengths
only, since CUDA's own first call at a length is slow too. Each result is checked against the model in fp32 on the peer
device. Figures are means and not medians, because the rare slow call is part of what a new length costs.
"""

import copy
import functools
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.tools.bench import library_models, measure, timing
from torch_vkops.tools.bench.networks import Workload
from torch_vkops.tools.bench.workers import Outcome, Turn
from torch_vkops.torch_device.registration import DEVICE

STATES = ("new lengths, empty caches", "new lengths", "seen lengths")  # our figures, which the peer's then follows

Run = Callable[[torch.Tensor], torch.Tensor]  # takes token ids on the CPU, and returns a result on its own device
Check = Callable[[torch.Tensor, torch.Tensor], float]  # takes the token ids and the result, and returns its error


class _Models(NamedTuple):
    ours: Any
    peer: Any
    reference: Any


def _models(workload: Workload) -> _Models:
    """Builds three models with the same rounded weights. A CPU peer is the fp32 one, since its fp16 is slow."""
    model, device = workload.build()[0].to(workload.dtype), timing.peer_device()
    ours, reference = copy.deepcopy(model).to(DEVICE), copy.deepcopy(model).to(device).float()
    return _Models(ours, model.to(device) if device.type == "cuda" else reference, reference)


def _compare(
    ours: Run,
    peer: Run,
    check: Check,
    first: Sequence[torch.Tensor],
    later: Sequence[torch.Tensor],
    workload: Workload,
    turn: Turn,
) -> Outcome:
    """Times our calls on the `first` inputs, and then both sides on the `later` ones, a share of them in each turn.

    The figures are microseconds a call, for each of `STATES` and then for the peer.
    """
    errors: list[float] = []

    def timed(run: Run, device: torch.device, inputs: Sequence[torch.Tensor]) -> list[float]:
        times, results = [], []
        for ids in inputs:
            us, result = timing.once_us(functools.partial(run, ids), device)
            times.append(us)
            results.append(result.cpu())
        errors.extend(map(check, inputs, results))
        return times

    turn()
    cold = timed(ours, DEVICE, first)
    new, seen, theirs = [], [], []
    for index in range(workload.turns):
        turn()
        inputs = later[index :: workload.turns]
        timed(peer, timing.peer_device(), inputs)
        theirs += timed(peer, timing.peer_device(), inputs)
        new += timed(ours, DEVICE, inputs)
        seen += timed(ours, DEVICE, inputs)
    error = torch.tensor(errors).max().item()  # unlike Python's `max`, this keeps any NaN
    return Outcome(tuple(map(statistics.mean, (cold, new, seen, theirs))) if error <= workload.tolerance else (), error)


def requests(workload: Workload, compiled: bool, turn: Turn) -> Outcome:
    """Times requests of 8 to 256 tokens, each from the upload of its ids to a synchronised result.

    Eager mode runs 30 lengths first, and 34 others follow. A `compiled` model is traced on two of the first ones.
    """
    longest, count, early = (24, 7, 2) if workload.small else (256, 64, 30)
    models, device = _models(workload), timing.peer_device()
    lengths = random.Random(1).sample(range(8, longest + 1), count)
    inputs = [library_models.tokens(workload.batch, length) for length in lengths]
    first, model = inputs[:early], models.ours
    if compiled:
        for ids in first:
            model((ids.to(DEVICE),)).cpu()
        first, model = first[:2], torch.compile(model, backend="vkops", dynamic=True)

    def check(ids: torch.Tensor, result: torch.Tensor) -> float:
        return measure.error(result, models.reference((ids.to(device),)))

    ours, peer = (lambda ids: model((ids.to(DEVICE),))), (lambda ids: models.peer((ids.to(device),)))
    return _compare(ours, peer, check, first, inputs[early:], workload, turn)


def decoding(workload: Workload, turn: Turn) -> Outcome:
    """Times greedy `generate` of 48 tokens. The figures are for one token, with its share of the prompt's time.

    The first prompt has 20 tokens and the second 128. Each further one is 48 longer, so that no length is repeated.
    """
    first, second, count = (2, 5, 3) if workload.small else (20, 128, 48)
    models, device = _models(workload), timing.peer_device()
    lengths = first, *(second + index * count for index in range(workload.turns))
    prompts = [library_models.tokens(workload.batch, length) for length in lengths]

    def generate(model: Any, prompt: torch.Tensor) -> torch.Tensor:
        prompt = prompt.to(model.device)
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)

    def check(prompt: torch.Tensor, text: torch.Tensor) -> float:
        """Compares the reference's logits of the chosen tokens with its largest. Rounding may break a near tie."""
        text = text.to(device)
        logits = models.reference(text[:, :-1]).logits[:, -count:]
        return measure.error(logits.gather(2, text[:, prompt.shape[1] :, None]), logits.amax(2, keepdim=True))

    ours, peer = (lambda prompt: generate(models.ours, prompt)), (lambda prompt: generate(models.peer, prompt))
    outcome = _compare(ours, peer, check, prompts[:1], prompts[1:], workload, turn)
    return outcome._replace(figures=tuple(us / count for us in outcome.figures))
