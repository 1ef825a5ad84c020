"""The graph passes, in the order in which they run. Each edits a `Graph` in place, and can be skipped by name."""

from collections.abc import Callable, Collection

from torch_vkops.compiler.graph import Graph
from torch_vkops.compiler.passes import (
    attention,
    batch_norm,
    constant_writes,
    dequantize,
    epilogues,
    expansions,
    gates,
    keys,
    layout,
    lrn,
    movements,
    pointwise,
    projections,
    prologues,
    reductions,
    repeats,
    rms_norm,
    rotary,
    row_norms,
    rows,
    scales,
    separable,
    siblings,
    simplify,
)

PASSES: dict[str, Callable[[Graph], None]] = {
    "constant_writes": constant_writes.fold,
    "in_place": simplify.remove_in_place,
    "copies": simplify.remove_copies,
    "dequantize": dequantize.recognise,
    "expansions": expansions.keep_unfolded,
    "lrn": lrn.recognise,
    "attention": attention.recognise,
    "rms_norm": rms_norm.recognise,
    "rotary": rotary.recognise,
    "grouped_heads": keys.group_heads,
    "filled_keys": keys.trim,
    "repeats": repeats.merge,
    "batch_norm": batch_norm.fold,
    "scales": scales.fold,
    "movements": movements.simplify,
    "rows": rows.gather,
    "gates": gates.split,
    "epilogues": epilogues.fuse,
    "projections": projections.join,
    "row_norms": row_norms.fuse,
    "siblings": siblings.merge,
    "separable": separable.fuse,
    "prologues": prologues.fuse,
    "pointwise": pointwise.fuse,
    "channels_last": layout.channels_last,
}
NAMES = (*PASSES, "constants", "placement")


def run(graph: Graph, skip: Collection[str] = ()) -> None:
    """Runs all passes except those in `skip`. `canonicalise` and `restore` always run, as correctness needs them."""
    if "constants" in skip:  # without constants, `batch_norm.fits` has no values to check
        graph.may_fold = lambda name: False
    simplify.canonicalise(graph)
    reductions.canonicalise(graph)
    for name, function in PASSES.items():
        if name not in skip:
            function(graph)
            graph.prune()
    if graph.sizes:  # in a replay, views cost nothing
        simplify.merge_reshapes(graph)
    layout.restore(graph)
    if "constants" not in skip:
        graph.constants |= graph.foldable()  # computed and packed once for each state of the weights
