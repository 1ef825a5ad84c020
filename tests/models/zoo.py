"""Whole models with random weights: small ones, or with TEST_FULL_MODELS=1 the full ones, which need torchvision."""

import copy
import functools
import importlib
import os

import handwritten
import torch
import transformers
from support import first_and_exhaustive
from torch import nn

from torch_vkops.tools.bench import networks
from torch_vkops.torch_device.internals import leaves, map_tensors

FULL = os.environ.get("TEST_FULL_MODELS") == "1"
# Of the largest error, over the largest value.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2} if FULL else {torch.float32: 1e-5, torch.float16: 6e-3}
_BATCH = 2


def _images(height=37, width=44):
    """Each has its own tint: plain noise scores alike in every image."""
    size = (224, 224) if FULL else (height, width)
    return (torch.randn(_BATCH, 3, *size) / 2 + torch.randn(_BATCH, 3, 1, 1),), {}


def _text(padded=True, **options):
    length = 128 if FULL else 19
    mask = (torch.arange(length) < torch.tensor([[length], [length // 2]])).long()
    return (torch.randint(3, 100, (_BATCH, length)),), ({"attention_mask": mask} if padded else {}) | options


def _transformers(name, full=(), **small):
    """The default configuration is the family's best-known model; `full` amends one that is too large."""
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**(dict(full) if FULL else small)))


def _vision(name, small, **options):
    return getattr(importlib.import_module("torchvision.models"), name)(**options) if FULL else small()


def _classifier(name, family, **small):
    return _vision(name, lambda: _transformers(f"{family}ForImageClassification", num_labels=24, **small))


_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_EFFICIENTNET = {
    "width_coefficient": 1.0,
    "depth_coefficient": 1.0,
    "in_channels": [32, 16],
    "out_channels": [16, 16],
    "kernel_sizes": [3, 5],
    "strides": [1, 2],
    "expand_ratios": [1, 2],
    "num_block_repeats": [1, 2],
    "hidden_dim": 1280,
}
_SEGFORMER = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "sr_ratios": [2, 1],
    "hidden_sizes": [16, 32],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "num_attention_heads": [1, 2],
    "mlp_ratios": [2, 2],
    "decoder_hidden_size": 16,
}
_SWIN = {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
_LLAMA = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 12, "num_attention_heads": 9}

MODELS = {
    "alexnet": lambda: (networks.alexnet(small=not FULL), *_images(67, 70)),
    "resnet50": lambda: (
        _classifier("resnet50", "ResNet", embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1]),
        *_images(),
    ),
    "mobilenet_v2": lambda: (
        _classifier("mobilenet_v2", "MobileNetV2", depth_multiplier=0.02, min_depth=24, expand_ratio=2.0),
        *_images(66, 70),
    ),
    "mobilenet_v3": lambda: (_vision("mobilenet_v3_large", handwritten.mobilenet_v3), *_images()),
    "efficientnet_b0": lambda: (_classifier("efficientnet_b0", "EfficientNet", **_EFFICIENTNET), *_images()),
    "googlenet": lambda: (
        _vision("googlenet", handwritten.googlenet, aux_logits=False, init_weights=False),
        *_images(),
    ),
    "densenet": lambda: (_vision("densenet121", handwritten.densenet), *_images()),
    "convnext": lambda: (
        _classifier("convnext_tiny", "ConvNext", num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
        *_images(),
    ),
    "unet": lambda: (handwritten.UNet((64, 128, 256, 512, 1024) if FULL else (8, 16, 16)), *_images(21, 26)),
    "vit": lambda: (_classifier("vit_b_16", "ViT", image_size=48, **_ENCODER), *_images(48, 48)),
    "bert": lambda: (_transformers("BertModel", vocab_size=100, **_ENCODER), *_text()),
    "gpt2": lambda: (
        _transformers(
            "GPT2LMHeadModel", vocab_size=101, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        ),
        *_text(padded=False, use_cache=False),
    ),
    "llama": lambda: (
        _transformers(
            "LlamaForCausalLM", _LLAMA | {"num_key_value_heads": 3}, vocab_size=100, num_key_value_heads=1, **_ENCODER
        ),
        *_text(use_cache=False),
    ),
    "swin": lambda: (_transformers("SwinModel", **_SWIN), *_images(32, 32)),
    "segformer": lambda: (_transformers("SegformerForSemanticSegmentation", **_SEGFORMER), *_images()),
}


def _randomize(model):
    """Stock initial values hide whole layers, behind zero biases, unit scales, and weights near zero."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(std=0.2) if name.endswith("bias") else parameter.uniform_(0.7, 1.3)
        else:
            parameter.normal_(std=parameter[0].numel() ** -0.5 if name.endswith("weight") else 0.5)
    for layer in model.modules():
        if isinstance(layer, nn.LocalResponseNorm):
            layer.alpha = 1.0


def _calibrate(norm, inputs):
    """Keeps activations near 1. Taking out more of the mean would make a deep network magnify every rounding."""
    (x,) = inputs
    norm.running_mean.copy_(x.mean((0, 2, 3)) / 8)
    norm.running_var.uniform_(0.7, 1.3).mul_((x - norm.running_mean[:, None, None]).square().mean())


@functools.lru_cache(1 if FULL else None)
@torch.no_grad()
def _original(name):
    """Weights and inputs are exact in fp16, so that one fp32 result serves for both types."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, args, kwargs = MODELS[name]()
        _randomize(model.eval())
        hooks = [m.register_forward_pre_hook(_calibrate) for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
        if hooks:
            model(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    args, kwargs = map_tensors(lambda t: t.half().float() if t.is_floating_point() else t, (args, kwargs))
    return model.half().float(), args, kwargs, tensors(model(*args, **kwargs))


def tensors(output):
    return [leaf for leaf in leaves(output) if isinstance(leaf, torch.Tensor)]


def build(name, dtype=torch.float32, device="cpu", memory_format=torch.contiguous_format):
    """A fresh (model, args, kwargs)."""

    def moved(tensor):
        layout = memory_format if tensor.dim() == 4 else torch.contiguous_format
        return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, memory_format=layout).to(device)

    model, *inputs, _ = copy.deepcopy(_original(name))
    return model.to(dtype).to(memory_format=memory_format).to(device), *map_tensors(moved, inputs)


def expected(name):
    """The tensors of the CPU's output in fp32."""
    return _original(name)[-1]


def error(output, right):
    pairs = zip(tensors(output), right, strict=True)
    return torch.stack([(a.cpu().float() - b).abs().max() / b.abs().max() for a, b in pairs]).max().item()


def assert_matches(name, output, dtype):
    assert [(t.shape, t.dtype) for t in tensors(output)] == [(t.shape, dtype) for t in expected(name)]
    assert error(output, expected(name)) <= TOLERANCE[dtype]


def names():
    """For parametrizing. All but a CNN and a transformer are exhaustive."""
    return first_and_exhaustive(sorted(MODELS, key=lambda name: name not in ("resnet50", "bert")), 2)
