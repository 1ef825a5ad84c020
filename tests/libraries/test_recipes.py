"""The samples of docs/recipes.md run on shaders, with the versions that the page lists."""

import importlib.metadata
import itertools
import re
from pathlib import Path

import PIL.Image
import pytest
import tiny_models

import torch_vkops

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has small models under the names that the page uses. The libraries look there before they download."""
    folder = tmp_path_factory.mktemp("recipes")
    tiny_models.language_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_models.whisper(folder / "openai/whisper-tiny")
    tiny_models.stable_diffusion(folder / "stable-diffusion-v1-5/stable-diffusion-v1-5")
    tiny_models.yolo(folder / "yolo11n.pt")
    for name, image in zip(("one.jpg", "two.jpg"), tiny_models.photographs(), strict=True):
        PIL.Image.fromarray(image).save(folder / name)
    return folder


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=itertools.count())
def test_recipe(code, device, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with torch_vkops.profile() as profile:
        exec(code.replace('"vulkan"', f'"{device}"'), {})
    assert profile.kernels and not profile.fallbacks


def test_the_page_lists_the_versions_that_are_tested():
    listed = dict(re.findall(r"(?m)^\| ([a-z-]+) \| ([\d.]+) \|", PAGE))
    assert len(listed) == 9 and listed == {name: importlib.metadata.version(name).split("+")[0] for name in listed}
