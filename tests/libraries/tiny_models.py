"""Saves small models with random weights, as their libraries would download them."""

import json

import diffusers
import numpy as np
import torch
import transformers

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def language_model(folder, kind="llama", **settings):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = _TEXT | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    return save(folder, transformers.AutoModelForCausalLM.from_config(config), tokenizer)


def whisper(folder):
    torch.manual_seed(0)
    name = "openai/whisper-tiny"
    sizes = {f"{part}_{size}": n for part in ("encoder", "decoder") for size, n in (("layers", 1), ("ffn_dim", 32))}
    sizes |= {"d_model": 16, "encoder_attention_heads": 1, "decoder_attention_heads": 1, "init_std": 0.5}
    model = transformers.WhisperForConditionalGeneration(transformers.AutoConfig.from_pretrained(name, **sizes))
    model.generation_config = transformers.GenerationConfig.from_pretrained(
        name, max_length=8, alignment_heads=[[0, 0]]
    )
    return save(folder, model, transformers.AutoProcessor.from_pretrained(name))


def audio(seconds=1):
    time = np.arange(16000 * seconds, dtype=np.float32) / 16000
    return np.sin(2000 * time * (1 + time)) * 0.3 + np.random.default_rng(0).normal(0, 0.01, len(time)).astype("f")


def stable_diffusion(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    text = transformers.CLIPTextConfig(**_TEXT, vocab_size=len(words), bos_token_id=0, eos_token_id=1)
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=16),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=32,
            attention_head_dim=2,
            **blocks,
        ),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return save(folder, pipeline)


def with_batch_statistics(model, *inputs):
    """Gives batch norms the statistics of these inputs. With the initial ones, a deep random model's values vanish."""
    norms = [module for module in model.eval().modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(*inputs)
    return model.eval()


def photographs():
    from skimage import data

    return [np.ascontiguousarray(image[::4, ::4]) for image in (data.astronaut(), data.coffee())]


def yolo(path, images=None):
    import ultralytics

    torch.manual_seed(0)
    model = ultralytics.YOLO("yolo11n.yaml")
    if images is None:
        images = torch.stack([torch.from_numpy(image[:96, :96]).permute(2, 0, 1) / 255 for image in photographs()])
    for norm in (module for module in model.model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.bias.data.fill_(1)  # a deep random network otherwise magnifies every rounding error
    with_batch_statistics(model.model, images)
    for head in model.model.model[-1].cv3:
        head[-1].bias.data.fill_(-3)  # so that some boxes pass the threshold
    torch.save({"model": model.model, "train_args": {"task": "detect"}}, path)
    return str(path)
