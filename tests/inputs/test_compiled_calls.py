"""The calls in the table through both compilers: each by itself, and in random chains with views and writes."""

import math
import random

import pytest
import torch
from calls import in_groups
from chains import Chain
from comparison import assert_right, naming, on_cpu
from compilers import FRONT_ENDS, run_together
from draws import NUMBERS
from support import DEVICE, first_and_exhaustive, guarded, moved

pytestmark = [pytest.mark.property, pytest.mark.filterwarnings("ignore::UserWarning")]

compilers = pytest.mark.parametrize("compiler", FRONT_ENDS)


@compilers
@in_groups
def test_calls(entries, compiler, seed):
    """The inputs are those of the eager test, whose pipelines serve again."""
    cases = []
    for entry in entries:
        _, call = entry.draw(seed, numbers=random.Random(f"{entry.name} {seed} {compiler}").choice(NUMBERS))
        if expected := on_cpu(call):
            cases.append((entry, call, expected))
    results = run_together(compiler, [call for _, call, _ in cases])
    for (entry, call, expected), result in zip(cases, results, strict=True):
        with naming(entry.name, call):
            assert_right(entry, call, result, expected)


@compilers
@pytest.mark.parametrize("number", first_and_exhaustive(range(6)))
def test_chains(number, compiler, seed):
    chain = Chain(f"{number} {seed}")  # both compilers get the same one, and share its pipelines
    with naming(chain), torch.no_grad():
        tolerances, model = chain.tolerances(), chain.on(DEVICE)
        expected = model(*moved(chain.inputs))
        compiled = FRONT_ENDS[compiler](model, moved(chain.inputs))
        for _ in ("recorded", "replayed"):
            inputs = moved(chain.inputs)
            with guarded():
                results = [*compiled(*inputs)[: len(chain.outputs)], *inputs]
            for result, eager, tolerance in zip(results, expected, tolerances, strict=True):
                assert (result.shape, result.dtype) == (eager.shape, eager.dtype)
                if tolerance < math.inf:
                    torch.testing.assert_close(result.cpu().double(), eager.cpu().double(), rtol=0, atol=tolerance)
