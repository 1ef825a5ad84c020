"""The accuracy of a quantized pretrained language model. text.txt was written for this test."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from support import DEVICE

import torch_vkops

pytestmark = [pytest.mark.pretrained, pytest.mark.exhaustive]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME).float()


@pytest.fixture(scope="module")
def quantized(model):
    return {bits: torch_vkops.quantize(copy.deepcopy(model), bits) for bits in (8, 4)}


@pytest.fixture(scope="module")
def tokens():
    text = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    return transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids


@torch.no_grad()
def perplexity(model, tokens):
    return model(tokens, labels=tokens).loss.exp().item()


@torch.no_grad()
def plainly_rounded(model):
    """Rounds each group of 32 weights to 16 even steps from its least to its greatest."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.view(-1, 32)
            low = groups.amin(1, keepdim=True)
            step = (groups.amax(1, keepdim=True) - low) / 15
            groups.sub_(low).div_(step).round_().mul_(step).add_(low)
    return model


@pytest.mark.no_device
def test_perplexity(model, quantized, tokens):
    assert perplexity(quantized[8], tokens) <= 1.01 * perplexity(model, tokens)
    assert perplexity(quantized[4], tokens) <= perplexity(plainly_rounded(copy.deepcopy(model)), tokens)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_device_gives_the_cpus_tokens(quantized, tokens, bits):
    def generated(model, prompt):
        return model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, do_sample=False
        ).tolist()

    prompt = tokens[:, :2]
    assert generated(copy.deepcopy(quantized[bits]).to(DEVICE), prompt.to(DEVICE)) == generated(quantized[bits], prompt)
