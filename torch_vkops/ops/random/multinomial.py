"""`multinomial`: draws the noise that PyTorch's CPU kernel would, and makes samples of it with an operator."""

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.out import implements_out
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution import eager
from torch_vkops.ops.copy import strided
from torch_vkops.ops.random import exponential
from torch_vkops.ops.reduce.passes import Reduction, State, plan_reduction
from torch_vkops.ops.scan.passes import plan_sums
from torch_vkops.ops.sort.passes import plan_sort
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import FAULT, Planner, divisor
from torch_vkops.torch_device import transfer

aten = torch.ops.aten
_MAX_CATEGORIES = 2**24  # PyTorch's limit. It also keeps a row's sum within int64
_WORTH_A_WAIT = 2**14  # the host takes longer to draw this many numbers than to read a generator's state back
_UNIFORM = 2**53  # the CPU makes a uniform double from an integer below this


def _result_shape(input: torch.Tensor, count: int, replacement: bool) -> tuple[int, ...]:
    """Checks PyTorch's arguments, and returns the shape of the samples."""
    if input.dim() not in (1, 2):
        raise RuntimeError(f"multinomial: prob_dist must be 1 or 2 dim, but has shape {tuple(input.shape)}")
    if not input.is_floating_point():
        raise RuntimeError(f"multinomial only supports floating-point dtypes for input, got: {input.dtype}")
    if count <= 0:
        raise RuntimeError("multinomial: cannot sample n_sample <= 0 samples")
    if not replacement and count > input.size(-1):
        raise RuntimeError("multinomial: cannot sample n_sample > prob_dist.size(-1) samples without replacement")
    if input.size(-1) > _MAX_CATEGORIES:
        raise RuntimeError("multinomial: number of categories cannot exceed 2^24")
    if input.size(-1) == 0 and 0 not in input.shape[:-1]:
        raise RuntimeError("invalid multinomial distribution: it has no categories")
    return *input.shape[:-1], count


def check(input: torch.Tensor, noise: torch.Tensor, count: int, replacement: bool) -> torch.Tensor:
    shape = _result_shape(input, count, replacement)
    wanted = (shape, torch.int64) if replacement else (tuple(input.shape), input.dtype)
    if (tuple(noise.shape), noise.dtype) != wanted:
        raise RuntimeError(f"multinomial: noise must have the shape and dtype {wanted}")
    return input.new_empty(shape, dtype=torch.int64)


def reference(input: torch.Tensor, noise: torch.Tensor, count: int, replacement: bool) -> torch.Tensor:
    if not (input.isfinite().all() and (input >= 0).all() and input.any(-1).all()):
        raise RuntimeError("invalid multinomial distribution: a probability is negative, inf or NaN, or all are 0")
    if not replacement:
        return (input / noise).argsort(stable=True, descending=True)[..., :count]
    sums = input.double().cumsum(-1)
    return torch.searchsorted(sums, (noise.double() / _UNIFORM * sums[..., -1:]).contiguous(), right=True)


def plan(planner: Planner, result: Operand, input: Operand, noise: Operand, count: int, replacement: bool) -> None:
    checks.needs_shader(input.dtype)
    rows, length = result.numel // count, input.shape[-1]
    source, noise = strided.dense(planner, input).view((rows, length)), strided.dense(planner, noise)
    greatest = planner.scratch((rows,), input.dtype)
    plan_reduction(planner, Reduction(State.EXTREME), source, [1], (0, 1), [greatest])
    weights = planner.scratch(source.shape, torch.int64 if replacement else input.dtype)
    planner.launch_each(
        "multinomial_weights",
        source.numel,
        TYPE=source.code,
        REPLACEMENT=replacement,
        source=source,
        greatest=greatest,
        noise=None if replacement else noise,
        target=weights,
        fault=FAULT,
        length=divisor(length),
    )
    if not replacement:
        plan_sort(planner, None, result, weights, (rows, length, 1), count, descending=True)
        return
    sums = planner.scratch(source.shape, torch.int64)
    plan_sums(planner, sums, weights, (rows, length, 1))
    planner.launch_each(
        "multinomial_search",
        result.numel,
        accessed=result.numel * (3 + length.bit_length()) * 8,
        sums=sums,
        noise=noise,
        target=result,
        samples=divisor(count),
        length=length,
    )


# Without `replacement` the noise is exponential, and like the input: the samples are the greatest of their quotients.
# With it, the noise has a uniform integer below 2^53 for each sample. Bad probabilities are reported like a bad index.
choose = Operator(
    "_multinomial(Tensor input, Tensor noise, SymInt count, bool replacement=False) -> Tensor", check, reference, plan
)


@eager.cached
def _choose_from_state(input: torch.Tensor, state: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    noise, state = exponential.exponential(state, input.numel(), input.dtype)
    return choose(input, noise.view(input.shape), count), state


def _drawn_on_device(input: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor | None:
    """Returns samples without replacement, or None if another thread used the generator while this one waited."""
    saved = generator.get_state()
    samples, state = _choose_from_state(input, transfer.to_device(exponential.state_of(saved)), count)
    advanced = exponential.with_state(saved, transfer.to_host(state))
    if not torch.equal(generator.get_state(), saved):
        return None
    generator.set_state(advanced)
    return samples


@implements(aten.multinomial.default, cached=False)
def multinomial(
    input: torch.Tensor, num_samples: int, replacement: bool = False, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    shape = _result_shape(input, num_samples, replacement)
    checks.needs_shader(input.dtype)
    if replacement and num_samples > 1:
        uniform = input.new_empty(shape, dtype=torch.int64).random_(0, _UNIFORM, generator=generator)
        return choose(input, uniform, num_samples, True)
    if _WORTH_A_WAIT <= input.numel() <= exponential.MOST_NUMBERS and input.is_contiguous():
        samples = _drawn_on_device(input, num_samples, generator or torch.default_generator)
        if samples is not None:
            return samples
    return choose(input, torch.empty_like(input).exponential_(generator=generator), num_samples)


implements_out(aten.multinomial.out, aten.multinomial.default)
