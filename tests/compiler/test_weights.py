"""`torch.compile` follows a model's weights, and `torch_vkops.compile` freezes them."""

import copy
import gc
import os
from unittest import mock

import torch
from front_ends import assert_close, both, dynamo, places, randomised
from support import DEVICE
from torch import nn

import torch_vkops
from torch_vkops.compiler.dynamo import STATES_KEPT


def network():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)
    return randomised(nn.Sequential(*layers))


def on_cpu(model, x):
    return copy.deepcopy(model).cpu()(x)


def assign_data(model):
    model[0].weight.data = model[0].weight.data * 2


def replace_parameter(model):
    model[4].weight = nn.Parameter(model[4].weight * 3)


def transpose_data(model):
    model[0].weight.data = model[0].weight.data.mT


def fused_step(model):
    weight = model[0].weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[1:3, 1] = 1
    with mock.patch.dict(os.environ, VKOPS_FALLBACK="allow"):
        torch.optim.Adam([weight], 0.5, fused=weight.is_cpu).step()


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "one element": lambda model: model[0].weight[2, 1, 1].add_(5),
    "a buffer": lambda model: model[1].running_var.add_(1),
    "a weight that is not folded": lambda model: model[4].weight.neg_(),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "a buffer through data": lambda model: model[1].running_mean.data[3].add_(1),
    "from the CPU through data": lambda model: model[4].weight.data.copy_(torch.randn(3, 32)),
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "one row through data": lambda model: model[0].weight.data[2, 1].add_(5),
    "a step of an optimizer": fused_step,
    "transposed in place": lambda model: model[0].weight.transpose_(2, 3),
    "transposed through data": transpose_data,
    "assigned data": assign_data,
    "a new parameter": replace_parameter,
}


@places
def test_dynamo_notices_changes(device):
    model, x = network().to(device), torch.randn(2, 4, 4, 4)
    compiled = dynamo(model, ())
    before = compiled(x.to(device)).cpu()
    for name, change in CHANGES.items():
        change(model)
        after = compiled(x.to(device)).cpu()
        assert not torch.equal(before, after), name
        assert_close(before := after, on_cpu(model, x))


@places
def test_loading_weights_in_inference_mode_is_noticed(device):
    with torch.inference_mode():
        model, index = nn.Embedding(100, 16).to(device), torch.tensor([7]).to(device)
        compiled, state = dynamo(model, ()), {"weight": model.weight.clone()}
        compiled(index)
        state["weight"][7] = 0
        model.load_state_dict(state)
        assert not compiled(index).any()


def test_a_weight_whose_storage_has_grown_is_still_followed():
    model, x = network().to(DEVICE), torch.randn(2, 4, 4, 4)
    compiled = dynamo(model, ())
    compiled(x.to(DEVICE))
    model[0].weight.detach().resize_(9999).fill_(0.1)
    assert_close(compiled(x.to(DEVICE)), on_cpu(model, x))


@places
def test_frozen_weights_stay(device):
    model, x = network().to(device), torch.randn(2, 4, 4, 4)
    compiled, expected = torch_vkops.compile(model, (x.to(device),)), on_cpu(model, x)
    for change in CHANGES.values():
        change(model)
    assert_close(compiled(x.to(device)), expected)
    del model
    assert_close(
        compiled(x.to(device)[:, :, :, :].flip(0).flip(0).contiguous(memory_format=torch.channels_last)), expected
    )


@places
def test_weights_stay_frozen_after_a_step_that_cannot_be_traced(device):
    class Model(nn.Linear):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x @ self.weight, lambda x: x.cos(), (x,)).relu_() @ self.weight

    model, x = Model(4, 4, bias=False).to(device), torch.ones(2, 4, device=device)
    model.weight.fill_(1)
    compiled = torch_vkops.compile(model, (x,))
    model.weight.zero_()
    assert_close(compiled(x), torch.full((2, 4), 16.0))


