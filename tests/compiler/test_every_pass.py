"""Drawn stacks of blocks match eager mode. Each pass has a block, and must rewrite any module that contains it."""

import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import dynamo, launches
from support import first_and_exhaustive
from test_passes import Module, image
from torch import nn

import torch_vkops
from torch_vkops.compiler import passes
from torch_vkops.compiler.passes import gates, separable


def masked(self, x):
    mask = x.new_zeros(6, 6)
    mask[: self.number] = 0.5
    return x + mask


def attended(self, x):
    return (x @ x.mT / (8 * self.number)).softmax(-1) @ x


def windowed(self, x):
    rows = self.linear(x.movedim(1, -1)).roll((self.number, 1), (1, 2))
    return self.linear(rows).movedim(-1, 1)


def gated(self, x):
    hidden, gate = self.wide(x.movedim(1, -1)).chunk(2, -1)
    return (hidden * gate.sigmoid()).movedim(-1, 1)


def projected(self, x):
    rows = x.movedim(1, -1).flatten(0, 2)
    return (self.wide(rows)[:, 2:10] * self.second(rows)[:, 4:12]).view(2, 6, 6, 8).movedim(-1, 1)


def turned(self, x):
    angles = x[:1, :1]
    return x * angles.cos() + torch.cat([-x[..., 3:], x[..., :3]], -1) * angles.sin()


def grouped(self, x):
    heads = x[:, : 2 ** (self.number - 1)].repeat_interleave(16 >> self.number, 1)
    return F.scaled_dot_product_attention(x, heads, heads)


def cached(self, x):
    cache = x.new_zeros(2, 8, 256, 6)
    cache[:, :, :6] = x
    shown = torch.arange(256, device=x.device) < 3 + self.number
    return F.scaled_dot_product_attention(x, cache, cache, shown[None])


def normalised(self, x):
    rows = (x.flatten(1) + self.number).contiguous()
    return (rows * (rows.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).view(x.shape)


def joined(self, x, norm=False):
    row = x.mean((0, 2, 3))[None]
    if norm:
        row = row * (row.pow(2).mean(-1, keepdim=True) + 1e-2).rsqrt() * self.norm.weight
    return x + (self.wide(row).sigmoid() * self.second(row))[0, :8, None, None]


# Each block keeps the shape of its image. `self.number` is drawn.
BLOCKS = {
    "constant_writes": masked,
    "in_place": lambda self, x: (x + self.number).relu_(),
    "copies": lambda self, x: self.conv(x).clone() / 1,
    "dequantize": lambda self, x: F.linear(x.movedim(1, -1), self.levels.float() * self.scale).movedim(-1, 1),
    "expansions": lambda self, x: x * self.table.cumsum(0, dtype=x.dtype)[self.number, :6] / 8,
    "lrn": lambda self, x: F.local_response_norm(x, self.number + 1),
    "attention": attended,
    "rms_norm": normalised,
    "rotary": turned,
    "grouped_heads": grouped,
    "filled_keys": cached,
    "repeats": lambda self, x: x.cumsum(2) * x.cumsum(2) / 36,
    "batch_norm": lambda self, x: self.norm(self.conv(x)),
    "scales": lambda self, x: self.conv(x) * self.norm.weight.view(8, 1, 1) - self.number / 4,
    "movements": lambda self, x: self.unpadded(F.pad(x, (1, 1, 1, 1))),
    "rows": windowed,
    "gates": gated,
    "epilogues": lambda self, x: self.conv(x).relu(),
    "projections": joined,
    "row_norms": lambda self, x: joined(self, x, norm=True),
    "siblings": projected,
    "separable": lambda self, x: self.conv(self.depthwise(x)),
    "prologues": lambda self, x: self.conv(x.flip(2).relu()),
    "pointwise": lambda self, x: (x.flip(3) + self.number).relu().flip(2),
    "channels_last": lambda self, x: F.conv2d(x, self.unpadded.weight, padding=1),
    "constants": lambda self, x: x * self.norm.weight.cumsum(0).view(8, 1, 1) / 8,
    "placement": lambda self, x: torch.cat([x + self.number, x * 2]).flip(2)[1:3],
}
_PARTS = 3  # the modules that share all the blocks among them


def block(name, dice):
    layers = {"conv": nn.Conv2d(8, 8, 1), "unpadded": nn.Conv2d(8, 8, 3), "norm": nn.BatchNorm2d(8)}
    layers |= {"linear": nn.Linear(8, 8), "wide": nn.Linear(8, 16), "second": nn.Linear(8, 16)}
    layers["depthwise"] = nn.Conv2d(8, 8, 3, padding=1, groups=8)
    for part, shape in (("levels", (8, 8)), ("table", (64, 64))):
        layers[part] = nn.Parameter(torch.randint(1, 4, shape, dtype=torch.int8), requires_grad=False)
    return Module(BLOCKS[name], number=dice.randint(1, 3), scale=1 / 16, **layers)


def watched(name, function, fired):
    def run(graph):
        before = str(graph.fx), len(graph.unfolded)
        function(graph)
        graph.prune()
        if (str(graph.fx), len(graph.unfolded)) != before:
            fired.add(name)

    return run


def test_every_pass_has_a_block():
    assert set(BLOCKS) == set(passes.NAMES)


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(6 * _PARTS), _PARTS))
def test_each_pass_fires_among_drawn_neighbours(example, seed, monkeypatch):
    dice, fired = random.Random(f"{seed} {example // _PARTS}"), set()
    names = dice.sample(list(BLOCKS), len(BLOCKS))[example % _PARTS :: _PARTS]
    model = nn.Sequential(*(block(name, dice) for name in names), nn.Tanh())
    monkeypatch.setattr(gates, "_LEAST_BYTES", 0)
    monkeypatch.setattr(separable, "_why_slower", lambda *_: "")
    for name, function in passes.PASSES.items():
        monkeypatch.setitem(passes.PASSES, name, watched(name, function, fired))
    settings = {"compiler": (dynamo, torch_vkops.compile)[example % 2]}
    if "lrn" in names:  # any other way, it is one operator from the start
        settings = {"compiler": torch_vkops.compile, "device": "cpu"}
    count = len(launches(model, x := image() / 2, **settings))
    for name in set(names).difference(passes.PASSES):  # these do not rewrite the graph
        if len(launches(model, x, **settings, options={"skip": name})) > count:
            fired.add(name)
    assert set(names) - fired == set(), names
