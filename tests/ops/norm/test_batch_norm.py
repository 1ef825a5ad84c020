"""Batch norm in eval mode."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FLOATS, assert_same_layout, call, guarded, label, moved, random, shaders
from torch.fx.experimental.proxy_tensor import make_fx

from torch_vkops.dispatch.registry import OVERRIDES
from torch_vkops.errors import FallbackError

aten = torch.ops.aten
INPUTS = {
    "odd_planes": lambda: random(3, 40, 7, 7),
    "channels_last": lambda: random(3, 7, 7, 40).permute(0, 3, 1, 2),
    "cropped": lambda: random(3, 44, 9, 10)[:, 2:-2, 1:-1, 1:-1],
    "rows": lambda: random(5, 40),
    "empty": lambda: random(0, 40, 3),
}


def statistics(dtype=torch.float32):
    """The mean, the variance, the weight and the bias."""
    return [values.to(dtype) for values in (random(40), random(40).abs() + 0.5, random(40), random(40))]


def check(*args):
    with guarded():
        on_device = moved(list(args))
        with shaders() as names:
            actual = F.batch_norm(*on_device)
    expected = F.batch_norm(*args)
    assert len(names) == bool(expected.numel())
    assert_same_layout(actual, expected)
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
def test_every_layout_is_one_launch(make):
    check(make(), *statistics())


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=label)
def test_16_bit_input_with_either_statistics(dtype):
    for own in (dtype, torch.float32):
        check(INPUTS["odd_planes"]().to(dtype), *statistics(own))


def test_without_weight_or_bias():
    check(random(2, 40, 3), *statistics()[:2])


@pytest.mark.parametrize(
    ("operator", "training"),
    [
        (aten.native_batch_norm, [False]),
        (aten._native_batch_norm_legit, [False]),
        (aten._native_batch_norm_legit_no_training, []),
        (aten._batch_norm_no_update, []),
    ],
    ids=str,
)
def test_operators_with_several_results(operator, training):
    mean, variance, weight, bias = statistics()
    args = random(2, 40, 3), weight, bias, mean, variance, *training, 0.1, 1e-3
    torch.testing.assert_close(call(operator, DEVICE, *args), operator(*args), check_device=False)


def test_tracing_leaves_one_batch_norm():
    def traced(x, mean, variance):
        return OVERRIDES[aten.batch_norm.default](x, None, None, mean, variance, False, 0.1, 1e-5, True)

    graph = make_fx(traced, tracing_mode="fake")(*moved([random(2, 40, 3), *statistics()[:2]]))
    operators = [node.target for node in graph.graph.nodes if hasattr(node.target, "overloadpacket")]
    assert operators == [aten._native_batch_norm_legit_no_training.default]


def test_training_is_a_fallback():
    with pytest.raises(FallbackError, match="eval mode"):
        call(F.batch_norm, DEVICE, random(2, 40, 3), *statistics(), training=True)


def test_bad_statistics_are_refused():
    x, (mean, variance, *_) = moved(random(2, 40, 3)), moved(statistics())
    with pytest.raises(RuntimeError, match="running_var should contain 40"):
        F.batch_norm(x, mean, variance[:1])
    with pytest.raises(RuntimeError, match=f"input is on {DEVICE}, running_mean is on cpu"):
        F.batch_norm(x, mean.cpu(), variance)
    with pytest.raises(RuntimeError, match="must be defined"):
        F.batch_norm(x, None, None)
    with pytest.raises(RuntimeError, match="mixed dtype"):
        F.batch_norm(x, mean.half(), variance.half())
