"""`torch_vkops.quantize`, and what users then do with the model."""

import copy
import functools
import io
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from ops import samples  # noqa: F401  (first, since it and the families' samples import each other)
from ops.gemm.samples_quantized import dequantized
from support import DEVICE, guarded, label, shaders
from torch import nn

import torch_vkops
from torch_vkops import quantize
from torch_vkops.quantization import layers, rounding

both_widths = pytest.mark.parametrize("bits", [8, 4])
TOKENS = torch.tensor([[3, 0, 10]])
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_device=False)


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 2


class Tied(nn.Module):
    def __init__(self, embedding=nn.Embedding, hidden=37):
        super().__init__()
        self.embedding = embedding(11, 40)
        self.body = nn.Sequential(nn.Linear(40, hidden), nn.ReLU(), nn.Linear(hidden, 40, bias=False))
        self.head = nn.Linear(40, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)).to(self.head.weight.dtype))


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, layers.QuantizedLayer)]


def with_weights_of(quantized, model):
    """Gives an ordinary model the dequantized weights."""
    for name in quantized_names(quantized):
        model.get_submodule(name).weight.copy_(quantized.get_submodule(name).weight)
    return model


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize(("bits", "embedding"), [(8, nn.Embedding), (4, Scaled)])
def test_a_model_computes_with_its_dequantized_weights(bits, embedding):
    original = Tied(embedding)
    model = copy.deepcopy(original)
    assert quantize(model, bits) is model
    assert quantized_names(model) == ["embedding", "body.0", "body.2", "head"]
    assert [name for name, _ in model.named_parameters()] == ["body.0.bias"]
    assert (model.head.weight - original.head.weight).norm() < 3 * 2**-bits * original.head.weight.norm()
    expected = with_weights_of(model, original)(TOKENS)
    close(model(TOKENS), expected)
    with guarded():
        close(model.to(DEVICE)(TOKENS.to(DEVICE)), expected)
    assert model.head.weight_quantized.levels is model.embedding.weight_quantized.levels


@both_widths
def test_the_device_does_not_affect_the_state(bits):
    model = Tied().half()
    moved = quantize(copy.deepcopy(model).to(DEVICE), bits, 16).state_dict()
    assert {(type(tensor), tensor.device) for tensor in moved.values()} == {(torch.Tensor, DEVICE)}
    assert_same_state(moved, quantize(model, bits, 16).state_dict())


@pytest.mark.parametrize(("bits", "share"), [(8, 0.51), (4, 0.3125)])
def test_size(bits, share):
    layer = quantize(nn.Linear(2048, 4, bias=False).half(), bits)
    assert sum(tensor.nbytes for tensor in layer.buffers() if tensor.dim()) <= share * 2048 * 4 * 2


def test_four_bits_beat_plain_rounding():
    weight = torch.randn(64, 32)
    low, high = weight.amin(1, True), weight.amax(1, True)
    plain = ((weight - low) / (step := (high - low) / 15)).round() * step + low
    assert (dequantized(*rounding.rounded(weight, 4, 32), 32) - weight).norm() < (plain - weight).norm()


@both_widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=label)
def test_extreme_rows_are_rounded_well(bits, dtype):
    info, ramp = torch.finfo(dtype), torch.linspace(-1, 1, 9)
    rows = (
        ramp * 0,
        ramp * 0 - 3,
        ramp + 50,
        ramp * (info.max / 4),
        ramp * info.tiny * 1024,
        F.one_hot(torch.tensor(4), 9),
    )
    weight = torch.stack(rows).to(dtype)
    levels, scales = rounding.rounded(weight, bits, 8)
    errors = (dequantized(levels, scales.double(), 9, 8) - weight).abs().amax(1)
    assert (errors <= weight.double().abs().amax(1) * (0.1 if bits == 4 else 0.01)).all()


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
def test_copies_and_checkpoints(device):
    model = quantize(Tied(Scaled), 4).to(device)
    expected = model(TOKENS.to(device))
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = quantize(Tied(Scaled), 4).to(device)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    with torch.device("meta"):
        assigned = quantize(Tied(Scaled), 4)
    assigned.load_state_dict(model.state_dict(), assign=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded, assigned):
        assert other.head.weight_quantized is other.embedding.weight_quantized is not model.head.weight_quantized
        assert_same_state(other(TOKENS.to(device)), expected)


def test_a_checkpoint_with_other_groups_of_the_same_count_is_refused():
    with pytest.raises(RuntimeError, match="group_size is 32 in the checkpoint, but 20 in the model"):
        quantize(Tied(), 4, 20).load_state_dict(quantize(Tied(), 4, 32).state_dict())


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (8, 16), (4, None)])
def test_the_stored_checkpoint_still_loads(bits, group_size):
    stored = torch.load(Path(__file__).with_name("state_dicts-0.1.0.pt"), weights_only=True)[f"{bits}-{group_size}"]
    model = quantize(Tied(), bits, group_size)
    model.load_state_dict(stored["state_dict"])
    close(model(TOKENS), stored["output"])
    levels, scales, size = (
        stored["state_dict"][f"body.2.weight_quantized.{name}"] for name in ("levels", "scales", "group_size")
    )
    close(model.body[2].weight + 0, dequantized(levels, scales, 37, int(size)))


