"""Classifies a photograph with a pretrained ResNet-50 on Vulkan.

    pip install ".[examples]"
    VKOPS_FALLBACK=error python examples/resnet50.py [photograph]

The first run downloads microsoft/resnet-50, about 100 MB.
"""

import argparse
import sys

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import ResNetForImageClassification

import torch_vkops


def preprocess(photograph: np.ndarray) -> torch.Tensor:
    """Resizes (height, width, 3) bytes to a short side of 256, crops the central 224x224, and normalises it."""
    image = torch.tensor(photograph).permute(2, 0, 1).unsqueeze(0) / 255
    height, width = (round(side * 256 / min(image.shape[2:])) for side in image.shape[2:])
    image = F.interpolate(image, (height, width), mode="bicubic", antialias=True).clamp(0, 1)
    image = image.narrow(2, (height - 224) // 2, 224).narrow(3, (width - 224) // 2, 224)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (image - mean) / deviation


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description="Classify a photograph with ResNet-50 on Vulkan.")
    parser.add_argument("photograph", nargs="?", help="an image file; scikit-image's cat by default")
    path = parser.parse_args().photograph
    try:
        image = preprocess(np.asarray(Image.open(path).convert("RGB")) if path else skimage.data.chelsea())
    except OSError as error:
        parser.error(str(error))
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    expected = model(image).logits[0].softmax(0)

    model.to(torch_vkops.device())
    with torch_vkops.profile() as profile:
        actual = model(image.to(torch_vkops.device())).logits[0].softmax(0).cpu()

    top = actual.topk(5).indices.tolist()
    print(" Vulkan  PyTorch")
    for index in top:
        print(f"{actual[index]:7.2%}  {expected[index]:7.2%}  {model.config.id2label[index]}")
    same = top == expected.topk(5).indices.tolist()
    print(f"\nThe top five {'are' if same else 'are NOT'} PyTorch's.")
    print(f"{sum(profile.fallbacks.values())} CPU fallbacks:\n\n{profile.table()}")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
