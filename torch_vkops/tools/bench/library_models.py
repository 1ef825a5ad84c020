"""Models from torchvision, transformers and diffusers, built from their configurations with random weights.

Each function takes the batch size and `small`, and returns the model and its one argument. It imports its own library,
since all three are optional.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

Built = tuple[nn.Module, Any]  # the argument is a tensor, or a tuple of tensors


class _OneField(nn.Module):
    """Calls a model with a tuple of arguments, and returns one field of its output."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return getattr(self.model(*arguments), self.field)


def _unet(batch: int, small: bool) -> Built:
    import diffusers

    side, text = (8, 32) if small else (64, 768)
    sizes: dict[str, Any] = {}
    if small:
        sizes = {"block_out_channels": (32, 64), "layers_per_block": 1, "attention_head_dim": 2}
        sizes["down_block_types"] = "CrossAttnDownBlock2D", "DownBlock2D"
        sizes["up_block_types"] = "UpBlock2D", "CrossAttnUpBlock2D"
    model = diffusers.UNet2DConditionModel(cross_attention_dim=text, **sizes)
    arguments = torch.randn(batch, 4, side, side), torch.full((batch,), 500), torch.randn(batch, 77, text)
    return _OneField(model, "sample"), arguments


def _vae_decoder(batch: int, small: bool) -> Built:
    import diffusers

    side, channels = (8, (32, 32)) if small else (64, (128, 256, 512, 512))
    autoencoder = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(channels),
        up_block_types=("UpDecoderBlock2D",) * len(channels),
        block_out_channels=channels,
        layers_per_block=1 if small else 2,
    )
    return autoencoder.decoder, torch.randn(batch, 4, side, side)


def _whisper_encoder(batch: int, small: bool) -> Built:
    import transformers

    width, layers, positions = (64, 1, 16) if small else (768, 12, 1500)
    config = transformers.WhisperConfig(
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=width // 64,
        encoder_ffn_dim=4 * width,
        max_source_positions=positions,
        decoder_layers=0,
    )
    encoder = transformers.WhisperModel(config).encoder
    return _OneField(encoder, "last_hidden_state"), (torch.randn(batch, 80, 2 * positions),)


def _bert(batch: int, small: bool) -> Built:
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(**sizes, vocab_size=1000) if small else transformers.BertConfig()
    return _OneField(transformers.AutoModel.from_config(config), "last_hidden_state"), (tokens(batch, 8),)


class Decoder(NamedTuple):
    """The sizes of a language model, under the names of its configuration."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int


SMALL_DECODER = Decoder(64, 256, 1, 4, 1, 16, 1000)
LLAMA = Decoder(2048, 8192, 16, 32, 8, 64, 128256)
_QWEN = Decoder(1024, 3072, 28, 16, 8, 128, 151936)
_GEMMA = Decoder(1152, 6912, 26, 4, 1, 256, 262144)


def _decoder(kind: str, sizes: Decoder, batch: int, small: bool) -> Built:
    import transformers

    config = transformers.AutoConfig.for_model(
        kind,
        **(SMALL_DECODER if small else sizes)._asdict(),
        initializer_range=0.2 if small else 0.02,  # with less, a narrow model only repeats its last token
        tie_word_embeddings=True,
        eos_token_id=None,
        pad_token_id=0,
    )
    return transformers.AutoModelForCausalLM.from_config(config), tokens(batch, 8)


def tokens(batch: int, length: int) -> torch.Tensor:
    """Returns random token ids that are in the vocabulary of each language model here."""
    return torch.randint(1, 1000, (batch, length))


def _small_classifier(name: str) -> nn.Module:
    from torchvision import models

    match name:
        case "resnet50":
            return models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], width_per_group=8)
        case "convnext_tiny":
            block = models.convnext.CNBlockConfig
            return models.ConvNeXt([block(16, 32, 1), block(32, None, 1)])
        case "efficientnet_b0":
            block = models.efficientnet.MBConvConfig
            return models.EfficientNet([block(1, 3, 1, 16, 16, 1), block(6, 5, 2, 16, 24, 1)], dropout=0.2)
        case "swin_t":
            return models.SwinTransformer([4, 4], 32, depths=[2, 1], num_heads=[1, 2], window_size=[4, 4])
    return models.DenseNet(growth_rate=8, block_config=(2, 2), num_init_features=16)


def _calibrate(norm: nn.Module, arguments: tuple[torch.Tensor]) -> None:
    """A pre-hook that has a batch norm scale each channel to a mean square of about 1, so that fp16 can hold it.

    It subtracts no mean and adds a bias, since a deep random network otherwise magnifies every rounding error.
    """
    squares = arguments[0].square().mean((0, 2, 3))
    norm.get_buffer("running_var").copy_(squares + squares.mean() / 16)
    norm.get_parameter("bias").fill_(0.2)


def _classifier(name: str, batch: int, small: bool) -> Built:
    from torchvision import models

    model, side = (_small_classifier(name), 32) if small else (models.get_model(name), 224)
    images = torch.randn(batch, 3, side, side) + torch.randn(batch, 3, 1, 1) / 2  # pure noise gives similar scores
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(_calibrate) for norm in norms]
    with torch.no_grad():
        model.eval()(images[:2])
    for hook in hooks:
        hook.remove()
    return model, images


class Model(NamedTuple):
    library: str  # the module that `build` imports
    build: Callable[[int, bool], Built]


MODELS = {
    "Stable Diffusion 1.5 UNet": Model("diffusers", _unet),
    "Stable Diffusion 1.5 VAE decoder": Model("diffusers", _vae_decoder),
    "Whisper-small encoder": Model("transformers", _whisper_encoder),
    "torchvision ResNet-50": Model("torchvision", functools.partial(_classifier, "resnet50")),
    "ConvNeXt-T": Model("torchvision", functools.partial(_classifier, "convnext_tiny")),
    "EfficientNet-B0": Model("torchvision", functools.partial(_classifier, "efficientnet_b0")),
    "Swin-T": Model("torchvision", functools.partial(_classifier, "swin_t")),
    "DenseNet-121": Model("torchvision", functools.partial(_classifier, "densenet121")),
    "BERT-base": Model("transformers", _bert),
    "1B Llama": Model("transformers", functools.partial(_decoder, "llama", LLAMA)),
    "Qwen3 0.6B": Model("transformers", functools.partial(_decoder, "qwen3", _QWEN)),
    "Gemma 3 1B": Model("transformers", functools.partial(_decoder, "gemma3_text", _GEMMA)),
}
