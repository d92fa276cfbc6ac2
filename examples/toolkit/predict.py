"""A user's script for tinyattn: `python predict.py CONFIG`."""

import sys

import numpy as np
import tinyattn

tinyattn.SETTING.configure(sys.argv[1])
frames = np.sin(np.arange(12.0)).reshape(3, 4)
print(tinyattn.attend(tinyattn.normalize(frames))[0].round(6))
