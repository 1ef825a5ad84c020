"""Decoder layers, written as language models write them, match eager mode in few launches."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from front_ends import both, dynamo, launches, to
from support import DEVICE, first_and_exhaustive, guarded
from test_passes import Module
from torch import nn

import torch_vkops
from torch_vkops import runtime


class Norm(nn.Module):
    """With `shifted`, it multiplies by 1 + weight before it rounds, and otherwise by the weight after."""

    def __init__(self, width, shifted=False):
        super().__init__()
        self.weight, self.shifted = nn.Parameter(torch.rand(width) + (0.5 - shifted)), shifted

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (wide * (1 + self.weight.float())).type_as(x) if self.shifted else self.weight * wide.to(x.dtype)


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


class Layer(nn.Module):
    def __init__(self, batch, width, heads, groups, depth, length, bias=False, shifted=False, normed=False, gelu=False):
        super().__init__()
        self.depth, self.activation = depth, F.gelu if gelu else F.silu
        self.first, self.second = Norm(width, shifted), Norm(width, shifted)
        self.q_norm, self.k_norm = (Norm(depth, shifted) if normed else nn.Identity() for _ in range(2))
        self.q, self.k, self.v = (nn.Linear(width, count * depth, bias) for count in (heads, groups, groups))
        self.out, self.down = nn.Linear(heads * depth, width, False), nn.Linear(2 * width, width, False)
        self.gate, self.up = (nn.Linear(width, 2 * width, bias) for _ in range(2))
        self.register_buffer("keys", torch.zeros(batch, groups, length, depth))
        self.register_buffer("values", torch.zeros(batch, groups, length, depth))
        self.register_buffer("filled", torch.tensor(0))

    def forward(self, x, cos, sin, mask):
        normed = self.first(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.depth)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = rotated(self.q_norm(q), cos, sin), rotated(self.k_norm(k), cos, sin)
        places = torch.arange(x.shape[1], device=x.device) + self.filled
        self.filled.add_(x.shape[1])
        k, v = self.keys.index_copy_(2, places, k), self.values.index_copy_(2, places, v)
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.down(self.activation(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, layers, **sizes):
        super().__init__()
        self.layers = nn.ModuleList(Layer(**sizes) for _ in range(layers))
        self.register_buffer("rates", 0.5 ** torch.arange(sizes["depth"] // 2).repeat(2))

    def forward(self, x):
        first = self.layers[0]
        places = (torch.arange(x.shape[1], device=x.device) + first.filled)[:, None]
        mask = torch.arange(first.keys.shape[2], device=x.device) <= places
        angles = places * self.rates.float()
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        return x


SIZES = {"batch": 1, "width": 64, "heads": 4, "groups": 2, "depth": 16, "length": 256}


def decode(model, inputs, compiler=dynamo, **settings):
    """Checks the results and caches of a compiled copy, and returns the shaders of its last call."""
    moved, tolerance = copy.deepcopy(model).to(DEVICE), 16 * torch.finfo(inputs[0].dtype).eps + 1e-5
    compiled = compiler(moved, to(DEVICE, (inputs[0],)), **settings)
    for x in inputs:
        given = x.to(DEVICE)
        with torch_vkops.profile() as profile:
            result = compiled(given)
        actual, expected = to("cpu", (result, *moved.buffers())), (model(x), *model.buffers())
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return [kernel.name.rstrip("_0123456789") for kernel in profile.kernels]


@both
def test_a_layer_takes_at_most_ten_launches(compiler):
    inputs = torch.randn(2, 1, 1, 64).half().unbind()
    models = (Decoder(layers, **SIZES, normed=compiler is dynamo).half() for layers in (1, 2))
    one, two = (len(decode(model, inputs, compiler)) for model in models)
    assert two - one <= 7  # and one more if attention splits its keys


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(12), 1))
def test_drawn_layers_fuse(example, seed):
    dice = random.Random(f"{seed} {example}")
    groups, dtype = dice.randint(1, 3), dice.choice([torch.float32, torch.float16, torch.bfloat16])
    sizes = {"batch": dice.randint(1, 2), "width": dice.choice([24, 64]), "depth": dice.choice([8, 12, 32])}
    sizes |= {"groups": groups, "heads": groups * dice.randint(1, 3), "length": dice.choice([19, 300])}
    sizes |= {name: dice.random() < 0.5 for name in ("bias", "shifted", "normed", "gelu")}
    inputs = torch.randn(3, sizes["batch"], dice.choice([1, 1, 5]), sizes["width"]).to(dtype).unbind()
    with guarded():
        names = decode(Decoder(1, **sizes).to(dtype), inputs, (dynamo, torch_vkops.compile)[example % 2])
    assert names.count("rotary") == 1
    assert not {"copy", "cat", "scatter"}.intersection(names)
    norms = "projections" if inputs[0].shape[:2] == (1, 1) else "normalize"
    assert [name for name in names if name in ("projections", "normalize")] == [norms] * 2


def test_prompts_of_changing_lengths():
    names = decode(Decoder(1, **SIZES), [torch.randn(1, length, 64) for length in (3, 7, 2)], dynamic=True)
    assert names.count("rotary") == 1 and "scatter" not in names


def test_a_cache_that_comes_back_is_recorded_and_another_is_still_seen():
    """One compiled model alternates between two caches. On the CPU, each cache has a model of its own."""
    first = Decoder(5, **SIZES)
    models = [first, copy.deepcopy(first)]
    moved, inputs = copy.deepcopy(first).to(DEVICE), torch.randn(14, 1, 1, 64).unbind()
    caches = [[{name: t.to(DEVICE) for name, t in layer.named_buffers()} for layer in first.layers] for _ in models]
    compiled, stream, lengths = dynamo(moved, ()), runtime.context().stream, []

    def counting(commands, *buffers, extend=stream.extend):
        lengths.append(len(commands))
        extend(commands, *buffers)

    for x, which in zip(inputs, (0, 0, 0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 0, 1), strict=True):
        for layer, buffers in zip(moved.layers, caches[which], strict=True):
            layer._buffers.update(buffers)
        with mock.patch.object(stream, "extend", counting):
            torch.testing.assert_close(compiled(x.to(DEVICE)).cpu(), models[which](x), rtol=1e-4, atol=1e-4)
    assert lengths[5] == lengths[-1] < lengths[6] / 2
    moved.layers[2].filled.fill_(256)
    with pytest.raises(IndexError, match="256"):
        compiled(x.to(DEVICE)).cpu()


def test_a_full_cache_is_an_error():
    model, x = Decoder(1, **SIZES).half().to(DEVICE), torch.randn(1, 1, 64).half().to(DEVICE)
    model.layers[0].filled.fill_(256)
    with pytest.raises(IndexError, match="256"):
        dynamo(model, ())(x).cpu()
    assert not model.layers[0].keys.cpu().any()


@pytest.mark.parametrize("shifted", [False, True])
def test_a_norm_rounds_where_the_model_does(shifted):
    model, x = Norm(64, shifted).half(), torch.randn(2, 5, 3, 64).half().transpose(1, 2) * 300
    expected, compiled, x = model(x), dynamo(copy.deepcopy(model).to(DEVICE), ()), x.to(DEVICE)
    compiled(x)
    with torch_vkops.profile() as profile:
        actual = compiled(x)
    assert len(profile.kernels) == 1 and actual.stride() == expected.stride()
    assert (actual.cpu() != expected).float().mean() < 0.01


def test_rotations_of_tokens_before_heads():
    def forward(self, q, k, cos, sin):
        return rotated(q, cos, sin), rotated(k, cos, sin)

    inputs = torch.randn(2, 5, 4, 8), torch.randn(2, 5, 2, 8), torch.randn(5, 1, 8), torch.randn(5, 1, 8)
    assert launches(Module(forward), *inputs) == ["rotary"]


def test_writes_between_the_steps_are_seen():
    def forward(self, x, cache):
        x = x * 2
        scale, kept = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), x * x[0, 0]
        repeated = cache.repeat_interleave(2, 1)
        x[..., :2].add_(1), cache.add_(1)
        turned = kept + torch.cat((-x[..., 4:], x[..., :4]), -1) * kept[0, 0]
        return F.scaled_dot_product_attention(x * scale + turned, repeated, repeated)

    assert "normalize" not in launches(Module(forward), torch.randn(1, 4, 3, 8), torch.randn(1, 2, 5, 8))


def test_attention_reads_a_cache_up_to_the_last_key_that_is_shown():
    def attend(query, cache, new, mask):
        cache[:, :, :1] = new
        return F.scaled_dot_product_attention(query, cache, cache, mask)

    compiled, (query, new) = dynamo(attend, ()), torch.randn(2, 2, 2, 1, 16).half()
    for shown, length in ((0, 600), (1, 600), (600, 600), (65, 528), (130, 560)):  # the length becomes dynamic
        cache, mask = torch.randn(2, 2, length, 16).half(), torch.zeros(2, 1, 1, length, dtype=torch.bool)
        mask[0, ..., shown // 2 : shown] = True  # the other sample sees no key
        expected = attend(query, cache, new, mask)
        cache[:, :, max(shown, 1) :] = torch.nan
        actual = compiled(*to(DEVICE, (query, cache, new, mask)))
        torch.testing.assert_close(actual.cpu(), expected, rtol=2e-3, atol=2e-3)


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        scales = linear.weight.abs().amax(1, keepdim=True) / 127
        self.register_buffer("weight", (linear.weight / scales).round().to(torch.int8))
        self.register_buffer("scales", scales)

    def forward(self, x):
        return torch.ops.vkops.quantized_linear(x, self.weight, self.scales)


@pytest.mark.parametrize("tokens", first_and_exhaustive([1, 3], 1))
def test_a_quantized_layer_fuses_too(tokens):
    model = Decoder(1, **SIZES).half()
    for name in ("q", "k", "v", "out", "gate", "up", "down"):
        setattr(model.layers[0], name, Int8Linear(getattr(model.layers[0], name)))
    names = decode(model, torch.randn(2, 1, tokens, 64).half().unbind())
    assert sum(name.startswith(("projections", "few_rows")) for name in names) == (4 if tokens == 1 else 7)
    assert "pointwise" not in names[-4:]  # the residuals and the gate are epilogues


@pytest.mark.parametrize("use", ["alone", "returned", "shifted", "written"])
def test_a_norm_joins_the_layers_of_its_row_if_nothing_else_sees_it(use):
    def forward(self, x):
        x = x * 300
        normed = self.norm(x) + 1 if use == "shifted" else self.norm(x)
        if use == "written":
            x[:, :8].neg_()
        return self.first(normed).relu() * self.second(normed), normed if use == "returned" else x

    model = Module(forward, norm=Norm(40), first=nn.Linear(40, 8), second=nn.Linear(40, 8))
    names = launches(model, torch.randn(1, 40))
    assert "projections" in names and ("normalize" in names) == (use != "alone")


def test_the_largest_epilogue_of_a_gate_comes_before_its_product():
    """Two integer scalars and exact rounding take the most push constants."""

    def forward(self, x):
        return ((self.first(x).long() + 5) * 3).half() * self.second(x)

    model = Module(forward, first=nn.Linear(8, 8, False), second=nn.Linear(8, 8, False)).half()
    for layer in model.children():
        layer.weight.copy_(torch.randint(-3, 4, (8, 8)))
    assert launches(model, torch.randint(-3, 4, (1, 8)).half()) == ["projections"]


def test_joined_layers_see_their_weights_change():
    def forward(self, x):
        return self.first(x) * self.second(x).sigmoid() + self.third(x).flip(1) + self.fourth(x).flip(1)

    model = Module(forward, **{name: nn.Linear(40, 8) for name in ("first", "second", "third", "fourth")}).to(DEVICE)
    compiled, x = dynamo(model, ()), torch.randn(1, 40).to(DEVICE)
    for layer in model.children():
        layer.weight.neg_()
        with torch_vkops.profile() as profile:
            result = compiled(x)
        assert any(kernel.name.startswith("projections") for kernel in profile.kernels)
        torch.testing.assert_close(result.cpu(), model(x).cpu())
