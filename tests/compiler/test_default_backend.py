"""`torch.compile` with no backend named."""

from unittest import mock

import pytest
import torch
from front_ends import assert_close
from support import DEVICE, shaders


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "settings", [{}, {"mode": "reduce-overhead"}, {"backend": "inductor", "options": {"epilogue_fusion": False}}]
)
def test_a_model_on_our_device_is_fused_by_our_compiler(settings):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).to(DEVICE), torch.randn(4, 8).to(DEVICE)
    compiled = torch.compile(model, **settings)
    compiled(x)
    with shaders() as names:
        actual = compiled(x)
    assert len(names) == 1
    assert_close(actual, model(x))


def test_a_hook_that_is_added_later_runs():
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)).to(DEVICE), torch.ones(2, device=DEVICE)
    compiled = torch.compile(model)
    before = compiled(x)
    model[0].register_forward_hook(lambda module, inputs, result: result + 1)
    assert_close(compiled(x), before + 1)


def test_other_devices_still_go_to_inductor():
    compiled = torch.compile(lambda x: x + 1)
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=lambda graph, *_, **__: graph) as inductor:
        assert compiled(torch.ones(1, device=DEVICE)).item() == 2 and not inductor.called
        assert compiled(torch.ones(1)).item() == 2 and inductor.call_count == 1


def test_a_call_that_needs_gradients_gets_them_uncompiled(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    model = torch.nn.Linear(2, 1).to(DEVICE)
    with torch.enable_grad(), pytest.warns(UserWarning, match="runs uncompiled"):
        torch.compile(model)(torch.tensor([1.0, 2.0], device=DEVICE)).backward()
    assert model.weight.grad.tolist() == [[1, 2]]


def test_any_variables_may_be_in_a_frame():
    class Unfinished(torch.nn.Module):
        def __init__(self, x):
            torch._dynamo.graph_break()
            super().__init__()
            self.x = x

    (cycle := []).append(cycle)
    assert torch.compile(lambda x, other: Unfinished(x).x + 1)(torch.ones(1, device=DEVICE), cycle).item() == 2


def test_a_generator_on_our_device_is_taken():
    draw = torch.compile(lambda x, generator: x + torch.rand(2, device=x.device, generator=generator))
    actual = draw(torch.zeros(2, device=DEVICE), torch.Generator(DEVICE).manual_seed(1))
    assert_close(actual, torch.rand(2, generator=torch.Generator().manual_seed(1)))
