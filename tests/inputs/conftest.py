import pytest
import torch


@pytest.fixture(autouse=True)
def _with_pytorchs_own_cpu_kernels():
    """oneDNN's differ between processors, and some of its 16-bit convolutions end the process."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield
