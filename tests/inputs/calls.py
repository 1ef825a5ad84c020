"""One table of PyTorch calls for the operators that have shaders, with how far each result may be off."""

import calls_data
import calls_layers
import calls_pointwise
import calls_reduce
from table import FAMILIES

__all__ = ["ENTRIES", "FAMILIES", "calls_data", "calls_layers", "calls_pointwise", "calls_reduce", "turn_of"]

_POINTWISE = ("unary", "functions", "activations", "logic", "arithmetic")
ENTRIES = [entry for family in FAMILIES.values() for entry in family]


def turn_of(family, seed):
    """The pointwise functions share one shader, and have tests of their own values, so they take turns."""
    return FAMILIES[family][seed % 3 :: 3] if family in _POINTWISE else FAMILIES[family]
