"""Lists the ways in which gemm/teams.glsl can divide a GEMM of a few rows among its teams of invocations."""

import itertools
from typing import NamedTuple

from torch_vkops.ops.gemm.gemm import CHAIN
from torch_vkops.plan.planner import ceil_div, power_of_two
from torch_vkops.runtime.adapters import Limits

THREADS = 128
MOST_ROWS = 8  # that one team multiplies
_MOST_SUMS = 32  # of one invocation, and the fewest lanes in a team
_BUSY = 2048  # invocations that keep a compute unit's loads in flight, or half as many if they have more arithmetic


class Teams(NamedTuple):
    """The specialization constants of gemm/teams.glsl."""

    threads: int
    lanes: int
    rows: int
    columns: int
    loaded: int

    @property
    def width(self) -> int:
        """The number of columns that a workgroup computes."""
        return self.threads // self.lanes * self.columns

    def splits(self, k: int) -> int:
        """Returns the number of workgroups that must share k, so that no lane adds too many terms in sequence."""
        return ceil_div(k, self.lanes * CHAIN)


def ranked(limits: Limits, m: int, n: int, k: int, widest: int, quantized: bool) -> list[Teams]:
    """Returns the autotuning candidates, the default first. Both factors can load `widest` elements at once."""
    rows, configs = min(power_of_two(m), MOST_ROWS), []
    # Each lane reads its own run of a row, and long runs conflict in the cache's banks.
    widest = min(widest, 16, max(8, power_of_two(k // _MOST_SUMS + 1) // 2))
    counts, busy = ((4, 2, 8), _BUSY // 2) if quantized or rows > 1 else ((2, 4, 8), _BUSY)
    for loaded, columns in itertools.product(dict.fromkeys((widest, min(widest, 8))), counts):
        if rows * columns <= _MOST_SUMS:
            threads = THREADS if THREADS * (rows * columns + 1) * 4 <= limits.shared_bytes else THREADS // 2
            filling = limits.compute_units * busy // ceil_div(n, columns)
            least = min(power_of_two(max(ceil_div(k, CHAIN), _MOST_SUMS)), threads)
            first = min(max(power_of_two(min(filling, ceil_div(k, loaded)) + 1) // 2, least), threads)
            other = max(first // 2, least) if first == threads else 2 * first
            configs += [Teams(threads, lanes, rows, columns, loaded) for lanes in dict.fromkeys((first, other))]
    return configs
