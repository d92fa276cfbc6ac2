"""Watches the version checks of the real RETURNN in this process, and can answer them itself.

RETURNN decides each change by comparing `BehaviorVersion.get()` with a number. Its own code is
therefore given an integer that notes each comparison, and that can answer it as any mixture of
old and new flags would. This module never imports RETURNN.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from rfpad.core.hooks import Hook, caller_of_hooked, hooked, is_compiling
from rfpad.core.stack import Line, first_outside, line_of, module_of, package_of
from rfpad.histories import Behavior
from rfpad.histories.returnn import state
from rfpad.histories.returnn.flags import CHECKS
from rfpad.histories.returnn.version_uses import (
    VERSION_KEY,
    UseInFile,
    comparisons_of_argument,
    uses_at_line,
    uses_in_config,
    uses_of_raw_config,
)
from rfpad.histories.returnn_torch import ReturnnTorchBehavior

__all__ = ["ReturnnRun", "VersionCheck", "running_under"]

_FLAGS = ReturnnTorchBehavior.flags
_FLAG_OF_VERSION = {each.since: name for name, each in _FLAGS.items()}
_LIBRARIES = ("returnn", "rfpad", "torch", "tensorflow", "contextlib", "importlib")
_PROCESS_HOOKS = ("multiprocessing", "rfpad")
_LOOKUP_HELPERS = ("returnn.config", "rfpad")
_CHECKED_AT_START = _FLAG_OF_VERSION[16]
"""RETURNN makes this check in every run, as soon as it is imported."""


class VersionCheck(NamedTuple):
    """One place where RETURNN compared its version, to decide between an old and a new result."""

    flag: str
    line: Line
    """The line of RETURNN that checks the version."""
    caller: Line
    """The innermost line of the user's code that led there."""
    raises: bool = False
    """The new version raises an error here."""
    is_conv_or_pool: bool = False
    """`rf.conv`, `rf.transposed_conv` or `rf.pool` made the check."""
    obeys_key: bool = True
    """The flag's config key, if it has one, takes effect at this place."""


class ReturnnRun:
    """What RETURNN did during a `running_under` block."""

    def __init__(
        self, forced: Behavior | None, on_news: "Callable[[ReturnnRun], object] | None" = None
    ) -> None:
        self.forced = forced
        self.checks: dict[tuple[state.Configuration, VersionCheck], None] = {}
        """Each check that was made, with the program's version and pins at that time."""
        self.uses: dict[UseInFile, None] = {}
        """The places where the user's own code depends on the version."""
        self.unwatched: dict[str, None] = {}
        """The functions of RETURNN that differ from what this release of rfpad expects."""
        self.configuration: state.Configuration | None = None
        """The version and the config keys that the program chose itself."""
        self._on_news = on_news

    @property
    def behavior(self) -> Behavior | None:
        """The behavior that the program chose itself, or `None` if RETURNN never ran."""
        return self.configuration and self.configuration.behavior()

    @property
    def pins(self) -> dict[str, bool]:
        """The flags that the program's config sets, even those that it sets to their default."""
        return dict(self.configuration.pins) if self.configuration else {}

    @property
    def reads(self) -> dict[str, list[Line]]:
        """For each flag whose check was met, the lines of the user's code that led there."""
        found: dict[str, dict[Line, None]] = {}
        for _, check in tuple(self.checks):
            found.setdefault(check.flag, {})[check.caller] = None
        return {name: list(lines) for name, lines in found.items()}

    @property
    def doubts(self) -> list[str]:
        """A sentence for each piece of code that depends on the version and that no flag covers."""
        uses = [use.describe(os.getcwd()) for use in tuple(self.uses)]
        return uses + self.doubts_about_release()

    def doubts_about_release(self) -> list[str]:
        """Return a sentence for each function of RETURNN that could not be watched."""
        return [
            f"The installed RETURNN's {name} is not as rfpad expects it, so a change may have "
            "gone unseen. Run the model under both versions, and compare its outputs."
            for name in tuple(self.unwatched)
        ]

    def finish(self) -> None:
        """Note the program's configuration, if RETURNN has made no check that showed it."""
        if self.configuration is None and state.is_in_use():
            self._configure(state.current_configuration())

    def _configure(self, configuration: state.Configuration) -> None:
        if configuration != self.configuration:
            self.configuration = configuration
            self._announce()

    def _add(self, found: dict[Any, None], news: object) -> None:
        if news not in found:
            found[news] = None
            self._announce()

    def _announce(self) -> None:
        if self._on_news is not None:
            self._on_news(self)


