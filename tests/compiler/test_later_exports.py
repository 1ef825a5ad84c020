"""An export that `torch_vkops.compile` makes for later inputs gives the model as it was compiled, or an error."""

import pytest
import torch
from support import DEVICE
from torch import nn
from torch.export import Dim

import torch_vkops


class Branches(nn.Module):
    """Uses other weights for a single row, as a decoder may."""

    def __init__(self):
        super().__init__()
        self.many, self.one = nn.Parameter(torch.full((4,), 2.0)), nn.Parameter(torch.full((4,), 3.0))
        self.table, self.scale, self.drop = torch.ones(4).to(DEVICE), 1.0, nn.Dropout(1.0)

    def forward(self, x):
        return self.drop(x * self.one * self.table * self.scale) if x.shape[0] == 1 else x * self.many


@pytest.fixture
def model():
    with torch.no_grad():
        yield Branches().to(DEVICE).eval()


def compiled(model):
    function = torch_vkops.compile(model, (torch.ones(5, 4).to(DEVICE),), dynamic_shapes=[{0: Dim("n", max=64)}])
    return lambda rows: function(torch.ones(rows, 4).to(DEVICE))[0, 0].item()


def test_weights_of_another_path_are_frozen_too(model):
    first = compiled(model)
    for tensor in (model.many, model.one, model.table):
        tensor.mul_(10)
    assert (first(2), first(1)) == (2, 3)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model, "scale", 7.0), "model.scale"),
        (lambda model: setattr(model, "table", model.table * 7), "model.table"),
        (lambda model: setattr(model, "drop", nn.Tanh()), "model.drop"),
        (nn.Module.cpu, "the device, dtype or shape of model.many"),
    ],
)
def test_a_change_is_refused_by_name(model, change, name):
    first = compiled(model)
    change(model)
    assert first(2) == 2
    with pytest.raises(RuntimeError, match=f"{name} has changed since"):
        first(1)


def test_modes_and_hooks_of_another_path_are_followed(model):
    first = compiled(model)
    assert first(1) == 3
    model.train()
    assert first(1) == 0
    model.eval().drop.register_forward_hook(lambda module, args, result: result + 1)
    assert first(1) == 4


def test_live_state_is_no_change():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(4))

        def forward(self, x):
            self.calls = self.calls + 1
            return x * self.calls

    with torch.no_grad():
        first = compiled(Counts().to(DEVICE))
        assert [first(rows) for rows in (2, 1, 3, 1)] == [1, 2, 3, 4]


@torch.no_grad()
def test_a_static_model_refuses_a_change_too():
    class Scales(nn.Module):
        scale = 2.0

        def forward(self, a, b):
            return (a + b) * self.scale

    a, b = torch.ones(2, 4).to(DEVICE)
    fast = torch_vkops.compile(model := Scales(), (a, b))
    model.scale = 3.0
    assert fast(a, b)[0].item() == 4
    with pytest.raises(RuntimeError, match="the model has changed since"):
        fast(a, a)


@torch.no_grad()
def test_many_exports_give_a_warning():
    fast = torch_vkops.compile(
        lambda x: sum(x.unbind(0)), (torch.ones(9, 4).to(DEVICE),), dynamic_shapes=[[Dim.AUTO, None]]
    )
    with pytest.warns(UserWarning, match="keeps exporting"):
        assert [fast(torch.ones(rows, 4).to(DEVICE))[0].item() for rows in range(2, 7)] == [2, 3, 4, 5, 6]
