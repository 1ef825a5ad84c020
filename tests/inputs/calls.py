"""One table of PyTorch calls for the operators that have shaders, with how far each result may be off."""

import calls_data
import calls_layers
import calls_pointwise
import calls_reduce
import pytest
from table import FAMILIES

__all__ = ["ENTRIES", "FAMILIES", "calls_data", "calls_layers", "calls_pointwise", "calls_reduce", "in_groups"]

_POINTWISE = ("unary", "functions", "activations", "logic", "arithmetic")
ENTRIES = [entry for family in FAMILIES.values() for entry in family]


def _groups():
    """The pointwise functions share one shader and have tests of their own values, so most are exhaustive here."""
    for family, entries in FAMILIES.items():
        count = 3 if family in _POINTWISE else 1
        for first in range(count):
            yield pytest.param(entries[first::count], id=f"{family}{first}", marks=[pytest.mark.exhaustive][:first])


in_groups = pytest.mark.parametrize("entries", list(_groups()))
