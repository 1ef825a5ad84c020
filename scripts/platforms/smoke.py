"""Uses the installed package as a new user would: its commands, and a small model eagerly and through both compilers.

scripts/check_windows runs it under Wine. It needs only a Vulkan driver and `vkops` on PATH, so it runs on any system.
"""

import copy
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import torch_vkops

SECONDS = 1200  # the time limit for one command


def say(text: str) -> None:
    print(f"==> {text}", flush=True)


@torch.no_grad()
def check_model() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2), nn.LayerNorm(36), nn.Linear(36, 5)
    ).eval()
    images = torch.randn(2, 3, 8, 8)
    expected = model(images)
    moved, inputs = copy.deepcopy(model).to("vulkan"), images.to("vulkan")
    for name, function in (
        ("eager mode", moved),
        ("torch.compile", torch.compile(moved, backend="vkops", fullgraph=True)),
        ("torch_vkops.compile", torch_vkops.compile(moved, (inputs,))),
    ):
        say(f"A model with {name}")
        for _ in range(2):  # a compiled model's second call is a replay
            torch.testing.assert_close(function(inputs).cpu(), expected, rtol=1e-4, atol=1e-4)


def check_closed_pipe() -> None:
    say("Output into a closed pipe")
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        done = subprocess.run(["vkops", "info"], stdout=pipe, stderr=subprocess.PIPE, timeout=SECONDS)
    assert done.returncode == 141 and b"Error" not in done.stderr, done


def check_command(name: str) -> None:
    say(f"vkops {name}")
    subprocess.run(["vkops", name], check=True, timeout=SECONDS)


def main() -> None:
    say(f"Python {platform.python_version()} and torch {torch.__version__} on {platform.platform()}")
    assert Path(torch_vkops.__file__).is_relative_to(sys.prefix), f"{torch_vkops.__file__} is not the installed copy"
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(VKOPS_CACHE_DIR=cache, VKOPS_FALLBACK="error")
        check_command("demo")
        assert any(Path(cache).glob("pipelines-*.bin")), "the demo saved no pipelines"
        check_closed_pipe()
        check_command("check")
    check_model()


if __name__ == "__main__":
    main()
