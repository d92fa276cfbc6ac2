"""Release 4.0 of a very small speech toolkit. The releases before it are in `earlier/`.

docs/own-toolkit.md follows it from release to release.
"""

import torch

import rfpad
from behavior_versions import Behavior, Setting, change, flag


class Speech(Behavior, history="tinyspeech", versions=[1, 2, 3, 4], deprecated=[2], retired=[1]):
    floor: float = flag(
        since=2,
        old=1e-5,
        new=1e-6,
        why="The floor hid quiet speech.",
        later=[change(since=4, new=1e-7, why="It still hid whispers.")],
    )
    dither: bool = flag(
        since=3,
        off="Training uses the audio as it is.",
        on="Training adds faint noise to the audio.",
        why="Models overfitted to digital silence.",
    )


SETTING = Setting(Speech, "TINYSPEECH_BEHAVIOR", key="compat", table="model.options")


class Classifier(torch.nn.Module):
    """Gives two scores for `[batch, samples]` of audio."""

    def __init__(self) -> None:
        super().__init__()
        self.output = torch.nn.Linear(9, 2)
        rfpad.torch.bind(self, SETTING)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        if self.training and SETTING.current().dither:
            audio = audio + 1e-4 * torch.randn_like(audio)
        power = torch.fft.rfft(audio.unfold(-1, 16, 8)).abs().square()
        return self.output(power.clamp(min=SETTING.current().floor).log().mean(-2))