@both
@places
def test_instances_of_one_class_keep_their_own_weights(compiler, device):
    models, x = [network().to(device) for _ in range(3)], torch.randn(2, 4, 4, 4)
    compiled = [compiler(model, (x.to(device),)) for model in models]
    for _ in range(2):
        assert_close([each(x.to(device)) for each in compiled], [on_cpu(model, x) for model in models])
    with torch_vkops.profile() as profile:
        for each in compiled:
            each(x.to(device))
    assert "pointwise" not in {kernel.name for kernel in profile.kernels}, "the weights were folded again"


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.step = nn.Parameter(torch.ones(3))

    def forward(self, x):
        self.total += self.step * 2
        return x * self.total.exp()


@both
@places
def test_a_model_may_write_to_its_buffers(compiler, device):
    model, x = Counter().to(device), torch.ones(3, device=device)
    compiled = compiler(model, (x,))
    assert_close([compiled(x), compiled(x)], [torch.full((3,), 2.0).exp(), torch.full((3,), 4.0).exp()])
    assert_close(model.total, torch.full((3,), 4.0))


@both
@places
def test_a_write_to_one_buffer_shows_in_another_that_shares_its_memory(compiler, device):
    class Model(Counter):
        def forward(self, x):
            self.total += 1
            return x + self.first * 2

    model, x = Model().to(device), torch.zeros(1, device=device)
    model.register_buffer("first", model.total[:1])
    compiled = compiler(model, (x,))
    assert [compiled(x).item(), compiled(x).item()] == [2, 4]


@places
def test_one_element_of_a_buffer_from_inference_mode_is_noticed(device):
    with torch.inference_mode():
        model, x = nn.BatchNorm1d(400).eval().to(device), torch.zeros(2, 400, device=device)
        compiled = dynamo(model, ())
        compiled(x)
        model.running_mean[100] = 5
        assert_close(compiled(x), model(x))


def test_an_input_is_never_taken_for_a_buffer():
    compiled, items = dynamo(lambda kv_buffers: kv_buffers[0].sum(), ()), [torch.zeros(400)]
    compiled(items)
    items[0].numpy()[100] = 5
    assert compiled(items).item() == 5


@both
def test_batch_norm_in_training_mode_updates_its_statistics(compiler, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    theirs, x = network().train(), torch.randn(2, 4, 4, 4)
    ours = copy.deepcopy(theirs).to(DEVICE)
    compiled = compiler(ours, (x.to(DEVICE),))
    for _ in range(2):
        assert_close(compiled(x.to(DEVICE)), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def allocated():
    gc.collect()
    return torch.vulkan.memory_allocated()


@places
def test_new_shapes_share_the_weights_and_a_dead_model_frees_them(device):
    start = allocated()
    model = randomised(nn.Sequential(nn.Conv2d(256, 256, 3), nn.BatchNorm2d(256))).to(device)
    compiled, size = dynamo(model, ()), model[0].weight.nbytes
    compiled(torch.randn(2, 256, 3, 3).to(device))
    first = allocated()
    compiled(torch.randn(3, 256, 3, 3).to(device))
    second = allocated()
    compiled(torch.randn(4, 256, 3, 3).to(device))
    assert first - start > size / 2 > allocated() - second
    del model, compiled
    assert allocated() - start < size / 2


def test_buffers_that_a_model_has_replaced_do_not_each_keep_a_copy_of_its_weights():
    class Recurrent(nn.Linear):
        def forward(self, x):
            self.state = super().forward(self.state + x).tanh()
            return self.state

    model, x = Recurrent(256, 256), torch.randn(1, 256)
    model.register_buffer("state", torch.zeros(1, 256))
    eager, compiled, start = copy.deepcopy(model), dynamo(model, ()), allocated()
    history = [compiled(x) for _ in range(3 * STATES_KEPT)]
    assert allocated() - start < (STATES_KEPT + 1) * model.weight.nbytes
    assert_close(history, [eager(x) for _ in history])
