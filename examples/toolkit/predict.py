"""A user's script for any release of tinyspeech: `python predict.py CONFIG CHECKPOINT`."""

import sys

import tinyspeech
import torch

tinyspeech.SETTING.configure(sys.argv[1])
model = tinyspeech.Classifier().eval()
model.load_state_dict(torch.load(sys.argv[2]))
audio = torch.cat([torch.arange(32.0).sin(), torch.zeros(32)])
print(*(f"{score:.3f}" for score in model(audio[None])[0].tolist()))
