"""PyTorch's convolution functions reach our shaders."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, label, random, shaders
from torch._subclasses.fake_tensor import FakeTensorMode

from ops.oracles import check_function
from ops.samples import T, channels_last, transposed


def made(args, dtype=torch.float32):
    return [a.make(dtype) if isinstance(a, T) else a for a in args]


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (F.conv1d, (T(2, 8, 21), T(6, 8, 3), T(6)), {"stride": 2, "padding": 3, "dilation": 2}),
        (F.conv1d, (T(2, 21, 8, view=transposed), T(8, 1, 3)), {"padding": "same", "groups": 8}),
        (F.conv1d, (T(8, 21), T(6, 8, 1)), {}),
        (F.conv2d, (T(4, 6, 7), T(4, 4, 3, 3)), {"padding": "same"}),
    ],
    ids=["1d", "1d_depthwise", "1d_unbatched", "2d_unbatched"],
)
def test_other_forms_of_convolution(function, args, kwargs):
    with shaders() as ran:
        check_function(function, function, *made(args), **kwargs)
    assert {"gemm_plain", "depthwise"} & set(ran)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_traced_channels_last_convolution_can_be_flattened(dynamic):
    def model(x, w):
        return F.conv2d(x, w, padding=1).flatten(1)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        for batch in (2, 3):
            check_function(compiled, model, channels_last(random(batch, 4, 6, 7)), random(8, 4, 3, 3))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=label)
@pytest.mark.parametrize("function", [F.conv3d, F.conv_transpose3d])
def test_a_fake_3d_convolution_has_the_real_strides(function, layout):
    x, w = random(2, 4, 3, 4, 5).contiguous(memory_format=layout).to(DEVICE), random(4, 4, 1, 1, 1).to(DEVICE)
    with FakeTensorMode() as mode:
        fake = function(mode.from_tensor(x), mode.from_tensor(w))
    assert fake.stride() == function(x, w).stride() == x.stride()
