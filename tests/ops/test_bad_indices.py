"""An index out of range touches nothing outside its tensor, and raises once, by the next synchronisation."""

import isolation
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, guarded

import torch_vkops

synchronize = getattr(torch, DEVICE.type).synchronize

# Each indexes a dimension of size 4, in a (4, 8) tensor. The flag says whether negative indices count from the end.
FUNCTIONS = {
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "index_select": (lambda x, i: x.mT.index_select(1, i), False),
    "gather": (lambda x, i: x.gather(0, i[None]), False),
    "take": (lambda x, i: x[0, :4].take(i), True),
    "index": (lambda x, i: x[i], True),
    "first_of_two": (lambda x, i: x[i, torch.zeros_like(i)], True),
    "last_of_three": (lambda x, i: x.mT[None][torch.zeros_like(i), torch.ones_like(i), i], True),
    "scatter": (lambda x, i: x.scatter_(0, i[None], torch.ones_like(x)), False),
    "index_copy": (lambda x, i: x.index_copy_(0, i, x.new_ones(len(i), 8)), False),
    "index_fill": (lambda x, i: x.index_fill_(0, i, 1), True),
    "index_put": (lambda x, i: x.index_put_((i, torch.zeros_like(i)), x.new_ones(len(i))), True),
}
BAD = (4, -5, 2**31 - 1, -(2**31), 2**32 + 1, 2**32 - 1, -(2**32) + 1, 2**63 - 1, -(2**63))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_raises_once_and_harms_nothing(name):
    function, wraps = FUNCTIONS[name]
    for bad in BAD if wraps else (*BAD, -1):
        with guarded():
            x = torch.zeros(4, 8, dtype=torch.int64, device=DEVICE)
            function(x, torch.tensor([2, bad], device=DEVICE))
            with pytest.raises(IndexError, match=f"index {bad} is out of range for a dimension of size 4"):
                synchronize()
            synchronize()
        assert not x.cpu()[[0, 1, 3]].any()


@pytest.mark.parametrize("read", [torch.Tensor.cpu, torch.Tensor.tolist, lambda y: y[0].item()])
def test_reading_the_result_raises(read):
    x, index = torch.ones(4, device=DEVICE), torch.full((1 << 18,), -7, dtype=torch.int32, device=DEVICE)
    y = x.index_select(0, index)
    with pytest.raises(RuntimeError, match="index -7 is out of range") as error:
        read(y)
    assert isinstance(error.value, IndexError)
    synchronize()
    assert x[[3]].tolist() == [1]


def _through_staging():
    assert not torch_vkops.runtime.adapter().unified_memory
    test_raises_once_and_harms_nothing("index_put")
    test_reading_the_result_raises(torch.Tensor.cpu)


def test_without_unified_memory_or_int64():
    isolation.call(_through_staging, VKOPS_DISABLE="unified_memory,int64")
