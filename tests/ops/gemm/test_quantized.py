"""quantized_linear and the few-row shader, at drawn sizes and with each candidate."""

from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    FLOATS,
    assert_as_on_cpu,
    assert_within_bound,
    call,
    first_and_exhaustive,
    guarded,
    label,
    limits,
    planning_with,
    shaders,
)

from ops import samples  # noqa: F401  (first, since it and the families' samples import each other)
from ops.epilogues import fused
from ops.gemm.samples_quantized import dequantized, int4, int8
from ops.oracles import check
from ops.samples import T
from ops.test_plans import DEVICES
from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.ops.gemm import few_rows, gemm, tiles
from torch_vkops.ops.gemm.teams import Teams
from torch_vkops.plan.planner import Planner
from torch_vkops.shaders import catalog

linear = torch.ops.vkops.quantized_linear


def made(dtype, *tensors):
    return [tensor.make(dtype) for tensor in tensors]


@pytest.mark.parametrize("rows", [st.integers(1, 16), st.integers(17, 70)], ids=["few", "many"])
@settings(max_examples=6, phases=[Phase.generate])
@given(data=st.data())
def test_drawn_sizes(rows, data):
    m, n, unit = data.draw(rows), data.draw(st.integers(1, 70)), data.draw(st.sampled_from([32, 1, 8, 2, 16]))
    k, group_size = unit * data.draw(st.integers(1, 41)), data.draw(st.sampled_from([3 * unit, None, unit, 128]))
    dtype, layout = data.draw(st.sampled_from(FLOATS)), data.draw(st.sampled_from([int4, int8]))
    offset = data.draw(st.sampled_from([0, 0, 0, 1, 4]))
    x, weight, scales, bias = made(dtype, T(m, k, offset=offset), *layout(n, k, group_size), T(n))
    scales = torch.randn(scales.shape).to(data.draw(st.sampled_from([dtype, torch.float32]))) / 64
    with guarded():
        result = call(linear, DEVICE, x, weight, scales, bias, group_size)
    matrix, sizes = (dequantized(w, s.double(), k, group_size) for w, s in ((weight, scales), (weight, scales.abs())))
    terms = x.double().abs() @ sizes.abs().t() + bias.abs()
    rounding = torch.finfo(dtype).eps / 2 if limits().float16_fragment else 0  # of the weights, to `dtype`
    assert_within_bound(result, x.double() @ matrix.t() + bias, terms * (1 + rounding / 1e-5))


@pytest.mark.parametrize("rows", [3, 20])
def test_inputs_that_are_not_finite_reach_only_their_own_rows(rows):
    x, weight, scales = made(torch.float32, T(rows, 96), *int4(21, 96, 32))
    x[0, 95], x[1, 0] = torch.inf, torch.nan
    assert_as_on_cpu(linear, x, weight, scales, None, 32)


def tile_params():
    """Every tile. A software driver takes seconds for each, so it gets one that is stored directly, and the last."""
    for dtype in FLOATS:
        fragment = gemm.fragment(limits(), dtype) if dtype != torch.float32 else None
        listed = tiles.available(limits(), fragment) if fragment or dtype == torch.float32 else []
        for tile in listed[-7::6] if limits().software else listed:
            yield pytest.param(dtype, tile, id=f"{label(dtype)}-{'x'.join(map(str, tile))}")


@pytest.mark.exhaustive
@pytest.mark.never_thinned
@pytest.mark.parametrize(("dtype", "tile"), list(tile_params()))
def test_tile_at_its_edges(dtype, tile):
    m, n, k = 2 * tile.m + 1, 2 * tile.n - 8, 2 * tile.k + 16
    for layout, splits in ((int4, 1), (int8, 2)):
        with planning_with(Planner, "choose", lambda *_, splits=splits, **__: (tile, splits)):
            check("quantized_linear", *made(dtype, T(m, k), *layout(n, k, 32), T(n)), group_size=32)


@pytest.mark.no_device
@pytest.mark.parametrize("device", ["large", "no_cooperative_matrices"])
def test_a_layers_series_has_the_few_pipelines_of_every_length(device):
    operator = OPERATORS["quantized_linear"]
    with torch.device("meta"):
        x, *quantized = made(torch.float16, T(2048, 2048), *int4(2048, 2048, 32))
    lengths = *range(1, 18), *range(32, 2049, 16)
    plans = [operator.plans((x[:m], *quantized, None, 32, None, [], None), DEVICES[device])[0] for m in lengths]
    needed = {(launch.shader, launch.constants) for plan in plans for launch in plan.launches}
    assert len(needed) <= 15
    assert needed <= {(launch.shader, launch.constants) for _, launch in plans[0].series.launches()}


