"""The whole models of the benchmark, with random weights, and their padded batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import Tensor, nn


class Model(NamedTuple):
    name: str
    batch: str
    build: Callable[[], Any]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """The ragged axes."""
    takes_mask: bool = False
    takes_tokens: bool = False

    def scaled(self, times: int) -> "Model":
        """The same model, with a batch that is this many times as large."""
        batch = self.batch if times == 1 else f"{times} times {self.batch}"
        return self._replace(batch=batch, shape=(times * self.shape[0], *self.shape[1:]))

    def arguments(self, n: Tensor, device: Any = "cpu") -> dict[str, Tensor]:
        """What the model takes for a padded batch besides its input."""
        if not self.takes_mask:
            return {}
        return {"attention_mask": (torch.arange(self.shape[1]) < n).long().to(device)}

    def lengths(self, fill: float) -> Tensor:
        """One full sequence, and others spread evenly below it, to fill this share of the batch."""
        shares = np.linspace(1, 2 * fill - 1, self.shape[0])[:, None] ** (1 / len(self.axes))
        return torch.tensor(shares * [self.shape[axis] for axis in self.axes]).round().long()

    def input(self, n: Tensor) -> Tensor:
        """Noise on the real cells, and zeros past them."""
        noise = torch.Generator().manual_seed(0)
        x = torch.zeros(self.shape, dtype=torch.long if self.takes_tokens else torch.float32)
        for row in self.sequences(x, n):
            row.random_(1, 1000, generator=noise) if self.takes_tokens else row.normal_(
                generator=noise
            )
        return x

    def sequences(self, x: Tensor, n: Tensor) -> list[Tensor]:
        rows = []
        for row, own in zip(x.split(1), n.tolist(), strict=True):
            for axis, length in zip(self.axes, own, strict=True):
                row = row.narrow(axis, 0, length)
            rows.append(row)
        return rows


# Random masks and dropped layers would give each contender other work.
_STEADY = {"mask_time_prob": 0.0, "layerdrop": 0.0}

MODELS = [
    Model(
        "wav2vec2-base, 6 layers",
        "8 clips of up to 3 s",
        lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=6, **_STEADY)),
        (8, 48_000),
        (1,),
        takes_mask=True,
    ),
    Model(
        "ResNet-50",
        "8 images of up to 256 x 256",
        lambda: hf.ResNetModel(hf.ResNetConfig()),
        (8, 3, 256, 256),
        (2, 3),
    ),
    Model(
        "HiFi-GAN",
        "8 inputs of up to 60 frames",
        lambda: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig()),
        (8, 60, 80),
        (1,),
    ),
    Model(
        "HiFi-GAN of width 256",
        "8 inputs of up to 60 frames",
        lambda: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(upsample_initial_channel=256)),
        (8, 60, 80),
        (1,),
    ),
    Model(
        "w2v-BERT, 3 layers of width 512",
        "48 inputs of up to 40 frames",
        lambda: hf.Wav2Vec2BertModel(
            hf.Wav2Vec2BertConfig(
                num_hidden_layers=3,
                hidden_size=512,
                num_attention_heads=8,
                intermediate_size=2048,
                **_STEADY,
            )
        ),
        (48, 40, 160),
        (1,),
        takes_mask=True,
    ),
    Model(
        "BERT-base, 4 layers",
        "32 texts of up to 64 tokens",
        lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=4, vocab_size=1000)),
        (32, 64),
        (1,),
        takes_mask=True,
        takes_tokens=True,
    ),
    Model(
        "ConvNeXt-T",
        "8 images of up to 224 x 224",
        lambda: hf.ConvNextModel(hf.ConvNextConfig()),
        (8, 3, 224, 224),
        (2, 3),
    ),
]

_NARROW = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}

NARROW = [
    Model(
        "wav2vec2-base",
        "8 clips",
        lambda: hf.Wav2Vec2Model(
            hf.Wav2Vec2Config(
                conv_dim=(4,) * 7, num_conv_pos_embedding_groups=8, **_NARROW, **_STEADY
            )
        ),
        (8, 4000),
        (1,),
        takes_mask=True,
    ),
    Model(
        "ResNet-50",
        "8 images",
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8] * 4)),
        (8, 3, 40, 48),
        (2, 3),
    ),
    Model(
        "HiFi-GAN",
        "8 inputs",
        lambda: hf.SpeechT5HifiGan(
            hf.SpeechT5HifiGanConfig(upsample_initial_channel=16, model_in_dim=4)
        ),
        (8, 5, 4),
        (1,),
    ),
    Model(
        "BERT-base",
        "32 texts",
        lambda: hf.BertModel(hf.BertConfig(vocab_size=1000, **_NARROW)),
        (32, 8),
        (1,),
        takes_mask=True,
        takes_tokens=True,
    ),
]
"""Models of full depth and tiny width. They start the same kernels, but those take no time."""


def _keyword_spotter() -> nn.Module:
    blocks = [
        (nn.Conv1d(size, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.ReLU()) for size in (40, 64, 64)
    ]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12))


MANY_SHORT = [
    Model(
        "MiniLM, 6 layers of width 384",
        "256 texts of up to 16 tokens",
        lambda: hf.BertModel(
            hf.BertConfig(
                num_hidden_layers=6, hidden_size=384, intermediate_size=1536, vocab_size=1000
            )
        ),
        (256, 16),
        (1,),
        takes_tokens=True,
    ),
    Model(
        "Three convs of width 64",
        "2,000 clips of up to 20 frames",
        _keyword_spotter,
        (2000, 40, 20),
        (2,),
    ),
    Model(
        "A bidirectional LSTM of width 128",
        "1,000 words of up to 15 letters",
        lambda: nn.LSTM(32, 128, batch_first=True, bidirectional=True),
        (1000, 15, 32),
        (1,),
    ),
]
"""Further workloads for `batch_map`, where a loop spends its time on overhead."""
