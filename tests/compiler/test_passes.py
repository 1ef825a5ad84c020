"""What each pass fuses, what it must leave alone, and that it can be switched off."""

import pytest
import torch
import torch.nn.functional as F
from front_ends import both, launches, places, randomised
from torch import nn

import torch_vkops
from torch_vkops.compiler import passes


class Module(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, *args):
        return self.function(self, *args)


def image(channels=8):
    return torch.randn(2, channels, 6, 6).contiguous(memory_format=torch.channels_last)


def conv(**options):
    return nn.Conv2d(8, 8, 3, padding=1, **options).to(memory_format=torch.channels_last)


def others(names):
    """All but the launches of GEMMs, which may be split in two."""
    return [name for name in names if not name.startswith(("gemm", "gemv", "few_rows"))]


def block():
    def forward(self, x):
        y = self.norm(self.first(x.clone())).relu_()
        y = self.second(y.clone().mT.clone().mT) * 0.5
        y += x.clone()
        y = F.local_response_norm(y.relu_(), 3)
        return self.head((y * 2).tanh().flatten(1))

    parts = {"first": nn.Conv2d(8, 8, 3, padding=1), "second": nn.Conv2d(8, 8, 3, padding=1)}
    return Module(forward, **parts, norm=nn.BatchNorm2d(8), head=nn.Linear(8 * 36, 4))


@both
@places
def test_a_block_is_fused_whole(compiler, device):
    assert others(launches(block(), image(), compiler=compiler, device=device)) == ["lrn", "pointwise", "copy"]


@both
def test_a_3d_block_is_fused_and_stays_channels_last(compiler):
    def forward(self, x):
        y = self.norm(self.first(x)).relu_()
        return (self.second(y) + self.shift + y).relu()

    first, second = (nn.Conv3d(8, 8, 3, padding=1, bias=False) for _ in range(2))
    shift = nn.Parameter(torch.randn(8, 1, 1, 1))
    model = Module(forward, first=first, norm=nn.BatchNorm3d(8), second=second, shift=shift)
    assert others(launches(model, torch.randn(2, 8, 3, 4, 5), compiler=compiler)) == ["copy"]


def frozen_norm(self, x):
    """As torchvision's `FrozenBatchNorm2d` computes it."""
    norm = self.norm
    scale = (norm.weight * (norm.running_var + 1e-5).rsqrt()).reshape(1, -1, 1, 1)
    return (self.conv(x) * scale + (norm.bias.view(-1, 1, 1) - norm.running_mean.view(-1, 1, 1) * scale)).relu()


@both
@pytest.mark.parametrize(
    "function",
    [
        frozen_norm,
        lambda self, x: (self.conv(x) - self.norm.bias.view(8, 1, 1)) / self.norm.weight.view(8, 1, 1) * 3 + x,
        lambda self, x: (self.norm.weight[0] * self.norm(self.conv(x))).add_(1),
    ],
)
def test_scales_and_shifts_fold_into_a_convolution(function, compiler):
    assert others(launches(Module(function, conv=conv(), norm=nn.BatchNorm2d(8)), image(), compiler=compiler)) == []


def test_scales_can_be_skipped():
    model = Module(lambda self, x: sum([0.5] * 40, self.conv(x)), conv=conv())  # too long for an epilogue
    assert others(launches(model, image())) == []
    assert "pointwise" in launches(model, image(), options={"skip": ["scales"]})


@pytest.mark.parametrize(("size", "scale"), [(1e-3, 1e5), (1e3, 1e-6)])
def test_a_scale_that_fp16_weights_cannot_hold_stays_apart(size, scale):
    layer = nn.Conv2d(8, 8, 1, bias=False)
    layer.weight.data = torch.eye(8).view(8, 8, 1, 1) * (1 if scale > 1 else 0.01)
    model = Module(lambda self, x: self.conv(x) * scale, conv=layer).half().vulkan()
    x = (image() * size).half().vulkan()
    torch.testing.assert_close(torch_vkops.compile(model, x)(x).cpu(), model(x).cpu(), rtol=2e-3, atol=2**-24)


@pytest.mark.parametrize("name", ["in_place", "copies", "lrn", "batch_norm", "epilogues", "pointwise", "constants"])
def test_each_pass_saves_launches_and_can_be_skipped(name, monkeypatch):
    model, x, frozen = block(), image(), {"compiler": torch_vkops.compile, "device": "cpu"}
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")  # LRN's steps include 3-D pooling
    counts = [len(launches(model, x, **frozen, options={"skip": ["placement", *more]})) for more in ([name], [])]
    assert counts[0] > counts[1]


def test_all_passes_can_be_skipped():
    assert others(launches(block(), image(), options={"skip": passes.NAMES})).count("pointwise") == 7


def test_images_are_converted_only_at_the_edges():
    model, x = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))), torch.randn(2, 8, 6, 6)
    names = launches(model, x)
    assert names[-1] == "copy"
    assert others(names[1:-1]) == []
    assert others(launches(model, x, options={"skip": "channels_last"})) == []


