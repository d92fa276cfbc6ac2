"""Release 1.0 of tinyspeech. It has a version already, so that configs can name it."""

import torch

import rfpad
from behavior_versions import Behavior, Setting


class Speech(Behavior, history="tinyspeech", versions=[1]):
    """There is no flag yet."""


SETTING = Setting(Speech, "TINYSPEECH_BEHAVIOR", key="compat", table="model.options")


class Classifier(torch.nn.Module):
    """Gives two scores for `[batch, samples]` of audio."""

    def __init__(self) -> None:
        super().__init__()
        self.output = torch.nn.Linear(9, 2)
        rfpad.torch.bind(self, SETTING)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        power = torch.fft.rfft(audio.unfold(-1, 16, 8)).abs().square()
        return self.output(power.clamp(min=1e-5).log().mean(-2))
