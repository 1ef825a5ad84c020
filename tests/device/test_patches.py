"""Importing the package changes nothing for those who use the CPU or CUDA."""

import json
import warnings

import bystander
import isolation
import pytest
import torch
from device_checks import DEVICE
from torch._subclasses.fake_tensor import FakeTensorMode


def report_of(function):
    done = isolation.call(function, VKOPS_FALLBACK="allow", VKOPS_DEVICE=torch.vulkan.get_device_name())
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.exhaustive
@pytest.mark.posix("fork")
def test_other_devices_behave_as_before_the_import():
    """It is one test, because each parallel worker that got a part would start both processes."""
    first, last = report_of(bystander.import_first), report_of(bystander.import_last)
    untouched, imported, used = first["states"]
    assert imported == untouched
    assert used == untouched
    without = last["without"]
    broken = {name: seen for name, seen in without.items() if isinstance(seen, str)}
    for name, traceback in broken.items():
        assert name.startswith("inductor") or name.endswith("cuda"), traceback  # these need more than torch
        warnings.warn(f"{name} is not compared, as it fails without us too:\n{traceback}", stacklevel=1)
    for observations in (first["imported first and used"], last["imported last"]):
        for name in observations.keys() - broken.keys():
            assert observations[name] == without[name], name


def test_fake_tensors_on_vulkan_and_on_vulkan_0_mix():
    with FakeTensorMode():
        total = torch.empty(2, device=DEVICE.type) + torch.empty(2, device=DEVICE)
    assert total.device == DEVICE


def test_a_sparse_tensor_cannot_take_the_place_of_one_of_ours():
    x = torch.ones(2, 2)
    assert torch._has_compatible_shallow_copy_type(x, x.to(DEVICE))
    assert not torch._has_compatible_shallow_copy_type(x.to_sparse(), x.to(DEVICE))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("function", "layout"),
    [
        (lambda dense, sparse: dense + sparse, torch.sparse_coo),
        (lambda dense, sparse: dense.clone().sub_(sparse, alpha=2), torch.sparse_coo),
        (lambda dense, sparse: sparse @ dense, torch.sparse_coo),
        (lambda dense, sparse: sparse @ dense, torch.sparse_csr),
        (lambda dense, sparse: sparse @ dense[0], torch.sparse_csr),
        (lambda dense, sparse: torch.addmm(torch.ones(3), dense, sparse), torch.sparse_csr),
        (lambda dense, sparse: torch.sparse.mm(sparse.to_sparse_csr(), dense, "sum"), torch.sparse_csr),
        (lambda dense, sparse: sparse.index_select(0, dense[0].long()).to_dense(), torch.sparse_coo),
    ],
    ids=["add", "sub_", "coo_mm", "csr_mm", "csr_mv", "addmm", "reduce", "index_select"],
)
def test_a_sparse_cpu_tensor_mixes_with_cpu_tensors_but_not_with_ours(function, layout):
    dense, matrix = torch.arange(9.0).view(3, 3), torch.ones(3, 3).triu()
    sparse = matrix.to_sparse(layout=layout)
    assert torch.equal(function(dense, sparse), function(dense, matrix))
    with pytest.raises(RuntimeError, match=r"all tensors (on one|to be on the same) device"):
        function(dense.to(DEVICE), sparse)


def test_a_number_and_a_sparse_cpu_tensor_mix_as_before():
    total = torch.add(1.0, torch.tensor(2.0).half().to_sparse())
    assert (total.item(), total.dtype) == (3, torch.float16)
    with pytest.raises(RuntimeError, match=r"add\(sparse, dense\) is not supported"):
        torch.ones(2).to_sparse() + 1