def test_casts_and_autocast_change_only_the_floats():
    model = quantize(Tied(hidden=40)).to(DEVICE)
    expected = model(TOKENS.to(DEVICE))
    with torch.autocast(DEVICE.type):
        results = [model(TOKENS.to(DEVICE))]
    results.append(model.half()(TOKENS.to(DEVICE)))
    assert (model.head.weight.dtype, model.head.weight_quantized.levels.dtype) == (torch.float16, torch.int8)
    for result in results:
        close(result, expected.half(), rtol=0.01, atol=0.01)


def test_a_weights_metadata_costs_no_launch_and_its_values_can_be_read():
    layer = quantize(nn.Linear(40, 11))
    expected = layer.weight.clone()
    layer.to(DEVICE)
    with shaders() as ran:
        weight = layer.weight
        assert (weight.shape, weight.size(1), weight.dtype, weight.device) == ((11, 40), 40, torch.float32, DEVICE)
    assert ran == [] and isinstance(weight, torch.Tensor)
    close(weight.cpu(), expected)


def test_attention_keeps_the_projection_that_it_reads():
    original = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    with pytest.warns(UserWarning, match=r"self_attn\.out_proj \(NonDynamicallyQuantizableLinear is a subclass"):
        model = quantize(copy.deepcopy(original))
    assert quantized_names(model) == ["linear1", "linear2"]
    x = torch.randn(1, 3, 16)
    close(model(x), with_weights_of(model, original)(x))


def test_conv1d_is_quantized_along_its_inputs():
    config = transformers.GPT2Config(vocab_size=11, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    original = transformers.GPT2LMHeadModel(config).eval()
    model = quantize(copy.deepcopy(original), 4)
    assert len(quantized_names(model)) == 6 and model.transformer.h[0].mlp.c_fc.weight.shape == (16, 64)
    close(model(TOKENS).logits, with_weights_of(model, original)(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:Initializing zero-element", "ignore:.*weight_norm. is deprecated")
def test_layers_that_cannot_be_quantized_are_left_and_named():
    left = {"wide": nn.Linear(4, 4).double(), "empty": nn.Linear(0, 4), "lazy": nn.LazyLinear(4)}
    left |= {
        "normed": nn.utils.weight_norm(nn.Linear(4, 4)),
        "done": quantize(nn.Linear(4, 4)),
        "lent": nn.Linear(4, 4),
    }
    model = nn.ModuleDict(left | {"plain": nn.Linear(4, 4), "unwanted": nn.Linear(4, 4), "table": nn.Embedding(4, 4)})
    model.borrowed = model["lent"].weight
    with pytest.warns(UserWarning) as caught:
        quantize(model, filter_fn=lambda module, name: name != "unwanted")
    (message,) = (str(warning.message) for warning in caught)
    assert [name for name in model if re.search(f" {name}(,| [(])", message)] == list(left)
    assert quantized_names(model) == ["done", "plain"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(({"bits": bits}, ValueError, "bits must be 8 or 4") for bits in (3, 8.0, "8", None)),
        *(({"group_size": size}, ValueError, "group_size must be") for size in (0, -32, 1.5, True)),
        ({"filter_fn": "head"}, TypeError, "filter_fn must be"),
        ({"filter_fn": lambda module, name: {"body.0": True}[name]}, KeyError, "body.2"),
        ({"model": {}}, TypeError, "must be an nn.Module"),
        ({}, ValueError, "embedding.weight has values that are not finite"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(arguments, error, message):
    model = Tied()
    model.head.weight[-1, -1] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        quantize(**{"model": model} | arguments)
    assert not quantized_names(model)
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize("frozen", [False, True], ids=["dynamo", "frozen"])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_compiled_models(frozen, dynamic):
    reference = quantize(Tied(Scaled), 4)
    model = copy.deepcopy(reference).to(DEVICE)
    torch.compiler.reset()
    if frozen:
        shapes = ({1: torch.export.Dim("length", max=64)},) if dynamic else None
        compiled = torch_vkops.compile(model, (TOKENS.to(DEVICE),), dynamic_shapes=shapes)
    else:
        compiled = torch.compile(model, backend="vkops", fullgraph=True, dynamic=dynamic)
    for length in (3, 4, 20) if dynamic else (3, 3):
        tokens = torch.randint(11, (1, length))
        close(compiled(tokens.to(DEVICE)), reference(tokens))
        if not frozen:  # torch.compile follows later changes to the weights
            reference = quantize(Tied(Scaled), 4)
            model.load_state_dict(reference.state_dict())