def test_new_lengths_are_served_by_a_template():
    quantized = made(torch.float32, *int4(21, 96, 32))
    for m in (5, 6, 7):
        assert_as_on_cpu(linear, torch.randn(1, m, 96), *quantized, None, 32)
    with mock.patch.object(OPERATORS["quantized_linear"], "_plan", side_effect=AssertionError("planned again")):
        assert_as_on_cpu(linear, torch.randn(1, 8, 96), *quantized, None, 32)


def test_int8pack_mm_is_one_launch():
    x, weight, scales = made(torch.float32, T(2, 64), T(12, 64, dtype=torch.int8), T(12))
    with shaders() as ran:
        result = call(torch._weight_int8pack_mm, DEVICE, x, weight, scales)
    torch.testing.assert_close(result.cpu(), torch._weight_int8pack_mm(x, weight, scales), rtol=1e-4, atol=1e-3)
    assert ran == ["few_rows"]


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(3, 8)}, "weight must be int8"),
        ({"weight": torch.ones(3, 8, dtype=torch.uint8)}, "cannot be multiplied by 4-bit weights"),
        ({"input": torch.ones(2, 8, dtype=torch.int8)}, "input must be floating"),
        ({"group_size": 0}, "group_size must be"),
        ({"group_size": 5}, r"scales must have shape \(3, 2\)"),
        ({"bias": torch.ones(4)}, "bias must have shape"),
        ({"bias": torch.ones(3).half()}, "one dtype"),
    ],
)
def test_refusals(change, message):
    given = {"input": torch.ones(2, 8), "weight": torch.ones(3, 8, dtype=torch.int8), "scales": torch.ones(3, 1)}
    with pytest.raises(RuntimeError, match=message):
        linear(**given | change)


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("dtype", "rows", "shader"),
    [
        *((torch.float32, *pair) for pair in ((1, "gemv"), (4, "few_rows"), (5, "gemm_plain"))),
        *((torch.float16, *pair) for pair in ((1, "few_rows"), (16, "few_rows_coopmat_f16"), (17, "gemm_coopmat_f16"))),
    ],
)
def test_the_number_of_rows_decides_the_shader(dtype, rows, shader):
    operator, x = OPERATORS["_matmul"], torch.empty(2048, 2048, dtype=dtype, device="meta")
    (plan,) = operator.plans(operator._complete((x[:rows], x.t()), {}), DEVICES["large"])
    assert catalog.title(plan.launches[0].shader) == shader


@pytest.mark.never_thinned
@pytest.mark.parametrize("rows", first_and_exhaustive([11, 2, 16], 1))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=label)
def test_a_few_rows_with_the_first_and_last_coopmat_candidates(dtype, rows):
    """No step, fragment or workgroup divides the sizes. Without cooperative matrices, other shaders run instead."""
    x, weight, bias, residual = made(dtype, T(rows, 1056), T(37, 1056), T(37), T(rows, 37))
    usable = bool(limits().fragment_layout and gemm.fragment(limits(), dtype))
    for index, depth in ((0, 4096), (-1, 128)):  # the second splits k

        def choose(_, ranked, *arguments, default, index=index):
            found = [config for config in ranked(*arguments) if isinstance(config, few_rows._Fragments)]
            return found[index] if found else default(*arguments)

        with (
            planning_with(Planner, "choose", choose),
            mock.patch.object(few_rows, "_MOST_DEPTH", depth),
            shaders() as ran,
        ):
            check("_matmul", x, weight.t(), bias, **fused(dtype, residual, "relu"))
            check("quantized_linear", x, *made(dtype, *(int4, int8)[index](37, 1056, 32)), bias, group_size=32)
        assert sum(name.startswith("few_rows_coopmat") for name in ran) == 2 * usable


@pytest.mark.parametrize(
    ("rows", "teams"),
    [
        (2, (128, 128, 2, 8, 8)),
        pytest.param(13, (64, 32, 8, 4, 8), marks=pytest.mark.exhaustive),
        pytest.param(5, (128, 64, 4, 2, 2), marks=pytest.mark.exhaustive),
    ],
)
def test_other_divisions_of_the_work(rows, teams):
    x, weight, bias, residual, *quantized = made(
        torch.float16, T(rows, 1048), T(19, 1048), T(19), T(rows, 19), *int8(19, 1048)
    )
    with planning_with(Planner, "choose", lambda *_, **__: Teams(*teams)), shaders() as ran:
        check("_matmul", x, weight.t(), bias, **fused(torch.float16, residual, "relu"))
        check("quantized_linear", x, *quantized, bias)
    assert ran.count("few_rows") == 2
