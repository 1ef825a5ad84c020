"""Plans the passes of a stable merge sort, which may keep only the first few of each row.

The first pass sorts tiles in shared memory, which is all that a short row needs. Later ones merge the sorted runs in
pairs. Where little of each tile is kept, they instead sort what is left as tiles again, which shortens it faster.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_vkops.dispatch import checks
from torch_vkops.ops.reduce.tiling import Shape
from torch_vkops.plan.operand import Operand, opaque_code
from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two

_ITEMS = 8  # records for each invocation, as in sort/records.glsl
_FLOAT64 = 8  # the type code that fp64 would have. Sorting needs only its bits
_BYTES_OF_A_MERGE = 8  # merging a record in shared memory takes about as long as accessing this many


class Records(NamedTuple):
    """Unsigned keys, and an int32 that moves with each."""

    keys: Operand
    indices: Operand


class _Pass(NamedTuple):
    """One launch, for a single row."""

    shader: str
    length: int  # records read
    target_length: int  # records written
    groups: int  # pieces to sort, or tiles to merge
    merges: int  # how many times it merges each record
    arguments: dict[str, Any]


def _threads(planner: Planner, itemsize: int) -> int:
    """Returns the largest workgroup whose tile fits in shared memory, with a word to spare for each invocation."""
    threads, record = planner.threads, max(itemsize, 4) + 4
    while threads * (_ITEMS * record + 4) > planner.limits.shared_bytes:
        threads //= 2
    return threads


def _kept(length: int, piece: int, keep: int) -> int:
    """Returns how many of `length` records remain when each `piece` of them is cut to `keep`."""
    return length if keep == piece else length // piece * keep + min(length % piece, keep)


def _passes(length: int, count: int, tile: int) -> Iterator[_Pass]:
    """Yields the passes that find the first `count` of `length` records."""
    while True:
        piece = tile if length > tile else power_of_two(max(length, _ITEMS))
        run, pieces, shift = min(piece, count), ceil_div(length, piece), piece.bit_length() - 1
        arguments = {"pieces": divisor(pieces), "shift": shift, "keep": run}
        yield _Pass("sort_tiles", length, left := _kept(length, piece, run), pieces, shift, arguments)
        length = left
        if pieces == 1 or 4 * run > tile:
            break
    while length > run:
        keep, pairs = min(2 * run, count), ceil_div(length, 2 * run)
        tiles = ceil_div(keep, tile)
        arguments = {"tiles": divisor(tiles), "pairs": divisor(pairs), "run": run, "keep": keep}
        yield _Pass("sort_merge", length, left := _kept(length, 2 * run, keep), pairs * tiles, 1, arguments)
        length, run = left, keep


def _plan(
    planner: Planner,
    source: Operand | Records,
    shape: Shape,
    count: int,
    descending: bool = False,
    results: tuple[Operand, Operand] | None = None,
) -> Records:
    """Plans all the passes, and returns what the last one writes: `results` if there are any, or else records."""
    outer, length, inner = shape
    elements, records = (None, source) if isinstance(source, Records) else (source, None)
    dtype = source.keys.dtype if isinstance(source, Records) else source.dtype
    rows, threads = outer * inner, _threads(planner, dtype.itemsize)
    passes, key = list(_passes(length, count, threads * _ITEMS)), torch.int64 if dtype.itemsize == 8 else torch.int32
    written: list[Records] = []
    for number, each in enumerate(passes):
        final = results is not None and number == len(passes) - 1
        if results and final:
            target = Records(*results)
        elif number < 2:
            target = Records(*(planner.scratch((rows, each.target_length), part) for part in (key, torch.int32)))
        else:
            target = written[-2]
        named = each.arguments | {"TYPE": opaque_code(dtype if final else key), "count": rows * each.groups}
        groups = named["count"]
        if each.shader == "sort_tiles":
            groups = ceil_div(groups, threads * _ITEMS >> named["shift"])
            named |= {"RESUMED": records is not None, "descending": int(descending)}
        if elements and not records:
            named["TYPE"] = _FLOAT64 if dtype == torch.float64 else elements.code
        planner.launch(
            each.shader,
            groups,
            accessed=rows * each.length * (2 * key.itemsize + 8 + each.merges * _BYTES_OF_A_MERGE),
            THREADS=threads,
            FINAL=final,
            KEYS=target.keys is not target.indices,
            source=elements if final or not records else None,
            keys=records and records.keys,
            indices=records and records.indices,
            target=target.keys,
            target_indices=target.indices,
            inner=divisor(inner),
            source_length=length,
            length=each.length,
            target_length=each.target_length,
            **named,
        )
        written.append(records := target)
    return written[-1]


def plan_sort(
    planner: Planner,
    values: Operand | None,
    indices: Operand,
    source: Operand,
    shape: Shape,
    count: int,
    descending: bool,
) -> None:
    """Plans a sort along the middle axis of a dense (outer, length, inner), into two dense (outer, count, inner).

    With no `values`, it writes only the indices.
    """
    if source.dtype != torch.float64:
        checks.needs_shader(source.dtype, integers=True)
    _plan(planner, source, shape, count, descending, (values or indices, indices))


def sorted_records(planner: Planner, records: Records) -> Records:
    """Plans an ascending sort of one row of records, and returns the sorted ones."""
    length = records.keys.numel
    return _plan(planner, records, (1, length, 1), length) if length > 1 else records
