"""Classifies a folder of images on Vulkan, with one process for each GPU of one machine or of several.

    pip install ".[examples]"
    python examples/classify_folder.py FOLDER
    torchrun --standalone --nproc-per-node GPUS examples/classify_folder.py FOLDER

For several machines, each with the images in its FOLDER, run this on each:

    torchrun --nnodes MACHINES --node-rank INDEX --master-addr FIRST_MACHINE --nproc-per-node GPUS \\
        examples/classify_folder.py FOLDER

Rank 0 prints each image's name, probability and label, sorted by name, and on stderr the files that it could not read.
The default model is a download of about 100 MB.
"""

import argparse
import datetime
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

import torch_vkops

BATCH = 32
MAX_ASPECT = 16


class Result(NamedTuple):
    name: str
    probability: float | None  # None for a file that could not be read
    text: str  # the label, or what is wrong with the file


def list_files(folder: Path) -> list[str]:
    """Returns the sorted relative paths of the files in `folder` and its subfolders, except hidden ones."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))


def read(path: Path) -> Image.Image:
    """Loads an image as a viewer would show it: upright, in 8-bit RGB, on a white background."""
    if not path.is_file():  # opening a named pipe would block forever
        raise OSError("there is no regular file of this name")
    with warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    # Crop extreme aspect ratios: the processor scales up the short side, which would turn a thin strip into gigabytes.
    width, height = (min(side, MAX_ASPECT * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@torch.no_grad()
def classify(folder: Path, names: Sequence[str], model_name: str) -> Iterator[Result]:
    """Yields a result for each named file, classifying them in batches on the Vulkan device."""
    if not names:
        return
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = AutoModelForImageClassification.from_pretrained(model_name).eval().to(torch_vkops.device())
    for start in range(0, len(names), BATCH):
        pixels = {}
        for name in names[start : start + BATCH]:
            try:
                image = read(folder / name)
            except Exception as error:  # Pillow's decoders raise many types
                yield Result(name, None, f"{type(error).__name__}: {error}")
            else:
                pixels[name] = processor(image, return_tensors="pt").pixel_values
        if pixels:
            logits = model(torch.cat(list(pixels.values())).to(model.device, model.dtype)).logits
            probabilities, labels = logits.float().softmax(1).cpu().max(1)
            for name, probability, label in zip(pixels, probabilities.tolist(), labels.tolist(), strict=True):
                yield Result(name, probability, model.config.id2label[label])


def classify_in_shards(folder: Path, model_name: str) -> list[Result] | None:
    """Classifies this rank's share of the folder. Returns all the results on rank 0, and None on other ranks.

    Each process uses the GPU that torch_vkops picks from LOCAL_RANK.
    """
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))  # fast ranks wait for the slowest
    rank, ranks = dist.get_rank(), dist.get_world_size()
    listing = [list_files(folder) if rank == 0 else []]  # all use rank 0's list, in case the folders differ
    dist.broadcast_object_list(listing)
    shards: list[Any] | None = [None] * ranks if rank == 0 else None
    dist.gather_object(list(classify(folder, listing[0][rank::ranks], model_name)), shards)
    dist.destroy_process_group()
    return None if shards is None else [result for shard in shards for result in shard]


def report(results: list[Result]) -> None:
    for name, probability, text in sorted(results):
        shown = name if name.isprintable() else ascii(name)
        if probability is None:
            print(f"skipped {shown}: {text}", file=sys.stderr)
        else:
            print(f"{shown}\t{probability:.4f}\t{text}")
    skipped = sum(result.probability is None for result in results)
    print(f"{len(results) - skipped} classified, {skipped} skipped", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Classify a folder of images on Vulkan, alone or under torchrun.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a Hugging Face name or folder (%(default)s)")
    arguments = parser.parse_args(argv)
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    if not dist.is_torchelastic_launched():
        report(list(classify(arguments.folder, list_files(arguments.folder), arguments.model)))
    elif (results := classify_in_shards(arguments.folder, arguments.model)) is not None:
        report(results)


if __name__ == "__main__":
    main()
