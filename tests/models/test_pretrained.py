"""A pretrained text encoder on the device. tests/test_example.py has the pretrained ResNet-50."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE

SENTENCES = ["A cat sleeps on the sofa.", "The kitten is having a nap on a couch, as usual.", "Interest rates rose."]


def embed(model, tokens):
    mask = tokens["attention_mask"].unsqueeze(-1)
    return F.normalize((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1))


@pytest.mark.pretrained
@torch.inference_mode()
@pytest.mark.exhaustive
def test_minilm_gives_the_cpus_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    expected = embed(model, tokens)
    actual = embed(model.to(DEVICE), tokens.to(DEVICE))
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-6)
    cat, kitten, rates = actual
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