_runs: list[ReturnnRun] = []
_hooks = contextlib.ExitStack()
_lock = threading.Lock()


@contextlib.contextmanager
def running_under(
    behavior: Behavior | None = None, on_news: Callable[[ReturnnRun], object] | None = None
) -> Iterator[ReturnnRun]:
    """Watch RETURNN during a block, and make it run under a behavior if one is given.

    The block may begin before or after RETURNN is imported. It covers all threads of this process.
    To reach RETURNN's data-loading processes too, enter it from a probe of `rfpad.runs`.

    Args:
        behavior: Any behavior of `returnn-torch` or `returnn-tf`. It wins over the version and the
            config keys that the program sets. With `None`, RETURNN is only watched.
        on_news: It is called whenever something is added to the run, or its configuration changes.

    Returns:
        A context manager that gives the `ReturnnRun`, which is filled in as the block runs.
    """
    run = ReturnnRun(behavior, on_news)
    try:
        with _lock:
            _runs.append(run)
            if len(_runs) == 1:
                _hooks.enter_context(hooked(_HOOKS, _on_missing))
        if behavior is not None:
            state.apply_version_again()
        yield run
    finally:
        run.finish()
        with _lock:
            _runs.remove(run)
            if not _runs:
                _hooks.close()
        if behavior is not None:
            state.restore_keys()
            state.apply_version_again()


class _WatchedVersion(int):
    """The version as RETURNN's own code gets it. Each comparison asks for one change."""

    def __ge__(self, other: int) -> bool:
        return _has_change(self, other)

    def __gt__(self, other: int) -> bool:
        return _has_change(self, other + 1)

    def __lt__(self, other: int) -> bool:
        return not _has_change(self, other)

    def __le__(self, other: int) -> bool:
        return not _has_change(self, other + 1)


def _has_change(version: int, since: int) -> bool:
    """Record a comparison of the version, and answer it as the forced behavior would."""
    frame = checker = sys._getframe(2)
    function, flag = frame.f_code.co_qualname, _FLAG_OF_VERSION.get(since)
    if function in ("BehaviorVersion.require", "use_mask_default"):
        checker = frame.f_back or frame
    if function == "use_mask_default":
        flag = f"rf_use_mask_{frame.f_locals.get('func_name')}"
    name = f"{module_of(checker).removeprefix('returnn.')}:{checker.f_code.co_qualname}"
    is_known = flag in _FLAGS and _FLAGS[flag].since == since
    if flag is None or not is_known:
        _note_uses([UseInFile(*line_of(checker), since)])
        return int(version) >= since
    if package_of(checker) == "returnn" and name not in CHECKS[since]:
        _on_missing(f"check for version {since} in {name}")
    if flag != _CHECKED_AT_START and not _pads_only_in_front(frame):
        outer = module_of(checker.f_back or checker)
        asking_module = outer if since == 24 else module_of(checker)  # 24 asks through a helper
        _note_check(
            flag,
            checker,
            raises=function.endswith((".require", ".__bool__")),
            is_conv_or_pool=asking_module == "returnn.frontend.conv",
            obeys_key=since != 37 or outer == "returnn.torch.engine",
        )
    forced = _forced()
    return int(version) >= since if forced is None else getattr(forced, flag) == _FLAGS[flag].new


