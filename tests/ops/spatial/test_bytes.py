"""Resizing uint8 images gives the bytes of PyTorch's CPU kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, first_and_exhaustive, random

import torch_vkops
from ops.oracles import assert_same, check_function

FILTERS = list(itertools.product(("bilinear", "bicubic"), (True, False)))


def check(x, size, mode, antialias, **options):
    check_function(F.interpolate, F.interpolate, x, size, mode=mode, antialias=antialias, judge=assert_same, **options)


@pytest.mark.parametrize(("mode", "antialias"), FILTERS)
@pytest.mark.parametrize("layout", first_and_exhaustive([torch.contiguous_format, torch.channels_last]), ids=str)
def test_the_bytes_are_the_cpus(mode, antialias, layout):
    """Enlarging to 224 or 448 gives cubic weights that are ties when they are rounded."""
    x = random(2, 3, 37, 75, dtype=torch.uint8).contiguous(memory_format=layout)
    for size in [(9, 224), (448, 12), (37, 20), (1, 75), (37, 75)]:
        check(x, size, mode, antialias)
    check(x, (20, 96), mode, antialias, align_corners=True)
    check(x, None, mode, antialias, scale_factor=(0.3, 1.5))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@torch.no_grad()
def test_a_compiled_resize_uploads_its_weights_once(dynamic):
    def model(x):
        return F.interpolate(x, (9, 12), mode="bilinear", antialias=True)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="vkops", fullgraph=True, dynamic=dynamic)
    for width in (20, 31):
        x = random(2, 3, 17, width, dtype=torch.uint8)
        compiled(on_device := x.to(DEVICE))
        with torch_vkops.profile() as profile:
            result = compiled(on_device)
        assert [kernel.name for kernel in profile.kernels] == ["resample"] * 2
        assert torch.equal(result.cpu(), model(x))
