"""The command line. Each command is a module, imported only when it runs."""

import argparse
import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from behavior_versions import ConfigError
from rfpad.cli.status import FAILURE
from rfpad.cli.terminal import drop_unwritable_output, show_error
from rfpad.histories import import_toolkit
from rfpad.upgrade.reports import FORMATS

_STATUSES = (
    "exit status: 0 all unchanged, 1 something changes, 2 bad input or a failure, "
    "3 nothing is known to change but something is unknown"
)
_MEASURED_STATUSES = "exit status: 0 same, 1 changes, 2 bad input or a failure, 3 unknown"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv`, or else the process's arguments, name. Return its status."""
    try:
        return _run(argv)
    finally:
        if argv is None:
            drop_unwritable_output()


def _run(argv: Sequence[str] | None) -> int:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None and args.command == "check":  # the process is ours, and short
        gc.set_threshold(100_000)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a witness is too small for threads
    try:
        for module in getattr(args, "imports", ()):
            import_toolkit(module)
        status: int = importlib.import_module(f"rfpad.cli.{args.command}").run(args)
        sys.stdout.flush()
    except ConfigError as error:
        show_error(error)
    except BrokenPipeError:
        pass  # the reader has gone
    except KeyboardInterrupt:
        show_error("rfpad: interrupted")
    except Exception as error:  # Python's own status for it, 1, would read as a verdict
        show_error(f"rfpad {args.command} failed: {type(error).__name__}: {error}")
    else:
        return status
    return FAILURE


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] != ["migrate"] or "--run" not in words:
        return _parser().parse_args(words)
    end = words.index("--run") + 1  # argparse would stop at a "--" that is meant for the script
    args = _parser().parse_args(words[:end])
    args.run = words[end:]
    return args


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print("rfpad", version("rfpad"))
        parser.exit()


class _Script(argparse.Action):
    """Stores a script and its arguments, without the "--" that may stand in front of them."""

    def __call__(self, parser: object, namespace: Any, words: Any, option: object = None) -> None:
        namespace.script = words[1:] if words[0] == "--" else words


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rfpad", description="Find out what an upgrade changes in a model, and pin it."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the release and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, has_verdict: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_STATUSES if has_verdict else None,
            allow_abbrev=False,
        )
        formats: tuple[str, ...] = FORMATS if has_verdict else ("text", "json")
        formats += ("markdown",) * (name == "versions")
        sub.add_argument("--format", choices=formats, default="text", type=str.lower)
        if has_verdict:
            sub.add_argument(
                "--from",
                dest="old",
                metavar="B",
                help="today's behavior, such as 2 or mxnet:1.0 (default: the source's own)",
            )
        if has_verdict or name == "migrate":
            sub.add_argument(
                "--to",
                dest="new",
                metavar="B",
                help="the behavior to move to (default: the newest version, with the pins kept)",
            )
        return sub

    check = command("check", "say which layers would change, with a proof", has_verdict=True)
    check.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="a config, an ONNX model, an MXNet symbol file, or a directory to search",
    )
    check.add_argument(
        "--skip-unrelated",
        action="store_true",
        help="pass over named files that a search of a directory would pass over, for hooks",
    )
    migrate = command("migrate", "raise a config's version and keep its outputs")
    migrate.add_argument("file", type=Path, metavar="FILE")
    migrate.add_argument("--write", action="store_true", help="apply the diff to the file")
    migrate.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="VERSION",
        help="cross a version whose change cannot be pinned, once you have taken the step that "
        "migrate prints for it (repeat it, or separate versions with commas)",
    )
    migrate.add_argument(
        "--prune", action="store_true", help="with --run, remove the pins that it did not need"
    )
    migrate.add_argument(
        "--run",
        nargs=argparse.REMAINDER,
        help="audit this script, with all the arguments after it, and pin only what it needs",
    )
    audit = command("audit", "run a script and check each conv and pool call", has_verdict=True)
    _add_script(audit, "for the report (default: standard error)")
    bisect = command("bisect", "run a script under mixtures of two behaviors, and find the flags")
    bisect.epilog = _MEASURED_STATUSES
    bisect.add_argument("--from", dest="old", metavar="B", help="default: the script's own")
    bisect.add_argument("--to", dest="new", metavar="B", help="default: the newest version")
    _add_script(bisect)
    upgrade = command("upgrade", "say what an upgrade of any package changes in a script")
    _add_upgrade(upgrade)
    summary = "run a script once, and store its results"
    snapshot = commands.add_parser(
        "snapshot", help=summary, description=summary, allow_abbrev=False
    )
    _add_script(snapshot, "for the snapshot", needs_output=True)
    compare = command("compare", "compare two snapshots, and name the module that changed")
    compare.epilog = _MEASURED_STATUSES
    compare.add_argument("old", type=Path, metavar="OLD")
    compare.add_argument("new", type=Path, metavar="NEW")
    for measuring in (bisect, upgrade, compare):
        measuring.add_argument(
            "--ignore",
            action="append",
            default=[],
            metavar="PATTERN",
            help="a regular expression for text that is no result, or the name of a file, a weight "
            "or a kept value (repeat it for more)",
        )
        measuring.add_argument(
            "--padding",
            action="append",
            default=[],
            metavar="ARGUMENT",
            help="a model's argument that is a padding mask or lengths, so that padded cells do "
            "not count",
        )
    versions = command("versions", "list a history's versions and flags")
    versions.add_argument("history", nargs="?", metavar="HISTORY")
    explain = command("explain", "say what a flag does, and why")
    explain.add_argument("flag", metavar="FLAG", help="a flag's name, or HISTORY:NAME")
    for naming_a_toolkit in (check, migrate, versions, explain):
        naming_a_toolkit.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import this module or .py file, for a toolkit that has no entry point",
        )
    return parser


def _add_upgrade(upgrade: argparse.ArgumentParser) -> None:
    upgrade.epilog = _MEASURED_STATUSES
    repeatable = functools.partial(upgrade.add_argument, action="append", default=[])
    repeatable(
        "--from",
        dest="old",
        metavar="REQUIREMENT",
        help="for the old side, such as librosa==0.9.2 (default: the environment as it is)",
    )
    repeatable(
        "--to",
        dest="new",
        required=True,
        metavar="REQUIREMENT",
        help='for the new side, such as librosa, librosa==0.10.2 or "-r requirements.txt"',
    )
    upgrade.add_argument(
        "--first", action="store_true", help="find the first release that changes the results"
    )
    _add_script(upgrade)


def _add_script(
    command: argparse.ArgumentParser,
    output_help: str = "for the report (default: standard output)",
    *,
    needs_output: bool = False,
) -> None:
    command.add_argument("--output", metavar="FILE", required=needs_output, help=output_help)
    # One argument for both: as two, argparse would swallow a "--" that is meant for the script.
    command.add_argument(
        "script", nargs=argparse.PARSER, action=_Script, metavar="SCRIPT", help="with its arguments"
    )
