"""A Stable Diffusion pipeline gives the CPU's image for a seed."""

import diffusers.models.transformers.transformer_flux
import pytest
import tiny_models
import torch
from support import DEVICE, shaders


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.stable_diffusion(tmp_path_factory.mktemp("diffusion"))


def draw(pipeline, device):
    generator = torch.Generator(device).manual_seed(7)
    return pipeline("a cat", num_inference_steps=3, generator=generator, output_type="np").images


@pytest.mark.parametrize("way", ["to", "device_map", "model offload", "sequential offload", "autocast"])
def test_stable_diffusion(folder, device, way):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, device_map=device if way == "device_map" else None)
    named = {} if device == "cuda" else {"device": device}
    if way == "model offload":
        pipeline.enable_model_cpu_offload(**named)
    elif way == "sequential offload":
        pipeline.enable_sequential_cpu_offload(**named)
    elif way != "device_map":
        pipeline.to(device)
    with shaders() as names, torch.autocast(device, enabled=way == "autocast"):
        actual = draw(pipeline, device)
    assert names and (pipeline.unet.device == DEVICE) == ("offload" not in way)
    expected = draw(diffusers.DiffusionPipeline.from_pretrained(folder), "cpu")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.03 if way == "autocast" else 1e-4)


@pytest.mark.parametrize(
    "scheduler", ["DDIMScheduler", "EulerAncestralDiscreteScheduler", "DPMSolverMultistepScheduler"]
)
def test_other_schedulers(folder, device, scheduler):
    def image(device):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder).to(device)
        pipeline.scheduler = getattr(diffusers, scheduler).from_config(pipeline.scheduler.config)
        return draw(pipeline, device)

    torch.testing.assert_close(image(device), image("cpu"), rtol=0, atol=1e-4)


def test_flux_computes_its_positions_on_the_device(device):
    embed, ids = diffusers.models.transformers.transformer_flux.FluxPosEmbed(10000, [4, 6]), torch.rand(5, 2) * 64
    torch.testing.assert_close(embed(ids.to(device)), embed(ids), check_device=False, rtol=0, atol=1e-5)
