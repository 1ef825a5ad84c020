"""The libraries' calls on models of their real sizes, with random weights. These need a GPU: `-m large`."""

import diffusers
import pytest
import sentence_transformers
import tiny_models
import torch
import torchvision
import transformers
import ultralytics
from skimage import data
from support import DEVICE
from test_diffusers import draw
from test_transformers import generate
from test_vision import assert_same_detections, on_both, precisions
from torchvision.models import detection, optical_flow, video
from torchvision.transforms import v2

pytestmark = pytest.mark.large
PHOTOGRAPHS = [image[:384, :512].copy() for image in (data.astronaut(), data.coffee())]
IMAGES = [torch.from_numpy(image).permute(2, 0, 1) / 255 for image in PHOTOGRAPHS]


def test_language_model(device, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(name), dtype="float32"
    )
    folder = tiny_models.save(tmp_path, model, transformers.AutoTokenizer.from_pretrained(name))
    for options in ({}, {"do_sample": True, "top_k": 50, "top_p": 0.9}, {"num_beams": 3}):
        assert generate(folder, device, **options) == generate(folder, "cpu", **options)
    assert generate(folder, device, cache_implementation="static") == generate(folder, "cpu")
    pipelines = [transformers.pipeline("text-generation", folder, device=where) for where in (device, "cpu")]
    actual, expected = (complete("Once", max_new_tokens=8, do_sample=False) for complete in pipelines)
    assert actual == expected and pipelines[0].model.device == DEVICE


def test_one_layer_of_mixtral(device, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.MixtralConfig(num_hidden_layers=1, vocab_size=len(tokenizer))
    folder = tiny_models.save(tmp_path, transformers.AutoModelForCausalLM.from_config(config), tokenizer)
    assert generate(folder, device) == generate(folder, "cpu")


def test_whisper_from_audio(device, tmp_path):
    name, audio = "openai/whisper-tiny", tiny_models.audio(20)
    model = transformers.WhisperForConditionalGeneration(transformers.AutoConfig.from_pretrained(name))
    model.generation_config = transformers.GenerationConfig.from_pretrained(name, max_length=24)
    processor = transformers.AutoProcessor.from_pretrained(name)
    folder = tiny_models.save(tmp_path, model, processor)

    def transcribe(device):
        features = processor(audio, sampling_rate=16000, return_tensors="pt", device=device).input_features
        return features, transformers.pipeline("automatic-speech-recognition", folder, device=device)(audio)

    (features, text), expected = transcribe(device), transcribe("cpu")
    torch.testing.assert_close(features, expected[0], rtol=0, atol=1e-3)
    assert text == expected[1] and text["text"]


def test_semantic_search(device, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name))
    folder = tiny_models.save(tmp_path, model, transformers.AutoTokenizer.from_pretrained(name))
    corpus = [f"train {number} was {'very ' * (number % 40)}late" for number in range(500)]

    def search(device):
        model = sentence_transformers.SentenceTransformer(folder, device=device)
        queries, documents = (model.encode(texts, convert_to_tensor=True) for texts in (corpus[7:8], corpus))
        assert (documents.device == DEVICE) == (device != "cpu")
        return sentence_transformers.util.semantic_search(queries, documents, top_k=3)[0]

    actual, expected = search(device), search("cpu")
    assert actual == [pytest.approx(hit, abs=1e-5) for hit in expected] and actual[0]["corpus_id"] == 7


def test_stable_diffusion(device, tmp_path):
    small = diffusers.DiffusionPipeline.from_pretrained(tiny_models.stable_diffusion(tmp_path))
    text = transformers.CLIPTextConfig(hidden_size=768, num_attention_heads=12, bos_token_id=0, eos_token_id=1)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    parts = {
        "text_encoder": transformers.CLIPTextModel(text).eval(),
        "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768).eval(),
        "vae": diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).eval(),
    }
    pipeline = diffusers.StableDiffusionPipeline(**small.components | parts, requires_safety_checker=False)
    pipeline.tokenizer.model_max_length = 77
    expected = draw(pipeline, "cpu")
    assert expected.shape == (1, 512, 512, 3)
    torch.testing.assert_close(draw(pipeline.to(device), device), expected, rtol=0, atol=1e-3)
    pipeline.enable_model_cpu_offload(**{} if device == "cuda" else {"device": device})
    torch.testing.assert_close(draw(pipeline, device), expected, rtol=0, atol=1e-3)


@precisions
def test_yolo_on_a_batch(device, mixed, tmp_path):
    path = tiny_models.yolo(tmp_path / "yolo.pt", torch.nn.functional.interpolate(torch.stack(IMAGES), (480, 640)))

    def detect(device):
        results = ultralytics.YOLO(path).predict(PHOTOGRAPHS, device=device)
        return [(result.boxes.xyxy.cpu(), result.boxes.conf.cpu(), result.boxes.cls.cpu()) for result in results]

    with torch.autocast(device, enabled=mixed):
        actual = detect(0 if device == "cuda" else device)
    for pair in zip(actual, detect("cpu"), strict=True):
        assert_same_detections(*pair, mixed)


@precisions
@pytest.mark.parametrize("build", [detection.fasterrcnn_resnet50_fpn, detection.retinanet_resnet50_fpn])
def test_detectors(device, mixed, build):
    model = build(weights_backbone=None, score_thresh=0.01, box_score_thresh=0.01).eval()
    for module in model.modules():
        if isinstance(module, torchvision.models.resnet.Bottleneck):
            module.bn3.weight.data.fill_(0.2)  # a deep random network otherwise magnifies every rounding error
        elif isinstance(module, detection.retinanet.RetinaNetClassificationHead):
            for weight in (weight for weight in module.conv.parameters() if weight.dim() == 4):
                torch.nn.init.kaiming_normal_(weight)
    tiny_models.with_batch_statistics(model.backbone, model.transform(IMAGES)[0].tensors)
    for pair in zip(*on_both(model, device, mixed, IMAGES), strict=True):
        assert_same_detections(*([found[key] for key in ("boxes", "scores", "labels")] for found in pair), mixed)


@precisions
def test_raft(device, mixed):
    first = IMAGES[0][None]
    actual, expected = on_both(optical_flow.raft_large().eval(), device, mixed, first, first.roll(2, -1))
    assert (actual[-1] - expected[-1]).norm() < (0.03 if mixed else 1e-4) * expected[-1].norm()


@precisions
def test_r3d(device, mixed):
    actual, expected = on_both(video.r3d_18().eval(), device, mixed, torch.randn(2, 3, 16, 112, 112))
    assert (actual - expected).norm() < (0.02 if mixed else 1e-4) * expected.norm()


def test_resize(device):
    resize, image = v2.Resize(224), torch.rand(3, 1080, 1920)
    torch.testing.assert_close(resize(image.to(device)).cpu(), resize(image))
