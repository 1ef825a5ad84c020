"""One table of PyTorch calls for the operators that have shaders, with how far each result may be off."""

import calls_data
import calls_layers
import calls_pointwise
import calls_reduce
import calls_sort
import calls_spectral
import pytest
from table import GROUPS

__all__ = [
    "ENTRIES",
    "GROUPS",
    "calls_data",
    "calls_layers",
    "calls_pointwise",
    "calls_reduce",
    "calls_sort",
    "calls_spectral",
    "in_groups",
]

_POINTWISE = ("unary", "functions", "activations", "logic", "arithmetic")
ENTRIES = [entry for group in GROUPS.values() for entry in group]


def _groups():
    """The pointwise functions share one shader and have tests of their own values, so most are exhaustive here."""
    for group, entries in GROUPS.items():
        count = 3 if group in _POINTWISE else 1
        for first in range(count):
            yield pytest.param(entries[first::count], id=f"{group}{first}", marks=[pytest.mark.exhaustive][:first])


in_groups = pytest.mark.parametrize("entries", list(_groups()))
