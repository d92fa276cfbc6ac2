"""Make the engine use one strategy, whatever it would cost."""

import contextlib

from rfpad.engine import strategies

STRATEGY_NAMES = ("padded", *strategies.STRATEGIES)


class _Forgetful(dict):
    def __setitem__(self, key, value):
        pass


@contextlib.contextmanager
def forced(name):
    """Use this strategy wherever it applies. Yields a list with an entry for each such call."""
    taken, strategy = [], strategies.STRATEGIES.get(name)

    def choose(info, rows):
        if strategy is not None and not strategy.applies(info):
            return None
        taken.append(info)
        return strategy

    free = strategies.choose, strategies.small_calls
    strategies.choose, strategies.small_calls = choose, _Forgetful()
    try:
        yield taken
    finally:
        strategies.choose, strategies.small_calls = free
