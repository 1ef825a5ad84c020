"""Plans a batch of one-dimensional Fourier transforms, as passes of spectral/fft.comp.

A length whose prime factors all have a butterfly takes one pass if it fits in shared memory, and otherwise a few. Any
other length becomes a convolution of a power-of-two length, by Bluestein's algorithm.
"""

import enum
import itertools
from dataclasses import dataclass, replace

import torch

from torch_vkops.ops.common import walk
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two

_PRIMES = (13, 11, 7, 5, 3, 2)  # that have a butterfly
_MAX_POINTS = 4096  # no length up to this has more stages than the shader's seven
_MAX_RANK = 3  # of the batch: what fits in the push constants
_POINT_BYTES = 8
_POINTS_AN_INVOCATION = 8
_LINES_ACROSS = 8  # adjacent lines that make a wide enough access, where a line's own points are far apart
_LINES_OF_A_PART = 4  # a long transform is cut so that at least this many lines fit in shared memory


class Holds(enum.IntEnum):
    """What a pass's source or target holds. spectral/fft.comp explains each."""

    COMPLEX = 0
    REAL = 1
    HALF_SPECTRUM = 2
    BOTH_HALVES = 3
    CHIRP = 4
    FILTERED = 5


@dataclass(frozen=True)
class End:
    """The source or the target of a batch of transforms, which run along the operand's last dimension.

    Elements are `conjugated` as they are read or written, which at both ends makes an inverse transform.
    """

    operand: Operand
    holds: Holds = Holds.COMPLEX
    conjugated: bool = False
    chirped: bool = False
    weights: Operand | None = None  # of a `FILTERED` source
    scale: float = 1.0  # of a target


def _prime_factors(length: int) -> list[int] | None:
    """Returns the prime factors from largest to smallest, or None if one has no butterfly."""
    factors = []
    for prime in _PRIMES:
        while length % prime == 0:
            factors.append(prime)
            length //= prime
    return factors if length == 1 else None


