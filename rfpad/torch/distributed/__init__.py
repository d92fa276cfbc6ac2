"""What rfpad adds to torch's distributed training, once a program uses a layer or a behavior."""

import atexit
import contextlib
import functools

from torch import distributed
from torch.nn.modules.module import register_module_module_registration_hook

from rfpad import settings
from rfpad.torch import averaging
from rfpad.torch.distributed import checkpoints, ranks

_for_the_process = contextlib.ExitStack()


def connect_once_chosen() -> None:
    """Turn the check between ranks on as soon as the program has chosen a behavior."""
    settings.when_chosen(_check_ranks)


@functools.cache
def connect_layers() -> None:
    """Turn on all that layers need: the check between ranks, and records in torch's other tools."""
    _check_ranks()
    _for_the_process.enter_context(averaging.following_behaviors())
    if distributed.is_available():
        _for_the_process.enter_context(checkpoints.carrying_records())
    atexit.register(_for_the_process.close)


@functools.cache
def _check_ranks() -> None:
    if distributed.is_available():
        register_module_module_registration_hook(ranks.compare_when_wrapped)
