"""Lists and ranks the tilings that the attention shaders can use on a device."""

from typing import NamedTuple

import torch

from torch_vkops.ops.gemm import gemm
from torch_vkops.ops.gemm.tiles import fits_registers
from torch_vkops.plan.planner import ceil_div, power_of_two, round_up
from torch_vkops.runtime.adapters import Fragment, Limits

_COOPERATIVE = {torch.float16: "attention_coopmat_f16", torch.bfloat16: "attention_coopmat_bf16"}
_MAX_COLUMNS = 128  # result columns in a subgroup or a plain workgroup; a wider result is divided
_MAX_DEPTH = 256  # in one subgroup, so that its queries fit in registers
_MAX_CANDIDATES = 8
_FEW_KEYS = 64  # up to here a workgroup has little to do, so short tiles win by letting more run at once
_MIN_SPLIT_KEYS = 256  # the fewest keys that are worth a workgroup of their own
_FEW_QUERIES = 16
_SOFTWARE_WORK = 1 << 17  # the most keys times depth per workgroup on lavapipe, which ends long loops early


class AttentionSizes(NamedTuple):
    """The sizes of one attention call. `depth` is the head size of queries and keys, and `width` that of values."""

    batches: int
    queries: int
    keys: int
    depth: int
    width: int
    dtype: torch.dtype
    mask_size: int  # bytes per mask element, or 0 if there is no mask
    narrow: bool = False  # the operands' alignment allows loads of only one or two elements

    @property
    def is_step(self) -> bool:
        """Whether it is like a step of a decoder, with a few queries and more keys."""
        return self.queries <= _FEW_QUERIES and self.queries < self.keys


class Tiling(NamedTuple):
    """A shader and its tile: a workgroup computes `rows` x `columns` of the result, and reads `keys` keys at a time."""

    shader: str
    threads: int
    rows: int
    columns: int
    keys: int
    shared_bytes: int
    registers: int  # an estimate, for each invocation
    constants: tuple[tuple[str, int], ...]  # specialization constants that only this shader has
    splits: int = 1  # workgroups that the keys are divided among

    def groups(self, problem: AttentionSizes) -> int:
        """Returns the number of workgroups in the launch."""
        tiles = ceil_div(problem.queries, self.rows) * ceil_div(problem.width, self.columns)
        return problem.batches * tiles * self.splits


class _Workgroup(NamedTuple):
    """The shape of a workgroup of attention/cooperative.glsl."""

    subgroups: int
    across: int  # fragments of keys in a step
    keys: int  # fragments of keys in a tile
    down: int = 1  # fragments of queries in a subgroup
    slices: int = 1  # subgroups that share the same queries
    columns: int = _MAX_COLUMNS  # the most result columns in a subgroup
    direct: bool = True  # the shader's DIRECT


# Fastest first, as timed on an H200. The last forces the path for devices whose accumulator and operand fragments have
# different layouts.
_WORKGROUPS = [
    _Workgroup(4, 4, 4),
    _Workgroup(4, 2, 2),
    _Workgroup(2, 2, 2),
    _Workgroup(8, 4, 8),
    _Workgroup(2, 2, 2, direct=False),
]
_FRUGAL_WORKGROUPS = [_Workgroup(8, 2, 2), _Workgroup(4, 1, 1)]  # where those above need too many registers
# Those with twice the rows come first if there are rows enough, by the largest depth that each suits.
_TALL_WORKGROUPS = {64: _Workgroup(4, 2, 4, down=2), 128: _Workgroup(8, 2, 4)}
# For a step, whose queries fit in one fragment. Subgroups share the depth, since more rows would only leave them idle.
# The first spills on AMD, beyond the estimate, so devices with a register budget go without them.
_STEP_WORKGROUPS = [_Workgroup(2, 2, 4, slices=2), _Workgroup(4, 2, 2, slices=4)]
# For heads that none of those can take. Fewer columns need less shared memory, but compute the scores more often.
_SLICED_WORKGROUPS = [
    _Workgroup(subgroups, across, across, slices=slices, columns=columns)
    for columns in (128, 64)
    for subgroups, slices in ((8, 4), (4, 4), (8, 8))
    for across in (1, 2)
]
# (threads, lanes that share a row, rows, keys) for attention_plain: for problems that fill the device, for smaller
# ones, and for software drivers.
_BUSY_PLAIN = [(128, 8, 64, 32), (128, 16, 64, 64)]
_IDLE_PLAIN = [(128, 16, 32, 64), (128, 16, 16, 64), (128, 16, 8, 64)]
_SOFTWARE_PLAIN = [(32, 8, 8, 16), (32, 4, 16, 16)]


