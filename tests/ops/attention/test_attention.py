"""`scaled_dot_product_attention` and the modules built on it."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, first_and_exhaustive, label, limits, planning_with, shaders

from ops.attention.samples import judge, oracle
from ops.oracles import check_function
from torch_vkops.ops.attention import tiles

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=label)


def operands(dtype=torch.float32, queries=20, keys=70):
    """Most tests use these shapes, so that they share pipelines."""
    return [torch.randn(1, 2, length, 8, dtype=dtype) for length in (queries, keys, keys)]


def check(*args, **kwargs):
    return check_function(oracle, oracle, *args, judge=judge, **kwargs)


@dtypes
def test_a_packed_projection_takes_one_launch_and_its_heads_join_for_free(dtype):
    projection = torch.randn(2, 37, 3, 3, 16, dtype=dtype).to(DEVICE)
    with shaders() as names:
        F.scaled_dot_product_attention(*projection.permute(2, 0, 3, 1, 4)).transpose(1, 2).reshape(2, 37, 48)
    assert len(names) == 1
    assert ("coopmat" in names[0]) == (dtype == torch.float16 and limits().float16_fragment is not None)


@dtypes
@pytest.mark.parametrize("slope", [-3.0, 0.2, 3.0])
@pytest.mark.parametrize("level", [-300.0, 300.0])
def test_scores_far_from_zero_that_rise_or_fall(level, slope, dtype):
    query, key, value = operands(dtype)
    query[...] = torch.eye(8)[0]
    query[..., ::2, 0] = 0.5
    key[..., 0] = level + slope * torch.arange(70)
    check(query, key, value, scale=0.5)


def test_the_largest_float16_operands_do_not_overflow():
    query, key, value = operands(torch.float16)
    check(query.fill_(65504), key.fill_(65504), value.sign() * 65504)


@dtypes
def test_nan_spreads_no_further_than_it_must(dtype):
    query, key, value = operands(dtype)
    query[0, 0, 3, 1] = value[0, 0, 69, 2] = key[0, 1, 50, 0] = torch.nan
    expected = oracle(query[0].double(), key[0].double(), value[0].double())  # the fused CPU kernel drops some NaN
    result = call(oracle, DEVICE, query, key, value)
    torch.testing.assert_close(result[0].cpu().double(), expected, rtol=0, atol=2e-3, equal_nan=True)


@dtypes
def test_rows_with_no_visible_key_are_zero(dtype):
    mask = torch.ones(20, 70, dtype=torch.bool)
    mask[3], mask[4, :-1] = False, False
    query, key, value = operands(dtype)
    result = check(query, key, value, mask)
    assert not result[:, :, 3].any()
    assert torch.equal(result[:, :, 4], value[:, :, -1])


@pytest.mark.never_thinned
@dtypes
@pytest.mark.parametrize("candidate", [1, 2, -1])
def test_other_tilings_with_split_keys(candidate, dtype):
    ranked = tiles.ranked

    def forced(*arguments):
        tilings = ranked(*arguments)
        return [tilings[min(candidate, len(tilings) - 1)]._replace(splits=2)]

    with planning_with(tiles, "ranked", forced):
        check(*operands(dtype, queries=70), is_causal=True)


@pytest.mark.never_thinned
@pytest.mark.parametrize("candidate", [-2, -1])
def test_the_tilings_for_a_register_budget(candidate):
    ranked = tiles.ranked

    def forced(problem, limits):
        return [ranked(problem, dataclasses.replace(limits, registers=256))[candidate]]

    with planning_with(tiles, "ranked", forced):
        check(*operands(torch.float16), torch.randn(20, 70, dtype=torch.float16))


@pytest.mark.never_thinned
@pytest.mark.parametrize("masked", [False, True], ids=["causal", "masked"])
@pytest.mark.parametrize("group", first_and_exhaustive(tiles._TALL_WORKGROUPS.values()), ids=str)
def test_the_workgroups_for_many_queries(group, masked):
    query, key, value = operands(torch.float16, queries=150)
    key[..., 50:, :] *= 9  # so that peaks are raised after the first step
    with planning_with(tiles, "_usual", lambda *_: [group]):
        check(query, key, value, torch.rand(150, 70) < 0.7 if masked else None, is_causal=not masked)


@pytest.mark.never_thinned
@pytest.mark.parametrize("masked", first_and_exhaustive([True, False]), ids=str)
@pytest.mark.parametrize("group", first_and_exhaustive(tiles._STEP_WORKGROUPS), ids=str)
def test_the_workgroups_for_a_step(group, masked):
    query, key, value = (torch.randn(1, 2, length, 40).half() for length in (3, 150, 150))
    key[..., 70:, :] *= 9  # so that peaks are raised after the first tile
    with planning_with(tiles, "_usual", lambda *_: [group]):
        check(query, key, value, torch.rand(3, 150) < 0.7 if masked else None, is_causal=not masked)


@pytest.mark.parametrize("head", first_and_exhaustive([(264, 72, True), (512, 512, False)]), ids=str)
def test_large_heads_run_on_cooperative_matrices(head):
    depth, width, mask = head
    query, key, value = (torch.randn(1, 2, *sizes).half() for sizes in ((21, depth), (37, depth), (37, width)))
    with shaders() as ran:
        check(query, key, value, torch.rand(21, 37) < 0.7 if mask else None, is_causal=not mask)
    assert ("attention_coopmat_f16" in ran) == bool(limits().float16_fragment)


@pytest.mark.parametrize("dtype", first_and_exhaustive([torch.float16, torch.bool]), ids=label)
def test_what_follows_a_masks_row_is_not_read_as_keys(dtype):
    check(*operands(torch.float16), (torch.rand(20, 80) < 0.7).to(dtype)[:, :70])  # the gaps are poisoned


def test_a_very_long_cache_is_added_to_its_end():
    query, key, value = operands(queries=1, keys=300_000)
    check(query, key, value + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(1, 2, 70, 4)}, "must have shapes"),
        ({"value": torch.ones(1, 2, 69, 8)}, "must have shapes"),
        ({"value": torch.ones(1, 3, 70, 8)}, "must have shapes"),
        ({"query": torch.ones(8)}, "must have shapes"),
        ({"key": torch.ones(1, 2, 70, 8).half()}, "one dtype"),
        ({"query": torch.ones(1, 3, 20, 8), "enable_gqa": True}, "must divide"),
        ({"attn_mask": torch.ones(20, 69)}, "does not broadcast"),
        ({"attn_mask": torch.ones(3, 1, 20, 70)}, "does not broadcast"),
        ({"attn_mask": torch.ones(20, 70).long()}, "must be bool"),
        ({"attn_mask": torch.ones(2, 20, 70), "is_causal": True}, "is_causal"),
    ],
)
def test_refuses(change, message):
    with pytest.raises(RuntimeError, match=message):
        call(oracle, DEVICE, **dict(zip(("query", "key", "value"), operands(), strict=True)) | change)


def test_refuses_a_mask_on_the_cpu():
    with pytest.raises(RuntimeError, match=f"{DEVICE}.* cpu"):
        oracle(*(x.to(DEVICE) for x in operands()), torch.ones(20, 70))


def test_dropout_and_float64_are_left_to_pytorch(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    assert not call(oracle, DEVICE, *operands(), dropout_p=1.0).cpu().any()
    wide = operands(torch.float64)
    torch.testing.assert_close(call(oracle, DEVICE, *wide).cpu(), oracle(*wide))


@pytest.mark.parametrize("batch_first", [False, True])
@torch.no_grad()
def test_pytorchs_modules_reach_the_shader(batch_first):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    encoder = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first).eval()
    x, padding = torch.randn(4, 4, 16), torch.arange(4) > torch.arange(4)[:, None]

    def run(encoder, x, padding):
        attended, _ = encoder.layers[0].self_attn(x, x, x, need_weights=False)
        return encoder(x, src_key_padding_mask=padding), attended

    with shaders() as names:
        results = call(run, DEVICE, copy.deepcopy(encoder).to(DEVICE), x, padding)
    assert names.count("attention_plain") == 2
    torch.testing.assert_close(results, run(encoder, x, padding), check_device=False)
