"""Times a language model with a static cache: its compiled steps and prompt, and transformers' `generate`.

A side runs on our device, or on the peer device: on CUDA under Inductor with CUDA graphs, and on the CPU eagerly in
fp32. Before it is timed it is checked against the same weights, as rounded or quantized, in fp32 on the peer device.
"""

import collections
import copy
import functools
import gc
import inspect
import operator
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import torch_vkops
from torch_vkops.tools.bench import library_models, measure, sides, timing
from torch_vkops.tools.bench.networks import Workload
from torch_vkops.tools.bench.workers import Outcome, Turn
from torch_vkops.torch_device import module
from torch_vkops.torch_device.registration import DEVICE

REPEATS = 5  # in each turn, after one to warm up
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9},
}


def lengths(workload: Workload) -> tuple[int, int]:
    """Returns the number of tokens in a prompt, and the number that are decoded."""
    return (24, 3) if workload.small else (512, 128)


def _models(workload: Workload, bits: int, device: torch.device) -> tuple[Any, Any, int]:
    """Returns the model on `device`, its reference, and the bytes of its weights in fp16."""
    model = workload.build()[0].to(workload.dtype)
    nbytes = sum(weight.nbytes for weight in model.parameters())
    reference = copy.deepcopy(model).to(timing.peer_device()).float()
    if bits < 16:
        torch_vkops.quantize(model, bits)
        for name, weight in reference.named_parameters():
            weight.copy_(operator.attrgetter(name)(model).float())  # which dequantizes it
    return model.float() if device.type == "cpu" else model.to(device), reference, nbytes


def _compiled(function: Callable[..., torch.Tensor], device: torch.device) -> Callable[..., torch.Tensor]:
    if device.type == "cuda":
        return torch.compile(function, mode="reduce-overhead")
    return function if device.type == "cpu" else torch.compile(function, backend="vkops")


def _static_cache(model: Any, length: int) -> tuple[Any, dict[str, Any]]:
    """Returns a cache, and the keyword that passes it to the model, whose name depends on transformers' version."""
    import transformers

    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    return cache, {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def _worst(errors: list[float]) -> float:
    return torch.tensor(errors).max().item()  # unlike Python's `max`, this keeps any NaN


def steps(workload: Workload, bits: int, with_prompt: bool, device: torch.device, turn: Turn) -> Outcome:
    """Times decoding from an empty cache, and a prompt, as `llama-bench` does: given tokens in, logits out to the host.

    The figures are microseconds for a token, then for the prompt, and on our device the peak memory since the
    process began. That leaves out the cache, and is a fraction of the fp16 weights.
    """
    (length, count), (model, reference, nbytes) = lengths(workload), _models(workload, bits, device)
    ids = library_models.tokens(workload.batch, length)
    expected = reference(ids.to(timing.peer_device())).logits.cpu()
    del reference
    prompt, tokens = ids.to(device), [token.contiguous().to(device) for token in ids[:, :count].split(1, dim=1)]
    cache, given = _static_cache(model, length)
    model(tokens[0], **given)  # allocates the cache

    # One function for both lengths would have dynamic sizes. The cache is an argument, as it is in `generate`.
    step = functools.partial(_compiled(lambda ids, **rest: model(ids, **rest).logits, device), **given)
    fill = functools.partial(
        _compiled(lambda ids, **rest: model(ids, **rest, logits_to_keep=1).logits, device), **given
    )
    runs = [(step, tokens, expected[:, :count]), (fill, [prompt], expected[:, -1:])][: 1 + with_prompt]

    def logits(call: functools.partial[torch.Tensor], inputs: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        cache.reset()
        return (call(ids).cpu() for ids in inputs)

    def timed(call: functools.partial[torch.Tensor], inputs: list[torch.Tensor]) -> float:
        """Returns the time of one call. Each result is dropped when the next comes, as by a program that samples."""
        return timing.once_us(functools.partial(collections.deque, logits(call, inputs), 1), device)[0] / len(inputs)

    def once() -> Outcome:
        gc.collect()
        error = _worst([measure.error(torch.cat([*logits(call, x)], 1), wanted) for call, x, wanted in runs])
        if not error <= workload.tolerance:
            return Outcome((), error)
        times = [statistics.median(timed(call, inputs) for _ in range(REPEATS)) for call, inputs, _ in runs]
        if device != DEVICE:
            return Outcome(tuple(times), error)
        cached = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        return Outcome((*times, (module.max_memory_allocated() - cached) / nbytes), error)

    for call, inputs, _ in runs * 2:
        timed(call, inputs)
    torch.cuda.empty_cache()
    turn()
    outcome = sides.in_turns(once, workload, turn)
    if device != DEVICE or not outcome.figures:
        return outcome
    counts: tuple[tuple[int, int], ...] = ()
    for call, inputs, _ in runs:
        cache.reset()
        module.synchronize()
        counts += sides.with_counts(outcome, [functools.partial(call, inputs[0])]).counts
    return outcome._replace(counts=counts)


def generation(workload: Workload, device: torch.device, turn: Turn) -> Outcome:
    """Times `generate` with each of `SAMPLING`. A figure is for one token, with its share of a short prompt's time."""
    model, reference, _ = _models(workload, 16, device)
    prompt, count = library_models.tokens(workload.batch, 8).to(device), lengths(workload)[1]
    cache, given = _static_cache(model, prompt.shape[1] + count)  # with a new one, CUDA would record its graph again

    def generate(**options: Any) -> torch.Tensor:
        cache.reset()
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **given, **options)

    calls = [functools.partial(generate, **options) for options in SAMPLING.values()]

    def check(call: functools.partial[torch.Tensor]) -> float:
        """Returns how far the chosen tokens' logits fall short of the reference's top k. Rounding may break a tie."""
        text = call().cpu().to(timing.peer_device())
        logits = reference(text[:, :-1]).logits[:, -count:]
        least = logits.topk(call.keywords.get("top_k", 1)).values[..., -1:]
        return measure.error(logits.gather(2, text[:, -count:, None]).minimum(least), least)

    def once() -> Outcome:
        if not (error := _worst(list(map(check, calls)))) <= workload.tolerance:
            return Outcome((), error)
        times = timing.latencies_us(*((call, device) for call in calls), brief=True)
        return Outcome(tuple(us / count for us in times), error)

    for call in calls:
        call()
    turn()
    return sides.in_turns(once, workload, turn)