def _pads_only_in_front(frame: FrameType) -> bool:
    """Version 21 moves only the padding at the end. Relative attention pads only in front."""
    if frame.f_code.co_name != "_pad_handle_dynamic_dims_default":
        return False
    return frame.f_locals["mode"] != "circular" and all(
        type(before) is type(after) is int and after == 0
        for before, after in frame.f_locals["padding"]
    )


def _forced() -> Behavior | None:
    return next((run.forced for run in _runs[::-1] if run.forced is not None), None)


def _note_check(flag: str, frame: FrameType, **details: bool) -> None:
    check = VersionCheck(flag, line_of(frame), line_of(first_outside(frame, _LIBRARIES)), **details)
    configuration = _note_configuration()
    for run in tuple(_runs):
        run._add(run.checks, (configuration, check))


def _note_configuration() -> state.Configuration:
    configuration = state.current_configuration()
    for run in tuple(_runs):
        run._configure(configuration)
    return configuration


def _note_uses(uses: list[UseInFile]) -> None:
    for run in tuple(_runs):
        for use in uses:
            run._add(run.uses, use)


def _on_missing(name: str) -> None:
    for run in tuple(_runs):
        run._add(run.unwatched, name)


def _on_get(original: FunctionType, /, *args: Any) -> Any:
    version, forced = original(*args), _forced()
    if forced is not None and version is not None:
        version = forced.version
    if is_compiling():
        return version
    caller = caller_of_hooked()
    if package_of(caller) == "returnn":
        return None if version is None else _WatchedVersion(version)
    _note_configuration()
    if package_of(caller) != "rfpad":
        _note_uses(uses_at_line(*line_of(caller)))
    return version


def _on_set(original: FunctionType, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if package_of(caller := caller_of_hooked()) != "returnn":
        _note_uses(comparisons_of_argument(*line_of(caller)))


def _on_config_lookup(original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    key = args[1] if len(args) > 1 else kwargs.get("key")
    if isinstance(key, str) and key == VERSION_KEY and not is_compiling():
        caller = first_outside(caller_of_hooked(), _LOOKUP_HELPERS)
        if package_of(caller) != "returnn":
            _note_uses(uses_at_line(*line_of(caller)))
    return original(*args, **kwargs)


def _on_global_config(original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    if config is None or is_compiling() or package_of(caller := caller_of_hooked()) == "rfpad":
        return config
    if package_of(caller) != "returnn":
        _note_uses(uses_of_raw_config(caller.f_code.co_filename))
    if (forced := _forced()) is not None:
        _note_configuration()  # where a key is set, RETURNN never asks for the version
        for flag in state.override_keys(config, forced):
            _note_check(flag, caller)
    return config


def _on_load_file(original: FunctionType, config: Any, f: Any) -> None:
    if isinstance(f, str) and os.path.isfile(f):
        _note_uses(uses_in_config(f, Path(f).read_bytes()))
    elif hasattr(f, "getvalue"):
        _note_uses(uses_in_config("<config string>", f.getvalue()))
    original(config, f)


def _on_process_start(original: FunctionType, process: Any) -> None:
    """Version 31 hands the version on to the processes that RETURNN starts for its data."""
    if hasattr(getattr(process, "pre_init_func", None), "behavior_version_state"):
        flag, caller = _FLAG_OF_VERSION[31], first_outside(sys._getframe(), _PROCESS_HOOKS)
        if not any(flag in run.reads for run in _runs) and flag not in dict(
            _note_configuration().pins
        ):
            _note_check(flag, caller)
    original(process)


_HOOKS: dict[str, dict[str, Hook]] = {
    "returnn.util.basic": {
        "BehaviorVersion.get": _on_get,
        "BehaviorVersion.get_if_set": _on_get,
        "BehaviorVersion.set": _on_set,
    },
    "returnn.config": {
        "get_global_config": _on_global_config,
        "Config.load_file": _on_load_file,
        **{
            f"Config.{name}": _on_config_lookup
            for name in ("value", "typed_value", "opt_typed_value")
        },
    },
    "multiprocessing.process": {"BaseProcess.start": _on_process_start},
}
