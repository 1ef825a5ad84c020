"""An index out of range touches nothing outside its tensor, and raises in its thread by the next synchronisation."""

from concurrent.futures import ThreadPoolExecutor

import isolation
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, guarded, label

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
    "scatter_add": (lambda x, i: x.scatter_add_(0, i[None], torch.ones_like(x)), False),
    "index_add": (lambda x, i: x.view(torch.int32).index_add_(0, i, x.new_ones(len(i), 16).int()), False),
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


def look_up(*indices, dtype=torch.float32):
    return F.embedding(torch.tensor(indices, device=DEVICE), torch.ones(4, 3, dtype=dtype, device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=label)
def test_a_floating_result_holds_nan_there(dtype):
    x, index = torch.ones(4, 8, dtype=dtype).to(DEVICE), torch.tensor([1, 9, 2]).to(DEVICE)
    results = x[index], x[:, 0].index_select(0, index), x[index, index]
    with pytest.raises(IndexError, match="one of 3 earlier calls"):
        synchronize()
    for result in results:
        rows = result.clone().cpu().view(3, -1)
        assert rows[1].isnan().all() and (rows[::2] == 1).all()


@pytest.mark.parametrize("order", [(8, 9), (9, 8)])
def test_each_bad_result_raises_when_it_is_read(order):
    results, good = {index: look_up(index) for index in (8, 9)}, look_up(3)
    with pytest.raises(IndexError, match=f"index {order[0]} .* one of 2 earlier calls"):
        results[order[0]].cpu()
    assert good.tolist() == [[1, 1, 1]]
    with pytest.raises(IndexError, match=f"index {order[1]} .* an earlier call"):
        results[order[1]].cpu()


def test_a_bad_call_among_many_unread_ones_is_found():
    table, good = torch.ones(4, 3, device=DEVICE), torch.tensor([1], device=DEVICE)
    look_up(5)
    for _ in range(1500):
        F.embedding(good, table)
    good // (good - 1)
    with pytest.raises(IndexError, match=r"index 5 .* one of 2 earlier calls"):
        synchronize()


def test_only_the_thread_that_made_the_call_gets_the_error():
    with ThreadPoolExecutor(1) as other:
        bad = other.submit(look_up, 9).result()
        synchronize()
        assert look_up(1).tolist() == [[1, 1, 1]] and bad.cpu().isnan().all()
        with pytest.raises(IndexError, match="index 9"):
            other.submit(synchronize).result()
        other.submit(look_up, 7).result()
    with pytest.warns(UserWarning, match="thread ended.*index 7"):
        synchronize()


@torch.no_grad()
def test_requests_that_share_a_compiled_model_get_their_own_errors():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Softmax(1))
    compiled = torch_vkops.compile(lambda index: model(index.cumsum(0)).cumsum(1), (torch.tensor([1]),))

    @torch.no_grad()
    def answered(index):
        try:
            return bool(compiled(torch.tensor([index])).isfinite().all())
        except IndexError:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answered, [1, 9] * 150)) == [True, None] * 150
