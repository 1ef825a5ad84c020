"""Sources of `cat` and of other copies that are computed in their target's place."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, launches
from support import DEVICE, first_and_exhaustive
from test_passes import Module, conv, image, others
from torch import nn

import torch_vkops
from torch_vkops.compiler import schedule
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.copy import strided


def copies(model, *args, **settings):
    return [name for name in launches(model, *args, **settings) if name in ("cat", "copy")]


def dense_block():
    def forward(self, x):
        features = [F.max_pool2d(x, 1, 2)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1).relu()))
        return torch.cat(features, 1).tanh()

    layers = nn.ModuleList(nn.Conv2d(8 * count, 8, 1) for count in (1, 2, 3))
    return Module(forward, layers=layers)


@both
def test_growing_cats_share_one_buffer(compiler):
    assert copies(dense_block(), image(), compiler=compiler) == []


def test_it_can_be_skipped():
    assert len(copies(dense_block(), image(), options={"skip": "placement"})) > 2


def test_other_readers_use_the_slice():
    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        parts.append(parts[-1] + self.second(parts[-1]))
        return self.last(torch.cat(parts, 1))

    parts = {"first": nn.Conv2d(8, 16, 1), "second": conv(), "last": nn.Conv2d(24, 8, 1)}
    assert others(launches(Module(forward, **parts), image())) == []


def test_a_source_stays_if_a_reader_would_have_to_copy_it(capsys):
    def forward(self, x):
        y = self.first(x)
        return torch.cat([y, x * 2], 1).tanh(), F.max_pool2d(y, 6)

    model, x = Module(forward, first=conv()), image()
    assert copies(model, x) == ["copy"]
    torch_vkops.explain(torch_vkops.compile(model.to(DEVICE), (x.to(DEVICE),)), x.to(DEVICE))
    assert "cat: max_pool2d would need a copy instead" in capsys.readouterr().out


def test_branches_that_fill_one_buffer_share_a_level():
    x = torch.randn(4, 8).to(DEVICE)
    with mock.patch.object(schedule, "levels", wraps=schedule.levels) as levels:
        torch_vkops.compile(lambda x: torch.cat([x + 1, x * 2, x.relu()], 1).cumsum(0), (x,))
    assert list(map(len, schedule.levels(*levels.call_args.args))) == [3, 1]


def test_a_source_is_written_through_a_permutation():
    assert copies(lambda x: (x * 2).transpose(0, 1).reshape(-1, 8).cumsum(0), torch.randn(3, 5, 8)) == []


def test_a_reader_keeps_the_layout_for_which_it_chose_its_result():
    def plan(planner, result, x):  # relies on `empty_like` having given the result the order of `x`
        strided.copy(planner, result.view((x.numel,)), strided.dense(planner, x, x.order).view((x.numel,)))

    same = Operator("same(Tensor x) -> Tensor", torch.empty_like, torch.clone, plan, namespace="placement_test")

    def function(x):
        y = x * 2
        return y.transpose(0, 1).reshape(-1, 8).cumsum(0), same(y)

    launches(function, torch.randn(3, 5, 8), compiler=torch_vkops.compile)


def test_a_dynamic_graph_keeps_its_cat():
    def function(x):
        return torch.cat([x + 1, x * 2], 1).relu()

    compiled = torch.compile(function, backend="vkops", dynamic=True)
    for rows in (3, 4, *[5] * 6):
        x = torch.randn(rows, 8)
        assert_close(compiled(x.to(DEVICE)), function(x))


STEPS = [
    "{a} + 1",
    "{a} * {b}[:1, :1, :1]",
    "{a} @ {a}.new_ones({a}.shape[-1], 8)",
    "{a}.cumsum(1)",
    "{a}.transpose(0, 1)",
    "{a}.transpose(0, 1).contiguous()",
    "{a}.transpose(1, 2).reshape({a}.shape)",
    "{a}[..., 4:]",
    "{a}[1:]",
    "{a}.add_(1)",
    "{a}.roll(1, 1)",
    "{a}.clamp(-1, 1).half()",
    *["torch.cat([{a}, {b}], {dim})", "torch.cat([{a}, {b}, {c}], {dim})", "torch.cat([{a}, {b}, {a}], {dim})"] * 3,
]


def drawn(dice, x):
    """Returns the source of a function of small whole numbers, whose results are therefore exact."""
    values, lines = {"x": x.clone()}, []
    while len(lines) < 10:
        a, b, c = dice.choices(list(values), k=3)
        step = dice.choice(STEPS[:3] if len(lines) < 3 else STEPS).format(a=a, b=b, c=c, dim=dice.choice([0, 1, 2, -1]))
        try:
            values[f"t{len(lines)}"] = eval(step, {"torch": torch}, values)
        except RuntimeError:
            continue
        lines.append(f"t{len(lines)} = {step}")
    results = [f"{name} - 1" for name in list(values)[4:]] + dice.sample(list(values), 1)
    last = "torch.cat([x - 2, x * 3], -1) + 1"  # so that there is always a copy to remove
    return "def function(x):\n    " + "\n    ".join([*lines, f"return {', '.join(results)}, {last}"])


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(30), 3))
def test_drawn_cats_are_as_in_eager_mode(example, seed):
    dice, x = random.Random(f"{seed} {example}"), torch.randint(-3, 4, (2, 2, 8)).float()
    exec(source := drawn(dice, x), names := {"torch": torch})
    expected, scheduled = [t.tolist() for t in names["function"](x.clone())], schedule.levels
    for step in (1, -1):  # no barrier separates the launches of a level, so their order must not matter

        def ordered(*args, step=step):
            return [level[::step] for level in scheduled(*args)]

        with mock.patch.object(schedule, "levels", wraps=ordered) as levels:
            actual = torch_vkops.compile(names["function"], (x.to(DEVICE),))(x.to(DEVICE))
        assert [t.tolist() for t in actual] == expected, source
        assert levels.call_args.args[1], "no buffer is filled in parts"
