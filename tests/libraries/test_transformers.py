"""transformers, sentence-transformers, and the safetensors and kernels packages under them."""

import kernels
import pytest
import safetensors
import safetensors.torch
import sentence_transformers
import tiny_models
import torch
import transformers
from support import DEVICE, shaders

from torch_vkops import runtime
from torch_vkops.compiler import segment

PROMPTS = ["The capital of France is", "Once"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.language_model(tmp_path_factory.mktemp("llama"))


def generate(folder, device, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    assert (model.device == DEVICE) == (device != "cpu")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROMPTS, padding=True, padding_side="left")
    torch.manual_seed(1)
    return model.generate(**tokens.convert_to_tensors("pt").to(model.device), max_new_tokens=5, **options).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 50, "top_p": 0.9, "temperature": 1.5, "repetition_penalty": 1.2},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
    ],
    ids=["greedy", "sampling", "beams"],
)
def test_generate(llama, device, options):
    assert generate(llama, device, **options) == generate(llama, "cpu", **options)


def test_a_static_cache_is_compiled_by_our_compiler(llama, device):
    replays = []
    segment.listeners.append(replays.append)
    try:
        actual = generate(llama, device, cache_implementation="static")
    finally:
        segment.listeners.pop()
    assert actual == generate(llama, "cpu") and len(replays) == 4


def test_mixtral(device, tmp_path):
    folder = tiny_models.language_model(tmp_path, "mixtral", num_local_experts=4)
    assert generate(folder, device) == generate(folder, "cpu")


def test_device_map_auto_takes_the_device_only_in_place_of_cuda(llama, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, device_map="auto")
    assert (model.device == DEVICE) == (device == "cuda")


def test_a_model_may_be_larger_than_one_allocation(llama, device, monkeypatch):
    context = runtime.context()
    allocate, sizes = context.allocate, []
    monkeypatch.setattr(context.allocator, "reuse", lambda nbytes: None)  # which cached calls try first
    monkeypatch.setattr(context, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, device_map=device)
    assert max(sizes) == model.lm_head.weight.nbytes


def test_text_generation_pipeline(llama, device):
    def complete(device):
        return transformers.pipeline("text-generation", llama, device=device)(
            PROMPTS, max_new_tokens=3, do_sample=False
        )

    with shaders() as names:
        actual = complete(0 if device == "cuda" else device)
    assert names and actual == complete("cpu")


def test_whisper_from_audio(device, tmp_path):
    folder, audio = tiny_models.whisper(tmp_path), tiny_models.audio()
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def transcribe(device):
        features = processor(audio, sampling_rate=16000, return_tensors="pt", device=device).input_features
        return features, transformers.pipeline("automatic-speech-recognition", folder, device=device)(audio)

    (features, text), expected = transcribe(device), transcribe("cpu")
    torch.testing.assert_close(features, expected[0], rtol=0, atol=1e-3)
    assert text == expected[1] and text["text"]


def test_semantic_search(device):
    corpus = ["A cat sleeps on the sofa.", "Interest rates rose.", "The train was late."]

    def search(device):
        model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
        queries, documents = (model.encode(texts, convert_to_tensor=True) for texts in (["a napping kitten"], corpus))
        assert (documents.device == DEVICE) == (device != "cpu")
        return sentence_transformers.util.semantic_search(queries, documents, top_k=2)[0]

    actual, expected = search(None if device == "cuda" else device), search("cpu")
    assert actual == [pytest.approx(hit, abs=1e-5) for hit in expected] and actual[0]["corpus_id"] == 0


def test_safetensors(device, tmp_path):
    saved, path = {"a": torch.randn(4, 3), "b": torch.arange(5).bfloat16()}, tmp_path / "weights.safetensors"
    safetensors.torch.save_file({name: tensor.to(device) for name, tensor in saved.items()}, path, {"by": "us"})
    loaded = safetensors.torch.load_file(path, device=device)
    with safetensors.safe_open(path, "pt", f"{device}:0") as file:
        loaded |= {"part": file.get_slice("a")[1:3], "whole": file.get_tensor("a")}
        assert file.metadata() == {"by": "us"} and file.get_slice("a").get_shape() == [4, 3]
    assert {tensor.device for tensor in loaded.values()} == {DEVICE}
    torch.testing.assert_close(loaded, saved | {"part": saved["a"][1:3], "whole": saved["a"]}, check_device=False)
    assert type(safetensors.safe_open(path, "pt")) is safetensors.safe_open


def test_kernelize_keeps_each_layers_own_forward(device):
    @kernels.use_kernel_forward_from_hub("Doubling")
    class Doubling(torch.nn.Module):
        def forward(self, x):
            return x * 2

    model = kernels.kernelize(Doubling(), mode=kernels.Mode.INFERENCE, device=DEVICE.type)
    assert model(torch.ones(1, device=device)).item() == 2
    with pytest.raises(ValueError, match="Unsupported device type"):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="abacus")