def _loading_registers(problem: AttentionSizes, rows: int, line: int, threads: int) -> int:
    """Estimates the registers in which an invocation holds its share of `rows` lines of `line` 16-byte chunks.

    Unless whole lines divide the workgroup, each chunk also needs addresses of its own.
    """
    return ceil_div(rows * line, threads) * ((10 if problem.narrow else 4) + (4 if threads % max(line, 1) else 0))


def _cooperative(problem: AttentionSizes, limits: Limits, fragment: Fragment, group: _Workgroup) -> Tiling | None:
    """Returns a tiling for cooperative matrices, or None if the shader cannot take the fragment shape or the depth."""
    m, n, k = fragment
    lanes, slices = limits.subgroup_size, group.slices
    parts = ceil_div(problem.width, slices * group.columns)
    columns, depth = round_up(ceil_div(problem.width, parts), slices * n), round_up(problem.depth, slices * n)
    if n != k or n % 8 or not m <= lanes <= m * n <= min(8 * lanes, 256) or group.subgroups > limits.max_subgroups:
        return None
    # A step's row of the mask must fill a 16-byte chunk.
    if not depth or depth > slices * _MAX_DEPTH or group.across * n * (problem.mask_size or 2) < 16:
        return None
    own, keys, step, key_gap = group.down * m, group.keys * n, group.across * n, depth // 8 | 1
    rows, threads = group.subgroups // slices * own, group.subgroups * lanes
    exchanged = group.down * group.across if slices > 1 else 1
    desk = max(exchanged * m * (n // 4 + 1), own * (step * problem.mask_size // 16 | 1) * bool(problem.mask_size))
    chunks = max(rows * key_gap, keys * (key_gap + (columns // 8 | 1)) + group.subgroups * desk)
    constants = {"SUBGROUP": lanes, "FRAGMENT_M": m, "FRAGMENT_N": n, "LOCKSTEP": limits.software}
    constants |= {"ACROSS": group.across, "DOWN": group.down, "SLICES": slices, "DIRECT": group.direct}
    if group.direct and limits.fragment_layout:
        constants |= {"KNOWN": True, **limits.fragment_layout.constants}
    operands = own * (depth // slices + step) * limits.operand_copies // 2
    sums = own * (columns // slices + step * (3 if problem.mask_size else 2)) + 2 * (own - m) * n
    loaded = sum(_loading_registers(problem, keys, line // 8, threads) for line in (depth, columns))
    others = 56 + 12 * bool(problem.mask_size) + 32 * (slices > 1)
    registers, shader = (operands + sums) // lanes + loaded + others, _COOPERATIVE[problem.dtype]
    return Tiling(shader, threads, rows, columns, keys, 16 * chunks, registers, tuple(constants.items()))


def _plain(problem: AttentionSizes, threads: int, lanes: int, rows: int, keys: int) -> Tiling:
    """Returns a tiling for attention_plain."""
    columns = round_up(ceil_div(problem.width, ceil_div(problem.width, _MAX_COLUMNS)), 4 * lanes)
    vectors = max(5 * (rows + keys), rows * (keys // 4 + 1)) + 4 * columns + rows * lanes // 4
    registers = (rows * (keys + columns + 2 * lanes) + 16 * (rows + keys + columns)) // threads + 32
    return Tiling("attention_plain", threads, rows, columns, keys, 16 * vectors, registers, (("LANES", lanes),))


def _fitting(tilings: list[Tiling | None], limits: Limits) -> list[Tiling]:
    """Keeps the tilings that are within the device's limits."""
    return [t for t in tilings if t and t.threads <= limits.max_invocations and t.shared_bytes <= limits.shared_bytes]


def _within_budget(tilings: list[Tiling], limits: Limits) -> list[Tiling]:
    return [tiling for tiling in tilings if fits_registers(tiling.registers, tiling.threads, limits)]


def _split(problem: AttentionSizes, limits: Limits, tiling: Tiling) -> Tiling:
    """Splits the keys among workgroups if the device would be mostly idle, or if lavapipe would loop too long."""
    longest = max(tiling.keys, _SOFTWARE_WORK // max(problem.depth, 64)) if limits.software else max(problem.keys, 1)
    least = _MIN_SPLIT_KEYS // (2 if problem.is_step and problem.depth >= 128 else 1)
    wanted = min(2 * limits.compute_units // tiling.groups(problem), problem.keys // least, 64)
    return tiling._replace(splits=power_of_two(max(ceil_div(problem.keys, longest), wanted if wanted > 2 else 1)))


def _usual(problem: AttentionSizes, limits: Limits) -> list[_Workgroup]:
    """Returns the workgroups for all but the largest heads, the fastest first."""
    if limits.software:  # lavapipe is slow to compile steps of many fragments
        groups = sorted(_WORKGROUPS, key=lambda group: (group.across, group.subgroups))
    elif problem.is_step and problem.batches <= limits.compute_units and not limits.registers:
        groups = _STEP_WORKGROUPS + _WORKGROUPS
    elif problem.keys <= _FEW_KEYS:
        groups = sorted(_WORKGROUPS, key=lambda group: group.keys)
    elif problem.mask_size or problem.queries <= 128 or problem.batches * problem.queries < 256 * limits.compute_units:
        groups = _WORKGROUPS
    else:
        depth = max(problem.depth, problem.width)
        groups = [group for most, group in _TALL_WORKGROUPS.items() if depth <= most] + _WORKGROUPS
    return groups + _FRUGAL_WORKGROUPS * bool(limits.registers)


def ranked(problem: AttentionSizes, limits: Limits) -> list[Tiling]:
    """Returns the autotuning candidates, with the default first."""
    tilings: list[Tiling] = []
    if problem.dtype in _COOPERATIVE and (fragment := gemm.fragment(limits, problem.dtype)):
        for groups in (_usual(problem, limits), _SLICED_WORKGROUPS):
            found = _fitting([_cooperative(problem, limits, fragment, group) for group in groups], limits)
            tilings = tilings or _within_budget(found, limits)[:_MAX_CANDIDATES]
    if not tilings:
        busy = problem.queries > 32 and problem.batches * problem.queries > 64 * limits.compute_units
        idle = sorted(_IDLE_PLAIN, key=lambda shape: shape[2] >= 2 * max(problem.queries, 8))
        shapes = _SOFTWARE_PLAIN * limits.software + (_BUSY_PLAIN + idle if busy else idle + _BUSY_PLAIN)
        tilings = _fitting([_plain(problem, *shape) for shape in shapes], limits)
        tilings = _within_budget(tilings, limits) or [min(tilings, key=lambda tiling: tiling.registers)]
    tilings = [_split(problem, limits, tiling) for tiling in tilings]
    first = tilings[0]
    if problem.keys >= 2 * _MIN_SPLIT_KEYS and first.groups(problem) <= 4 * limits.compute_units:
        tilings += [first._replace(splits=first.splits * more) for more in (2, 4)]
    return tilings
