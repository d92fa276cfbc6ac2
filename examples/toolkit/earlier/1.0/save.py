"""A user's script that saves a model: `python save.py CONFIG CHECKPOINT`."""

import sys

import tinyspeech
import torch

tinyspeech.SETTING.configure(sys.argv[1])
model = tinyspeech.Classifier()
with torch.no_grad():  # fixed weights stand in for the training
    model.output.weight.copy_(torch.linspace(-0.2, 0.1, 18).reshape(2, 9))
    model.output.bias.zero_()
torch.save(model.state_dict(), sys.argv[2])
