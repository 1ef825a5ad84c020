"""PyTorch's own samples and error inputs, on the device against the CPU.

An entry has shaders if its calls are seen to stay out of the general fallback. It then gets all its samples, and a
kernel that hands one to the CPU fails it, unless expected.py has the reason.
"""

import pytest
import torch
from database import ENTRIES, supporting
from expected import EXCUSES
from support import label
from trials import Trials

pytestmark = [pytest.mark.opinfo, pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]
FEW = 3


@pytest.fixture(autouse=True)
def observed(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")


def samples(entry, dtype):
    torch.default_generator.manual_seed(0)
    return list(entry.sample_inputs("cpu", dtype, set_seed=False))


def spread(items):
    """Early samples tend to be scalars or empty."""
    return items[::-1][:: -(-len(items) // FEW) or 1]


def judge(name, trials):
    """An excuse that is not needed in its own dtype fails too."""
    excuses = [excuse for excuse in EXCUSES if name in excuse.entries]
    unexpected = [text for text in trials.refusals if not any(excuse.covers(text) for excuse in excuses)]
    stale = [
        f"expected.py has a needless excuse: {excuse.pattern}"
        for excuse in excuses
        if excuse.seen_in == trials.dtype and not any(map(excuse.covers, trials.refusals))
    ]
    if problems := trials.wrong + unexpected + stale:
        pytest.fail(f"{len(problems)} differences\n" + "\n".join(problems[:4]), pytrace=False)


@pytest.mark.never_thinned
@pytest.mark.parametrize("name", supporting(torch.float32))
def test_float32(name):
    entry = ENTRIES[name]
    trials, every = Trials(entry, torch.float32), samples(entry, torch.float32)
    first = spread(every)
    if sum(trials.run(entry, sample) for sample in first):
        for sample in every:
            if id(sample) not in map(id, first):
                trials.run(entry, sample)
    for error in entry.error_inputs("cpu") if entry.error_inputs_func else ():
        trials.run(entry, error.sample_input, error.error_type)
    for sample, resized in zip(first, (False, True), strict=False):
        if entry.inplace_variant and not sample.broadcasts_input:
            trials.run(entry.inplace_variant, sample)
        if entry.supports_out:
            trials.run_with_out(sample, resized)
    judge(name, trials)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for dtype in (torch.float16, torch.bfloat16, torch.int64, torch.bool) for name in supporting(dtype)],
    ids=label,
)
def test_other_types(name, dtype):
    entry = ENTRIES[name]
    trials = Trials(entry, dtype)
    for sample in spread(samples(entry, dtype))[:2]:  # each may cost a pipeline
        if not trials.run(entry, sample):
            break
    judge(name, trials)
