"""Run as `python launcher.py SCRIPT ARG...`, this starts a script whose code a probe replaces.

Python compiles its main script in C, where no probe can step in.
"""

if __name__ == "__main__":
    __import__("rfpad.measure.upgrades.tracing.probes", fromlist=["launch"]).launch(globals())
