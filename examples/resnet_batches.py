"""ResNet-50 gives photographs of uneven sizes, in one batch, the features that each gets alone.

    python examples/resnet_batches.py [image files]

It needs `transformers` and `pillow`, and by default the photographs that ship with `scikit-image`.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import ResNetModel

import rfpad.torch

MODEL = "microsoft/resnet-50"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def sample_photographs() -> list[Image.Image]:
    from skimage import data

    photographs = data.chelsea(), data.coffee(), data.astronaut(), data.rocket()
    return [Image.fromarray(each).reduce(2) for each in photographs]


def load() -> Any:
    return ResNetModel.from_pretrained(MODEL).eval()


def batch(photographs: Sequence[Image.Image]) -> tuple[torch.Tensor, torch.Tensor]:
    """The photographs, padded below and to the right, and each one's height and width."""
    n = torch.tensor([[each.height, each.width] for each in photographs])
    x = torch.zeros(len(n), 3, *n.amax(0).tolist())
    for row, each in zip(x, photographs, strict=True):
        pixels = (np.asarray(each.convert("RGB")) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        row[:, : each.height, : each.width] = torch.from_numpy(pixels).permute(2, 0, 1)
    return x, n


@torch.no_grad()
def features(model: Any, x: torch.Tensor) -> torch.Tensor:
    pooled: torch.Tensor = model(x).pooler_output
    return pooled.flatten(1)


def error(batched: torch.Tensor, alone: torch.Tensor) -> float:
    return float(((batched - alone).norm(dim=1) / alone.norm(dim=1)).max())


def main(photographs: Sequence[Image.Image]) -> None:
    model = load()
    alone = torch.cat([features(model, batch([each])[0]) for each in photographs])
    x, n = batch(photographs)

    print("As it comes")
    print(f"Largest relative error of the features: {error(features(model, x), alone):.1e}")
    print(rfpad.torch.batch_dependence(model, x, n))

    print("\nInside rfpad.torch.lengths")
    with rfpad.torch.lengths(model, n):
        print(f"Largest relative error of the features: {error(features(model, x), alone):.1e}")
        print(rfpad.torch.batch_dependence(model, x, n))


if __name__ == "__main__":
    main([Image.open(path) for path in sys.argv[1:]] or sample_photographs())
