"""examples/chat.py, on a tiny model."""

import re
import runpy

import isolation
import pytest
import torch
import transformers
from support import shaders

WORDS = [f"w{number}" for number in range(32)]


@pytest.fixture(scope="module")
def chat():
    return runpy.run_path(str(isolation.TESTS.parent / "examples" / "chat.py"))["main"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers  # its library does not load under Wine, where the tests are collected

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w1 {{ messages[0]['content'] }} w2"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=32, initializer_range=0.5, eos_token_id=None, pad_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.exhaustive
def test_the_reply_is_the_cpus(chat, folder, capsys):
    with shaders() as names:
        chat(["w7 w9", "--model", folder, "--bits", "8", "--dtype", "fp32", "--max-tokens", "4"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([[1, 7, 9, 2]]), max_new_tokens=4)[0, 4:]
    output = capsys.readouterr()
    assert names and output.out.split() == [WORDS[token] for token in expected]
    assert re.search(r"4 tokens: .* [\d.]+ tokens a second. Peak device memory: \d+ MiB", output.err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the prompt is empty"),
        (["--bits", "3"], "invalid choice"),
        (["--max-tokens", "0"], "at least 1"),
        (["--max-tokens", "5000"], "more than the 2048"),
        (["--temperature", "nan"], "0 or a positive number"),
        (["--model", "{empty}"], "cannot be loaded as a language model"),
    ],
)
def test_bad_input_gets_a_message(arguments, message, chat, folder, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        chat(["--model", folder, *(argument.format(empty=tmp_path) for argument in arguments)])
    assert message in capsys.readouterr().err
