"""wav2vec2 and ResNet-50, exported once, give each input its result alone in ONNX Runtime.

    python examples/export_to_onnx.py [wav2vec2] [resnet]

It needs `transformers`, `onnxscript` and `onnxruntime`, the speech of Debian's
`pocketsphinx-testdata`, and the photographs that ship with `scikit-image`.
"""

import sys
import tempfile
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from torch import Tensor, nn

import rfpad.torch

SPEECH = Path("/usr/share/pocketsphinx/test/data")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def export(model: nn.Module, x: Tensor, n: Tensor) -> Any:
    """An ONNX Runtime session that takes `x` and `n`, of any batch size and length."""
    module = rfpad.torch.with_lengths(model, x)
    free = torch.export.Dim.DYNAMIC
    shapes = {"x": dict.fromkeys([0, *module.axes], free), "n": {0: free}}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(module, (x, n), path, dynamic_shapes=shapes, dynamo=True, verbose=False)
        return onnxruntime.InferenceSession(path)


def batches(inputs: Sequence[np.ndarray], size: int, ragged: int) -> Iterator[dict[str, Any]]:
    """Padded batches of inputs whose last `ragged` axes have lengths."""
    for start in range(0, len(inputs), size):
        rows = inputs[start : start + size]
        shapes = np.array([row.shape for row in rows])
        x = np.zeros((len(rows), *shapes.max(0)), np.float32)
        for padded, row in zip(x, rows, strict=True):
            padded[tuple(map(slice, row.shape))] = row
        yield {"x": x, "n": shapes[:, -1] if ragged == 1 else shapes[:, -ragged:]}


def largest_error(found: Sequence[np.ndarray], alone: Sequence[np.ndarray]) -> float:
    pairs = zip(found, alone, strict=True)
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)


@torch.no_grad()
def wav2vec2() -> Iterator[tuple[int, float, int]]:
    """For each batch size, the largest error of the logits and how many transcripts change."""
    name = "facebook/wav2vec2-base-960h"
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name).eval()
    processor = transformers.Wav2Vec2Processor.from_pretrained(name)
    recordings = []
    for path in sorted(SPEECH.glob("cards/*.wav")):
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)
        recordings.append(processor(audio=samples, sampling_rate=16_000).input_values[0])
    alone = [model(torch.from_numpy(each)[None]).logits[0].numpy() for each in recordings]
    session = export(model, torch.randn(2, 8000), torch.tensor([8000, 6000]))
    for size in (1, 3, 5):
        results = [session.run(None, batch) for batch in batches(recordings, size, ragged=1)]
        found = [y[:n] for logits, frames in results for y, n in zip(logits, frames, strict=True)]
        texts = [[processor.decode(y.argmax(-1)) for y in each] for each in (found, alone)]
        yield size, largest_error(found, alone), sum(a != b for a, b in zip(*texts, strict=True))


@torch.no_grad()
def resnet() -> Iterator[tuple[int, float, int]]:
    """For each batch size, the largest error of the logits and how many labels change."""
    from skimage import data

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    photographs = [
        ((each[::2, ::2] / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype("f").transpose(2, 0, 1)
        for each in (data.chelsea(), data.coffee(), data.astronaut(), data.rocket())
    ]
    alone = [model(torch.from_numpy(each)[None]).logits[0].numpy() for each in photographs]
    session = export(model, torch.randn(2, 3, 96, 128), torch.tensor([[96, 70], [80, 128]]))
    for size in (1, 3, 4):
        found = [y for each in batches(photographs, size, 2) for y in session.run(None, each)[0]]
        changed = sum(a.argmax() != b.argmax() for a, b in zip(found, alone, strict=True))
        yield size, largest_error(found, alone), int(changed)


if __name__ == "__main__":
    models = {"wav2vec2": wav2vec2, "resnet": resnet}
    for name in sys.argv[1:] or models:
        if name not in models:
            sys.exit(f"There is no model {name}. Choose wav2vec2 or resnet.")
        for size, error, changed in models[name]():
            print(
                f"{name}, batch size {size}: relative error {error:.1e}, {changed} answers change"
            )
