"""The tilings that the attention shaders can use on a device, the most promising first."""

from typing import NamedTuple

import torch

from torch_vkops.ops.gemm import gemm
from torch_vkops.plan.planner import ceil_div, power_of_two, round_up
from torch_vkops.runtime.adapters import Fragment, Limits

_COOPERATIVE = {torch.float16: "attention_coopmat_f16", torch.bfloat16: "attention_coopmat_bf16"}
_WIDEST = 128  # columns of the result that a workgroup keeps; more are shared among workgroups
_DEEPEST = 256  # for the queries to fit in a subgroup's registers
_LEAST_SPAN = 256  # keys that are worth a workgroup of their own
_SOFTWARE_WORK = 1 << 17  # keys times depth for one workgroup, since lavapipe ends long loops


class AttentionSizes(NamedTuple):
    batches: int
    queries: int
    keys: int
    depth: int
    width: int
    dtype: torch.dtype
    mask_size: int  # bytes an element, or 0


class Tiling(NamedTuple):
    """`constants` are those that only its shader has."""

    shader: str
    threads: int
    rows: int
    columns: int
    keys: int
    shared_bytes: int
    constants: tuple[tuple[str, int], ...]
    splits: int = 1

    def groups(self, problem: AttentionSizes) -> int:
        tiles = ceil_div(problem.queries, self.rows) * ceil_div(problem.width, self.columns)
        return problem.batches * tiles * self.splits


class _Workgroup(NamedTuple):
    """A workgroup on matrix units. Sizes are in fragments."""

    subgroups: int
    across: int
    keys: int
    direct: bool = True


# In order of their times on an H200. The last takes the path of devices whose fragments differ in layout.
_TEAMS = [
    _Workgroup(4, 4, 4),
    _Workgroup(4, 2, 2),
    _Workgroup(2, 2, 2),
    _Workgroup(8, 4, 8),
    _Workgroup(4, 4, 8),
    _Workgroup(2, 2, 2, direct=False),
]
# Invocations, those of them that share a row, rows and keys.
_BUSY_PLAIN = [(128, 8, 64, 32), (128, 16, 64, 64)]
_IDLE_PLAIN = [(128, 16, 32, 64), (128, 16, 16, 64), (128, 16, 8, 64)]
_SOFTWARE_PLAIN = [(32, 8, 8, 16), (32, 4, 16, 16)]


def _cooperative(problem: AttentionSizes, limits: Limits, fragment: Fragment, team: _Workgroup) -> Tiling | None:
    m, n, k = fragment
    lanes = limits.subgroup_size
    parts = ceil_div(problem.width, _WIDEST)
    columns, depth = round_up(ceil_div(problem.width, parts), n), round_up(problem.depth, n)
    if n != k or n % 8 or not m <= lanes <= m * n <= min(8 * lanes, 256):
        return None
    if not depth or depth > _DEEPEST:
        return None
    rows, keys, key_gap = team.subgroups * m, team.keys * n, depth // 8 | 1
    desk = max(n // 4 + 1, team.across * n * max(problem.mask_size, 1) // 16 | 1)
    chunks = max(rows * key_gap, keys * (key_gap + (columns // 8 | 1)) + rows * desk)
    constants = {"SUBGROUP": lanes, "FRAGMENT_M": m, "FRAGMENT_N": n, "LOCKSTEP": limits.software}
    constants |= {"ACROSS": team.across, "DIRECT": team.direct}
    shader = _COOPERATIVE[problem.dtype]
    return Tiling(shader, team.subgroups * lanes, rows, columns, keys, 16 * chunks, tuple(constants.items()))


def _plain(problem: AttentionSizes, threads: int, lanes: int, rows: int, keys: int) -> Tiling:
    columns = round_up(ceil_div(problem.width, ceil_div(problem.width, _WIDEST)), 4 * lanes)
    vectors = max(5 * (rows + keys), rows * (keys // 4 + 1)) + 4 * columns + rows * lanes // 4
    return Tiling("attention_plain", threads, rows, columns, keys, 16 * vectors, (("LANES", lanes),))


def _fitting(tilings: list[Tiling | None], limits: Limits) -> list[Tiling]:
    return [t for t in tilings if t and t.threads <= limits.max_invocations and t.shared_bytes <= limits.shared_bytes]


def _split(problem: AttentionSizes, limits: Limits, tiling: Tiling) -> Tiling:
    """Shares the keys among workgroups if the device would be mostly idle, or a software one would loop too long."""
    longest = max(tiling.keys, _SOFTWARE_WORK // max(problem.depth, 64)) if limits.software else max(problem.keys, 1)
    wanted = min(2 * limits.compute_units // tiling.groups(problem), problem.keys // _LEAST_SPAN, 64)
    return tiling._replace(splits=power_of_two(max(ceil_div(problem.keys, longest), wanted if wanted > 2 else 1)))


def ranked(problem: AttentionSizes, limits: Limits) -> list[Tiling]:
    tilings = []
    if fragment := gemm.fragment(limits, problem.dtype):
        # Lavapipe is slow to compile long steps.
        teams = sorted(_TEAMS, key=lambda team: (team.across, team.subgroups)) if limits.software else _TEAMS
        tilings = _fitting([_cooperative(problem, limits, fragment, team) for team in teams], limits)
    if not tilings:
        busy = problem.queries > 32 and problem.batches * problem.queries > 64 * limits.compute_units
        idle = sorted(_IDLE_PLAIN, key=lambda shape: shape[2] >= 2 * max(problem.queries, 8))
        shapes = _SOFTWARE_PLAIN * limits.software + (_BUSY_PLAIN + idle if busy else idle + _BUSY_PLAIN)
        tilings = _fitting([_plain(problem, *shape) for shape in shapes], limits)
    tilings = [_split(problem, limits, tiling) for tiling in tilings]
    first = tilings[0]
    if problem.keys >= 2 * _LEAST_SPAN and first.groups(problem) <= 4 * limits.compute_units:
        tilings += [first._replace(splits=first.splits * more) for more in (2, 4)]
    return tilings