ACTIVATIONS = [F.relu, F.relu6, F.hardtanh, F.silu, F.gelu, nn.GELU("tanh"), F.hardswish, torch.sigmoid]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_fuse_into_matmuls(activation):
    model = Module(lambda self, x: activation(self.linear(x) + x), linear=nn.Linear(8, 8))
    assert others(launches(model, torch.randn(2, 3, 8) * 3)) == []


def test_a_factor_of_one_is_a_copy():
    assert "pointwise" not in launches(lambda x: (x.flip(0) / 1.0 * 1).flip(1), torch.randn(3, 8))
    launches(lambda x: (y := x * 1, x.add_(1), y + x, x.int() / 1), torch.randn(3, 8))


def test_a_factor_of_one_may_scale_a_number_or_a_size():
    launches(lambda x: x + torch.mul(2.0, 1) + torch.div(x.shape[0], 1), torch.randn(3), dynamic=True)


def test_a_bias_fuses():
    model = Module(lambda self, x: (x @ self.w + self.b).relu(), w=nn.Parameter(torch.randn(8, 4)))
    model.b = nn.Parameter(torch.randn(4))
    assert others(launches(model, torch.randn(2, 3, 8))) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: (y := self.conv(x), y.relu()),
        lambda self, x: (y := self.conv(x), self.norm(y)),
        lambda self, x: self.conv(x).relu() + x,
        lambda self, x: self.norm(self.conv(x).relu()),
        lambda self, x: torch.add(self.conv(x), x, alpha=2),
        lambda self, x: (y := self.conv(x)) + y,
        lambda self, x: self.conv(x) + x[:1],
        lambda self, x: self.conv(x) + x.int(),
        lambda self, x: self.conv(x) * self.norm.weight[:6],
        lambda self, x: self.conv(x) * self.norm.weight.view(8, 1, 1, 1, 1),
        lambda self, x: self.norm.weight.view(8, 1, 1) / (self.conv(x) + 9),
        lambda self, x: self.norm.weight.view(8, 1, 1) - self.conv(x),
        lambda self, x: self.conv(x) * x.mean((0, 2, 3), keepdim=True),
        lambda self, x: (y := self.conv(x) * 2, y + 1),
        lambda self, x: (y := self.conv(x) * 2, y[0].zero_(), y + 1)[2],
        lambda self, x: self.conv(x).clamp(0, 5),
        lambda self, x: self.conv(x) + self.conv(x * 2) + x,
        lambda self, x: (self.conv(x), x.mul_(2))[0] + x,
        lambda self, x: (x.sin(), x.mul_(2))[0] + x,
        lambda self, x: F.batch_norm(self.conv(x), x.mean((0, 2, 3)), self.norm.running_var),
        lambda self, x: F.batch_norm(self.conv(x), self.norm.running_mean * 2, self.norm.running_var + 1),
        lambda self, x: x / (F.avg_pool3d(F.pad((x * x)[:, None], (0, 0, 0, 0, 2, 0)), (3, 1, 1), 1)[:, 0] + 1) ** 2,
    ],
)
def test_what_must_not_fuse_stays_right(function, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    assert "lrn" not in launches(Module(function, conv=conv(), norm=nn.BatchNorm2d(8)), image())


def test_a_matmul_is_not_moved_past_a_write_to_its_residual():
    def forward(self, x):
        y = self.linear(x) + (residual := x * 2)
        residual[0].add_(1)
        return y.relu(), residual

    assert launches(Module(forward, linear=nn.Linear(8, 8)), torch.randn(2, 3, 8))[-1] == "pointwise"


@pytest.mark.parametrize(("size", "shape"), [(4, (2, 6, 5)), (9, (2, 3, 4, 4)), (3, (1, 5, 2, 3, 2))])
def test_decomposed_lrn_is_recognised(size, shape):
    names = launches(
        nn.LocalResponseNorm(size, 0.5, 0.6, 2.0), torch.randn(shape) * 3, compiler=torch_vkops.compile, device="cpu"
    )
    assert names == ["lrn"]


def test_a_long_chain_takes_few_launches():
    def chain(x):
        for step in range(40):
            x = (x + step).sin()
        return x

    assert 1 <= len(launches(chain, torch.randn(5, 7))) <= 12


def test_a_chain_keeps_the_dtypes_of_its_steps():
    def chain(x, y):
        return ((x * 100).to(torch.int8) * 3 > y).float() + x.clone().gt_(0)

    assert launches(chain, torch.rand(5, 7), torch.arange(7)).count("pointwise") <= 4


def test_constants_are_not_computed_on_each_call():
    model = Module(lambda self, x: x @ (self.w.exp().cumsum(0) + torch.arange(4, device=x.device)))
    model.w = nn.Parameter(torch.randn(8, 4))
    assert others(launches(model, torch.randn(3, 8))) == []
    assert others(launches(model, torch.randn(3, 8), device="cpu")) == []


def test_bad_settings_are_refused():
    for settings, message in (
        ({"mode": "fast"}, "mode must be"),
        ({"options": {"skip": ["fusion"]}}, "skip takes any of"),
        ({"options": {"unroll": 1}}, "'unroll'"),
    ):
        with pytest.raises(ValueError, match=message):
            torch_vkops.compile(torch.sin, (torch.ones(2),), **settings)
