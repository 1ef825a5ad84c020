"""What happens at the largest size, the largest rank, and the limits of single shaders."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, guarded, planning_with, shaders

import torch_vkops
from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.execution.planning import run_plan
from torch_vkops.ops.copy import aten
from torch_vkops.ops.data import gather
from torch_vkops.plan.operand import MAX_INDEX
from torch_vkops.plan.planner import NoShader
from torch_vkops.runtime.adapters import Limits
from torch_vkops.shaders import catalog


def plan(name, *arguments, software=False):
    operator = OPERATORS[name]
    return operator.plans(operator._complete(arguments, {}), Limits(software=software))[0]


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_the_largest_tensor_is_planned_and_a_larger_one_is_named():
    assert plan("sum", meta(MAX_INDEX)).launches
    with pytest.raises(RuntimeError, match=r"shape \(2147483648,\) spans 2,147,483,648 .* is 2,147,483,647"):
        plan("sum", meta(MAX_INDEX + 1))
    with pytest.raises(RuntimeError, match=r"a view of shape \(2,\) and strides \(2147483647,\)"):
        plan("sum", meta(2, MAX_INDEX)[:, 0])


def test_an_address_advances_by_nearly_16_gib():
    """The plan takes a short tensor for the end of the largest one."""

    def from_the_end(planner, result, end, index):
        gather.plan(planner, result, end.view((MAX_INDEX,), skip=end.numel - MAX_INDEX), [index], True, None)

    end, result = torch.tensor([5, 6, 7], device=DEVICE), torch.empty(2, dtype=torch.int64, device=DEVICE)
    run_plan(from_the_end, result, end, torch.tensor([-1, MAX_INDEX - 3], device=DEVICE))
    assert result.tolist() == [7, 5]


def test_padding_takes_nothing_from_the_largest_depthwise_input():
    assert plan("conv2d", meta(MAX_INDEX // 64, 4, 4, 4), meta(4, 1, 17, 17), None, [1], [8], [1], 4).launches


def test_the_parts_of_a_large_matmul_take_less_memory_than_its_operands():
    made = plan("_matmul", meta(46000, 46000), meta(46000, 46000))
    assert sum(temporary.nbytes for temporary in made.temporaries) < made.traffic


@pytest.mark.parametrize("frozen", [False, True], ids=["dynamo", "frozen"])
def test_a_compiled_model_is_refused_before_it_allocates_or_writes(frozen):
    def model(x):
        x += 1
        return (x[:, None] * x).sum()

    x = torch.zeros(2**16, device=DEVICE)
    torch.vulkan.reset_peak_memory_stats()
    torch.compiler.reset()
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"\(65536, 65536\) spans .* the limit on Vulkan"):
        (torch_vkops.compile(model, (x,)) if frozen else torch.compile(model, backend="vkops"))(x)
    assert torch.vulkan.max_memory_allocated() < torch.vulkan.memory_allocated() + 4 * x.nbytes
    assert not x.any()


def test_dense_tensors_past_the_limit_are_filled_and_copied_in_parts():
    x = torch.randn(3, 5, 7, 11).to(memory_format=torch.channels_last)
    with planning_with(aten, "MAX_INDEX", 1000), planning_with(aten, "_PART_ELEMENTS", 512), guarded():
        on_device = x.to(DEVICE)
        with shaders() as ran:
            cast, filled = on_device.half(), torch.zeros(1200, device=DEVICE)[1:].fill_(2)
    assert ran == ["copy"] * 3 + ["fill"] * 6
    assert torch.equal(cast.cpu(), x.half())
    assert filled.tolist() == [2] * 1199


def test_a_window_too_wide_for_one_invocation_falls_back(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as profile:
        result = F.local_response_norm(torch.ones(1, 16385, 1, device=DEVICE), 2**20, alpha=2.0**20, beta=1.0)
    assert profile.fallbacks == {"vkops::local_response_norm": 1}
    torch.testing.assert_close(result.cpu(), torch.full((1, 16385, 1), 1 / 16386), rtol=1e-5, atol=0)


def test_a_side_too_long_for_fp32_positions_falls_back(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    x = torch.randn(1, 1, 1, 2**23 + 64)
    result = F.interpolate(x.to(DEVICE), (2, x.shape[-1]), mode="bilinear")
    torch.testing.assert_close(result[..., -64:].cpu(), x[..., -64:].expand(1, 1, 2, 64))


def test_keys_too_many_for_a_software_device_fall_back():
    arguments = meta(1, 8), meta(2**27, 8), meta(2**27, 8)
    assert plan("_attention", *arguments).launches
    with pytest.raises(NoShader, match="134,217,728 keys"):
        plan("_attention", *arguments, software=True)


def reverse(x):
    return x.permute(*reversed(range(x.dim())))


def picks(x):
    """Indices of 0 and 1 that differ along the first dimension."""
    return (x[:1] > 0).long().add(torch.arange(2, device=x.device).view(2, *[1] * (x.dim() - 1))) % 2


OF_ANY_RANK = {
    "copy": lambda x: reverse(x).contiguous().flatten(),
    "cast": lambda x: reverse(x).to(torch.float16, memory_format=torch.contiguous_format),
    "fill": lambda x: x.new_zeros([3] * 9)[(slice(1, None),) * 9].fill_(2)._base,
    "pointwise": lambda x: x * reverse(x).view(x.shape),
    "flip": lambda x: x.flip(list(range(0, x.dim(), 2))),
    "gather": lambda x: reverse(x).view(x.shape).gather(0, picks(x)),
    "scatter": lambda x: x.long().scatter(0, picks(x), reverse(x).view(x.shape).long()),
    "index": lambda x: x[(0,) * 12].view(2, 2)[picks(x), reverse(picks(x)).view(x.shape)],
    "sum": lambda x: x.sum(list(range(0, x.dim(), 2))),
}


@pytest.mark.parametrize("name", OF_ANY_RANK)
def test_dimensions_that_cannot_be_joined_cost_no_launches(name):
    x = torch.randint(-9, 9, [2] * 14 + [1] * 50).float()
    with guarded(), shaders() as ran:
        result = OF_ANY_RANK[name](x.to(DEVICE)).cpu()
    assert torch.equal(result, OF_ANY_RANK[name](x))
    assert len(ran) < 16


def test_the_most_dimensions_above_1_fit_the_shaders():
    x = meta(*[2] * 30)
    for made in (plan("_flip", x, list(range(0, 30, 2))), plan("_gather", x[None], [reverse(x.long())])):
        (only,) = made.launches
        assert dict(only.constants).keys() <= catalog.shader(only.shader, Limits()).interface.constants.keys()
