"""PyTorch's complex64 samples, for the entries that have shaders for that type. None may fall back."""

import pytest
import torch
from database import ENTRIES
from trials import Trials

pytestmark = [pytest.mark.opinfo, pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]
NAMES = """abs angle add sub rsub mul div.no_rounding_mode neg reciprocal exp square eq ne conj conj_physical
    resolve_conj real imag sum mean cat flip constant_pad_nd fill fft.fft fft.ifftn fft.irfft fft.hfft2 fft.fftshift
    stft istft"""


@pytest.mark.parametrize("name", NAMES.split())
def test_complex64(name):
    entry = ENTRIES[name]
    trials = Trials(entry, torch.complex64)
    torch.default_generator.manual_seed(0)
    for sample in entry.sample_inputs("cpu", torch.complex64, set_seed=False):
        assert trials.run(entry, sample), f"fell back for {sample.summary()}"
    assert trials.wrong + trials.refusals == []
