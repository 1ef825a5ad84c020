"""Unmodified models on the device. A fallback is an error in every test."""

import pytest
import torch
import zoo
from support import DEVICE

FORMS = {"fp32": (torch.float32, torch.contiguous_format), "fp16": (torch.float16, torch.channels_last)}


@pytest.fixture(scope="module", params=zoo.names())
def name(request):
    """Runs each model's tests together, while the zoo still holds it."""
    return request.param


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_a_model_matches_the_cpu(name, form):
    dtype, memory_format = FORMS[form]
    model, args, kwargs = zoo.build(name, dtype, DEVICE, memory_format)
    first, replayed = (zoo.tensors(model(*args, **kwargs)) for _ in range(2))
    zoo.assert_matches(name, first, dtype)
    for a, b in zip(first, replayed, strict=True):
        assert a.device == DEVICE and torch.equal(a.cpu(), b.cpu())


def test_the_result_for_another_input_would_not_pass(name):
    for result in zoo.expected(name):
        assert zoo.error(result.flip(0), [result]) > 3 * zoo.TOLERANCE[torch.float16]
