"""Things to save, copy and move, and how to tell that they arrived."""

import io
from pathlib import Path

import torch
from device_checks import assert_same_bits

# Written by version 0.1.0 from `checkpoint(DEVICE)`. Every later version must open it, so never write it again.
RELEASED = Path(__file__).parent / "checkpoint-0.1.0.pt"
WEIGHT = (torch.arange(54.0) % 7 - 3).view(6, 1, 3, 3)


def checkpoint(device):
    base = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last).to(device)
    weight = WEIGHT.to(device)
    return {
        "base": base,
        "view": base[0, 1, 1:],
        "half": torch.tensor([0.5, -2.0], dtype=torch.float16).to(device),
        "count": torch.tensor(2**40).to(device),
        "packed": torch.ops.vkops.prepack_depthwise_weight(weight),
    }


def check_checkpoint(loaded, device):
    expected = checkpoint("cpu")
    assert loaded.keys() == expected.keys()
    for name, tensor in loaded.items():
        assert (tensor.device, tensor.stride()) == (torch.device(device), expected[name].stride())
        assert_same_bits(tensor, expected[name])
    assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].untyped_storage().data_ptr()


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(3))
    return model
