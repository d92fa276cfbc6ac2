"""wav2vec2 transcribes a recording in a batch as it does alone, with no edit to the model.

    python examples/wav2vec2_batches.py [16 kHz mono WAV files]

It needs `transformers`, and by default the speech of Debian's `pocketsphinx-testdata`.
"""

import contextlib
import sys
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import rfpad.torch

MODEL = "facebook/wav2vec2-base-960h"
SPEECH = Path("/usr/share/pocketsphinx/test/data")
RATE = 16_000


def read(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            sys.exit(f"{path} is not 16 kHz, 16-bit mono. Convert it first.")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)


def load() -> tuple[Any, Any]:
    return Wav2Vec2ForCTC.from_pretrained(MODEL).eval(), Wav2Vec2Processor.from_pretrained(MODEL)


def batch(processor: Any, recordings: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """The padded waveforms, and their attention mask."""
    inputs = processor.feature_extractor(
        recordings,
        sampling_rate=RATE,
        padding=True,
        return_attention_mask=True,
        return_tensors="pt",
    )
    return inputs.input_values, inputs.attention_mask


@torch.no_grad()
def logits(
    model: Any, processor: Any, recordings: Sequence[np.ndarray], *, with_lengths: bool = False
) -> list[torch.Tensor]:
    """The logits of each recording's real frames, from one batch."""
    x, mask = batch(processor, recordings)
    n = mask.sum(1)
    with rfpad.torch.lengths(model, n) if with_lengths else contextlib.nullcontext():
        y = model(x.to(model.dtype), attention_mask=mask).logits
    frames = model._get_feat_extract_output_lengths(n)
    return [row[:count] for row, count in zip(y, frames, strict=True)]


def transcripts(processor: Any, results: Sequence[torch.Tensor]) -> list[str]:
    return [processor.decode(each.argmax(-1)) for each in results]


def errors(batched: Sequence[torch.Tensor], alone: Sequence[torch.Tensor]) -> list[float]:
    return [float((b - a).norm() / a.norm()) for b, a in zip(batched, alone, strict=True)]


def main(paths: Sequence[Path]) -> None:
    if not paths:
        sys.exit("Name some WAV files, or install Debian's pocketsphinx-testdata.")
    recordings = [read(path) for path in paths]
    model, processor = load()
    alone = [logits(model, processor, [each])[0] for each in recordings]
    x, mask = batch(processor, recordings)
    n = mask.sum(1)

    def show(batched: Sequence[torch.Tensor]) -> None:
        print(f"Largest relative error of the logits: {max(errors(batched, alone)):.1e}")
        for pair in zip(
            transcripts(processor, alone), transcripts(processor, batched), strict=True
        ):
            if pair[0] != pair[1]:
                print("  alone:   {}\n  batched: {}".format(*pair))

    print("As it comes")
    show(logits(model, processor, recordings))
    print(rfpad.torch.batch_dependence(model, x, n, attention_mask=mask))

    print("\nInside rfpad.torch.lengths")
    show(logits(model, processor, recordings, with_lengths=True))
    with rfpad.torch.lengths(model, n):
        print(rfpad.torch.batch_dependence(model, x, n, attention_mask=mask))


if __name__ == "__main__":
    main([Path(each) for each in sys.argv[1:]] or sorted(SPEECH.glob("cards/*.wav")))