def _radices(points: int) -> list[int]:
    """Returns the radix of each stage. Factors of two are grouped into as few stages as possible, evenly."""
    factors = _prime_factors(points) or []
    twos = factors.count(2)
    stages = ceil_div(twos, 3)
    radices = [2 ** ((twos + stage) // stages) for stage in range(stages)] + [prime for prime in factors if prime > 2]
    return sorted(radices, reverse=True) or [1]


def _lines_that_fit(planner: Planner, points: int) -> int:
    """Returns how many lines shared memory holds, with the gaps that the shader leaves."""
    pitch = points + points // 16 + points // 256 | 1
    return planner.limits.shared_bytes // (pitch * _POINT_BYTES) if points <= _MAX_POINTS else 0


def _split(planner: Planner, length: int) -> list[int]:
    """Returns the points of each pass: the fewest factors of `length` that fit, as equal as its primes allow."""
    if _lines_that_fit(planner, length):
        return [length]
    for count in itertools.count(2):
        factors = [1] * count
        for prime in _prime_factors(length) or ():
            factors[factors.index(min(factors))] *= prime
        if _lines_that_fit(planner, max(factors)) >= _LINES_OF_A_PART:
            break
    return factors


def _workgroup(planner: Planner, points: int, across: bool) -> tuple[int, int]:
    """Returns the lines and the invocations of a workgroup. Both are powers of two, and depend on no batch size."""
    wanted = max(planner.threads * _POINTS_AN_INVOCATION // points, _LINES_ACROSS if across else 1)
    lines = 1 << min(wanted, planner.threads, _lines_that_fit(planner, points)).bit_length() - 1
    doubled = lines * points >= 2 * planner.threads * _POINTS_AN_INVOCATION
    return lines, 1 << min(planner.threads * (2 if doubled else 1), planner.limits.max_invocations).bit_length() - 1


def _fraction(denominator: int, words: int) -> tuple[int, ...]:
    """Returns 1 / denominator in fixed point, as 32-bit words from lowest to highest."""
    return tuple((1 << 32 * words) // denominator >> 32 * word & 0xFFFFFFFF for word in range(words))


def _plan_pass(
    planner: Planner, target: End, source: End, length: int, points: int, parts: int = 1, done: int = 1
) -> None:
    """Adds one launch. It is `PAIRED` if its lines are only half as long as the transforms."""
    batch = [dim for dim in source.operand.order if dim < len(source.operand.shape) - 1]
    dims = walk.merged(batch, source.operand, target.operand)
    source_step, target_step = (walk.used_strides(end.operand)[-1] for end in (source, target))
    if parts > 1:
        source_across, target_across = True, done > 1
    else:
        source_across, target_across = 0 < dims[0].strides[0] < source_step, 0 < dims[0].strides[1] < target_step
    lines, threads = _workgroup(planner, points, source_across or target_across)
    radices, paired, named = _radices(points), points * parts < length, walk.slices(dims, _MAX_RANK)
    named["count"] *= parts
    aligned = paired and source_step == 1 and source.operand.vector(*(dim.strides[0] for dim in dims), most=2) == 2
    planner.launch(
        "fft",
        ceil_div(named["count"], lines),
        accessed=named["count"] * points * _POINT_BYTES * (2 + len(radices)),
        THREADS=threads,
        SOURCE=source.holds,
        TARGET=target.holds,
        POINTS=points,
        LINES=lines,
        PARTS=parts,
        DONE=done,
        PAIRED=paired,
        ALIGNED=aligned and source.holds == Holds.REAL,
        SOURCE_ACROSS=source_across,
        TARGET_ACROSS=target_across,
        SOURCE_CHIRPED=source.chirped,
        TARGET_CHIRPED=target.chirped,
        LARGEST=max(radices),
        **{f"RADIX{stage}": radix for stage, radix in enumerate(radices)},
        source=None if source.holds == Holds.CHIRP else source.operand,
        weights=source.weights,
        target=target.operand,
        joining=_fraction(done * points, 2),
        sizes=tuple(word for dim in dims[:_MAX_RANK][:-1] for word in divisor(dim.size)),
        strides=tuple(stride for dim in dims[:_MAX_RANK] for stride in dim.strides),
        chirping=_fraction(2 * length, 3),
        source_step=source_step,
        target_step=target_step,
        length=length,
        source_sign=-1.0 if source.conjugated else 1.0,
        target_sign=-1.0 if target.conjugated else 1.0,
        scale=target.scale,
        **named,
    )


def _rows_like(planner: Planner, like: Operand, size: int) -> Operand:
    """Returns a scratch row of `size` complex numbers for each transform of `like`, in the same order."""
    last = len(like.shape) - 1
    return planner.scratch((*like.shape[:-1], size), torch.complex64, [*(d for d in like.order if d != last), last])


def _plan_passes(planner: Planner, target: End, source: End, length: int, size: int) -> None:
    """Plans transforms of `size` points, which is `length` except within Bluestein's algorithm."""
    done = 1
    for points in _split(planner, size):
        written = target if done * points == size else End(_rows_like(planner, source.operand, size))
        _plan_pass(planner, written, source, length, points, size // points, done)
        source, done = written, done * points


def _plan_bluestein(planner: Planner, target: End, source: End, length: int) -> None:
    """Multiplies by a chirp, convolves with the opposite chirp through longer FFTs, and multiplies again."""
    size = power_of_two(2 * length - 1)
    weights, spectra = planner.scratch((size,), torch.complex64), _rows_like(planner, source.operand, size)
    _plan_passes(planner, End(weights, scale=1 / size), End(weights, Holds.CHIRP), length, size)
    _plan_passes(planner, End(spectra), replace(source, chirped=True), length, size)
    _plan_passes(planner, replace(target, chirped=True), End(spectra, Holds.FILTERED, weights=weights), length, size)


def plan_transforms(planner: Planner, target: End, source: End, length: int) -> None:
    """Plans a forward transform of `length` for each row. A real target must be fresh and have adjacent elements."""
    real = Holds.REAL in (source.holds, target.holds)
    if _prime_factors(length) is None:
        _plan_bluestein(planner, target, source, length)
    elif real and length % 2 == 0 and _lines_that_fit(planner, length // 2):
        _plan_pass(planner, target, source, length, length // 2)
    else:
        _plan_passes(planner, target, source, length, length)
