"""`torch.compile` recognises its weights by identity, and still sees each way in which one can get other memory."""

import weakref
from unittest import mock

import pytest
import torch
from front_ends import assert_close, dynamo
from support import DEVICE
from torch import nn
from torch.utils import swap_tensors
from torch.utils.flop_counter import FlopCounterMode

from torch_vkops.compiler import dynamo as front_end
from torch_vkops.compiler.weights import Identities


def assign_in_inference_mode(model, new):
    with torch.inference_mode():
        model.weight.data = new


def assign_under_a_mode_that_decomposes(model, new):
    with FlopCounterMode(display=False):
        assign_in_inference_mode(model, new)


def move_away_and_back(model, new):
    model.weight.data = new.cpu()
    model.to(DEVICE)


def load_by_swapping(model, new):
    with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
        model.load_state_dict({"weight": new}, assign=True)


def free_and_replace(model, new):
    del model.weight  # so that the next one may get its id
    model.weight = nn.Parameter(new)


CHANGES = {
    "swap": lambda model, new: swap_tensors(model.weight, nn.Parameter(new)),
    "swap as the second": lambda model, new: swap_tensors(nn.Parameter(new), model.weight),
    "set_": lambda model, new: model.weight.set_(new),
    "set_ to a storage": lambda model, new: model.weight.set_(new.untyped_storage(), 0, new.shape),
    "data": lambda model, new: setattr(model.weight, "data", new),
    "data in inference mode": assign_in_inference_mode,
    "data under a mode": assign_under_a_mode_that_decomposes,
    "data from the CPU": move_away_and_back,
    "assigning load": lambda model, new: model.load_state_dict({"weight": new}, assign=True),
    "swapping load": load_by_swapping,
    "a freed parameter": free_and_replace,
}
if hasattr(torch.ops.aten, "shallow_copy_data_"):
    CHANGES["data as an operator"] = lambda model, new: torch.ops.aten.shallow_copy_data_(model.weight, new)


def test_other_memory_is_noticed_while_the_old_stays_alive():
    model, x = nn.Linear(4, 4, bias=False).to(DEVICE), torch.eye(4).to(DEVICE)
    compiled, old = dynamo(model, ()), []
    for name, change in CHANGES.items():
        compiled(x)
        with mock.patch.object(front_end, "_address_of", side_effect=AssertionError(name)):
            compiled(x)
        old.append(model.weight.untyped_storage())
        change(model, (new := torch.randn(4, 4)).to(DEVICE))
        assert_close(compiled(x), new.T)


def test_a_reused_id_is_not_recognised():
    memory = torch.ones(2).to(DEVICE)
    tensor = memory.detach()
    identities = Identities((tensor,))
    assert identities.match((tensor,)) and not identities.match((memory,))
    del tensor
    with mock.patch("torch_vkops.compiler.weights._ids", return_value=identities._ids):
        assert not identities.match((memory,))


def test_swapping_still_refuses_other_weak_references():
    first, second = torch.ones(1), torch.zeros(1)
    reference = weakref.ref(first)
    with pytest.raises(RuntimeError, match="weakref"):
        swap_tensors(first, second)
    assert reference().item() == 1


def test_a_swap_with_a_view_of_the_same_memory_is_noticed():
    model, x = nn.Linear(4, 4, bias=False).to(DEVICE), torch.eye(4).to(DEVICE)
    compiled = dynamo(model, ())
    before = [compiled(x) for _ in range(3)][-1]
    swap_tensors(model.weight, nn.Parameter(model.weight.data.T))
    assert_close(compiled(x), before.T)
