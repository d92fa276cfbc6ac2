"""Release 2.0 of tinyspeech. It changes a default."""

import torch

import rfpad
from behavior_versions import Behavior, Setting, flag


class Speech(Behavior, history="tinyspeech", versions=[1, 2]):
    floor: float = flag(since=2, old=1e-5, new=1e-6, why="The floor hid quiet speech.")


SETTING = Setting(Speech, "TINYSPEECH_BEHAVIOR", key="compat", table="model.options")


class Classifier(torch.nn.Module):
    """Gives two scores for `[batch, samples]` of audio."""

    def __init__(self) -> None:
        super().__init__()
        self.output = torch.nn.Linear(9, 2)
        rfpad.torch.bind(self, SETTING)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        power = torch.fft.rfft(audio.unfold(-1, 16, 8)).abs().square()
        return self.output(power.clamp(min=SETTING.current().floor).log().mean(-2))
