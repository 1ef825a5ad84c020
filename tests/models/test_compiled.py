"""The same models through both of the compiler's front ends. A fallback is an error in every test."""

from unittest import mock

import pytest
import torch
import zoo
from support import DEVICE, however_long

import torch_vkops
from torch_vkops.compiler import segment
from torch_vkops.tools.bench import networks

FORMS = {
    "dynamo-device-fp32": (False, DEVICE, torch.float32),
    "frozen-device-fp16": (True, DEVICE, torch.float16),
    "dynamo-cpu-fp16": (False, torch.device("cpu"), torch.float16),
    "frozen-cpu-fp32": (True, torch.device("cpu"), torch.float32),
}


@pytest.fixture(scope="module", params=zoo.names())
def name(request):
    return request.param


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_a_compiled_model_matches_the_cpu(name, form):
    frozen, device, dtype = FORMS[form]
    model, args, kwargs = zoo.build(name, dtype, device)
    torch.compiler.reset()
    compiled = torch_vkops.compile(model, args, kwargs) if frozen else torch.compile(model, backend="vkops")
    first = zoo.tensors(compiled(*args, **kwargs))
    zoo.assert_matches(name, first, dtype)
    with however_long(), torch_vkops.profile() as profile:
        again = zoo.tensors(compiled(*args, **kwargs))
    assert profile.kernels
    assert device != DEVICE or profile.submits == 1
    for a, b in zip(first, again, strict=True):
        assert a.device == device and torch.equal(a.cpu(), b.cpu())


@torch.no_grad()
def test_resnet50_at_batch_64_is_one_replay_of_at_most_60_launches():
    """Planned but not run, which would take a software driver minutes."""
    images = torch.empty(64, 3, 224, 224, dtype=torch.float16, device=DEVICE, memory_format=torch.channels_last)
    with mock.patch.object(segment, "Replay") as replay:
        torch_vkops.compile(networks.resnet50(small=False).eval().half().to(DEVICE), (images,))
    assert replay.call_count == 1
    assert 53 < len(replay.call_args.args[0].launches) <= 60
