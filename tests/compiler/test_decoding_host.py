"""What the host does for a compiled decoding step, which the device waits for."""

import inspect
from unittest import mock

import pytest
import torch
import transformers
from front_ends import assert_close, dynamo, places
from support import DEVICE, downloads, however_long
from torch import nn

import torch_vkops
from torch_vkops import runtime
from torch_vkops.compiler import aliasing, replay, segment
from torch_vkops.compiler import dynamo as front_end


def test_a_step_is_one_submit_and_one_read_and_looks_at_no_weight():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=32)
    model, cache = (
        transformers.LlamaForCausalLM(config).eval(),
        transformers.StaticCache(config=config, max_cache_len=32),
    )
    tokens = torch.randint(32, (1, 20))
    expected = model(tokens).logits
    given = {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}
    cache.early_initialization(1, 1, 8, torch.float32, DEVICE)
    model.to(DEVICE)
    step = dynamo(lambda token: model(token, **given).logits, ())
    inputs, stream = [token.clone().to(DEVICE) for token in tokens.split(1, 1)], runtime.context().stream
    logits = [step(token).cpu() for token in inputs[:4]]
    with (
        however_long(),
        downloads() as reads,
        mock.patch.object(front_end, "_address_of", side_effect=AssertionError),
        mock.patch.object(aliasing, "_address_range", wraps=aliasing._address_range) as searched,
    ):
        for token in inputs[4:]:
            before = stream.submits
            result = step(token)
            assert (stream.submits - before, reads.call_count) == (1, len(logits) - 4)
            logits.append(result.cpu())
        assert reads.call_count == searched.call_count == 16  # only the token is at a new address
    assert_close(torch.cat(logits, 1), expected)


def test_a_write_to_a_weight_is_seen_after_writes_elsewhere():
    layer = nn.Linear(4, 4, bias=False).to(DEVICE)
    compiled, x = dynamo(lambda x, target: (target.add_(1), layer(x))[1], ()), torch.eye(4).to(DEVICE)
    weight, other = layer.weight.cpu(), torch.zeros(4, 4).to(DEVICE)
    for target, change in ((other, 0), (other, 0), (layer.weight.data, 1), (layer.weight.data, 2), (other, 2)):
        assert_close(compiled(x, target), weight.T + change)


def test_a_replay_records_only_the_states_that_keep_coming_back():
    def accumulate(total):
        for _ in range(20):
            total.add_(total.flip(0).mean(0, keepdim=True).sign())

    compiled, totals = dynamo(accumulate, ()), [torch.full((4,), 1.0 + n).to(DEVICE) for n in range(12)]
    compiled(totals[0].clone())
    recorder = runtime.context().recorder
    with mock.patch.object(recorder, "record", wraps=recorder.record) as record:
        for total in totals * 2:
            compiled(total)
        assert not record.called
        for _ in range(8):
            compiled(totals[0])
        assert record.call_count == 1
    assert [total.cpu()[0] for total in totals] == [201, *range(42, 53)]


def test_layouts_are_checked_without_a_loop_in_any_mode():
    compiled = torch_vkops.compile(nn.ReLU(), (x := torch.randn(4).to(DEVICE),))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            compiled(x)
            with mock.patch.object(segment.eager, "describe", side_effect=AssertionError):
                result = compiled(x)
        assert_close(result, x.cpu().relu())


def test_a_call_like_the_last_still_sees_offsets_layouts_and_new_memory():
    def function(x):
        return x.flip(0) * 2

    compiled, whole = dynamo(function, (), dynamic=False), torch.randn(9, 4).to(DEVICE)
    moved = whole[:4].clone()
    for x in (whole[:4], whole[:4], whole[4:8], whole[1:5], whole[:4], whole.view(-1)[1:17].view(4, 4), moved):
        assert_close(compiled(x), function(x.cpu()))
    for change in (torch.Tensor.t_, lambda x: x.set_(whole[5:]), lambda x: x.set_(whole[:4])):
        change(moved)
        assert_close(compiled(moved), function(moved.cpu()))


def replays():
    return mock.patch.object(replay.Replay, "run", autospec=True, side_effect=replay.Replay.run)


@places
def test_an_int_that_only_offsets_positions_is_replayed_at_every_value(device):
    def function(first, x, second):
        return first + 1, (x + max(first - 5, 0)) * (second - x), second * 2, x - first

    compiled, x = dynamo(function, (), dynamic=True), torch.arange(4)
    torch._dynamo.mark_static(given := x.to(device))
    for first, second in ((2, 9), (7, 3), (2**40, 4), (3, 3)):
        with replays() as replayed:
            actual = compiled(first, given, second)
        assert replayed.called
        assert_close(actual, function(first, x, second))


@pytest.mark.parametrize(
    "function",
    [lambda x, n: (x + n)[:n], lambda x, n: x.int().sum(dtype=torch.int32) + n, lambda x, n: (x + n) * (n / 2)],
    ids=["a size", "another dtype", "a float"],
)
def test_an_int_with_other_uses_stays_a_number(function):
    compiled, x = dynamo(function, ()), torch.arange(6)
    for n in (2, 3, 4):
        assert_close(compiled(x.to(DEVICE), n), function(x, n))


@pytest.mark.exhaustive
def test_a_sliding_cache_is_replayed_before_and_after_it_fills():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(
        **sizes, num_hidden_layers=1, vocab_size=32, sliding_window=8, initializer_range=0.5, eos_token_id=None
    )
    model, prompt = transformers.MistralForCausalLM(config).eval(), torch.randint(1, 32, (1, 2))
    options = {"max_new_tokens": 12, "cache_implementation": "static", "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    with replays() as replayed:
        actual = model.to(DEVICE).generate(prompt.to(DEVICE), **options)
    assert torch.equal(actual.cpu(), expected) and replayed.call_count >= 11
