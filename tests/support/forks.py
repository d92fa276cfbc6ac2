"""Several fresh processes for the price of one import. A framework takes seconds to import."""

import multiprocessing.connection
import os
import sys


def in_forks(*calls):
    """Run each `(variables, function)` in a fork of its own, all at once. Exit if one fails.

    Call this from a script that has imported a framework, and has not used it yet.
    """

    def run(variables, function):
        os.environ.update(variables)
        function()

    forks = [multiprocessing.get_context("fork").Process(target=run, args=call) for call in calls]
    for fork in forks:
        fork.start()
    try:
        while waiting := [fork.sentinel for fork in forks if fork.exitcode is None]:
            multiprocessing.connection.wait(waiting, timeout=1)
            if any(fork.exitcode for fork in forks):
                break
        if statuses := [fork.exitcode for fork in forks if fork.exitcode]:
            sys.exit(f"a fork ended with status {statuses[0]}")
    finally:
        for fork in forks:  # Its peers would wait for it.
            fork.kill()
