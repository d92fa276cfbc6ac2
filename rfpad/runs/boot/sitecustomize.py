"""Python imports this as it starts, because a watched run puts this folder on `PYTHONPATH`.

Any interpreter may get here, also one that cannot import rfpad. Such a process does not report in,
and the run then counts it as unseen.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the environment's own, which this one has hidden
    except ImportError:
        sys.modules["sitecustomize"] = ours
    if not os.environ.get("RFPAD_RUNS"):
        return
    if os.environ.get("RFPAD_RUNS_PREFIX") == sys.prefix:
        known = os.environ.get("RFPAD_RUNS_PATH", "").split(os.pathsep)
        sys.path += [entry for entry in known if entry and entry not in sys.path]
    try:
        from rfpad.runs.process import join_runs
    except (ImportError, SyntaxError):
        return
    join_runs()


if __name__ == "sitecustomize":
    _start()
