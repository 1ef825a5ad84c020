"""The passes, in order. Each is a function of the graph, and any of them can be left out."""

from collections.abc import Callable, Collection

from torch_vkops.compiler.graph import Graph
from torch_vkops.compiler.passes import batch_norm, epilogues, layout, lrn, pointwise, simplify


def fold_constants(graph: Graph) -> None:
    """What follows from the weights alone is computed once for each state of them, and packed once."""
    graph.constants |= graph.known()


PASSES: dict[str, Callable[[Graph], None]] = {
    "in_place": simplify.remove_in_place,
    "copies": simplify.remove_copies,
    "lrn": lrn.recognise,
    "batch_norm": batch_norm.fold,
    "epilogues": epilogues.fuse,
    "pointwise": pointwise.fuse,
    "channels_last": layout.channels_last,
}
NAMES = (*PASSES, "constants")


def run(graph: Graph, skip: Collection[str] = ()) -> None:
    if "constants" in skip:  # the weights' values are then never known ahead
        graph.may_fold = lambda name: False
    simplify.canonicalise(graph)
    for name, function in PASSES.items():
        if name not in skip:
            function(graph)
            graph.prune()
    layout.restore(graph)
    if "constants" not in skip:
        fold_constants(graph)
