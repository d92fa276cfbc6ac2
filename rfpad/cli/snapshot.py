"""`rfpad snapshot`."""

import argparse
from pathlib import Path

from behavior_versions import ConfigError
from behavior_versions.errors import printable
from rfpad.cli import status
from rfpad.cli.terminal import show_error
from rfpad.core.script import read_script, run_script
from rfpad.measure.snapshots import recording_to


def run(args: argparse.Namespace) -> int:
    script, *arguments = args.script[args.script[0] == "--" :]
    source, output = read_script(script), Path(args.output)
    if output.exists() and output.samefile(script):
        raise ConfigError(f"{printable(args.output)}: this is the script. Name another --output.")
    with recording_to(output) as recorder:
        if failure := run_script(script, source, arguments):
            raise ConfigError(f"{script} {failure}, so no snapshot was written.")
    doubts = recorder.doubts
    if not recorder.calls:
        doubts.append(
            f"{script} called no torch module, Keras layer, RETURNN module or ONNX Runtime session."
        )
    calls = "1 call" if recorder.calls == 1 else f"{recorder.calls} calls"
    show_error(f"{args.output}: stored {calls} of a model")
    for doubt in doubts:
        show_error(f"  No comparison with it can say `same`. {doubt}")
    return status.UNKNOWN if doubts else status.UNCHANGED
