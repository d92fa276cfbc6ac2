"""Steering each process of a run to the behavior that the search asks for."""

from types import FrameType
from typing import Any, Literal

import pydantic

import behavior_versions
from behavior_versions import Behavior, Setting
from behavior_versions.bisection import describe
from behavior_versions.reads import watch_reads
from rfpad import engine
from rfpad.core.stack import frames_from, module_of
from rfpad.histories import parse_behavior
from rfpad.histories.returnn.runtime import ReturnnRun, running_under
from rfpad.runs import Process
from rfpad.settings import SETTING

PROBE = f"{__name__}:install"

_TOOLS = ("rfpad.measure.", "rfpad.histories.returnn.runtime", "rfpad.histories.returnn.state")
"""These read flags on behalf of the search, not of the script."""


class Request(pydantic.BaseModel):
    forced: str | None = None
    """The behavior to run under. Without one, the script runs as it is."""
    replacing: str | None = None
    """The script's own behavior. Scopes that name its version get the forced one."""
    in_returnn: bool = False
    in_rfpad: bool = False


class HistoryUse(pydantic.BaseModel):
    """How one process used one toolkit's flags. It is sent under the topic `"use"`."""

    behavior: str
    reads: list[str]
    runs_in: Literal["returnn", "rfpad", "setting"]
    """The real RETURNN, rfpad's ops, or a toolkit with a `Setting` of its own."""
    registry: dict[str, Any] | None = None
    """For a search that cannot import the toolkit."""
    pins: dict[str, Any] = {}
    """The flags that a config sets, also those at their default."""

    @property
    def history(self) -> str:
        return self.behavior.partition(":")[0]


def install(process: Process, settings: Any) -> None:
    request = Request.model_validate(settings)
    steering = _Steering(process, request)
    engine.observers.append(lambda call: steering.note_use(call.behavior))
    process.undo.enter_context(behavior_versions.watch_settings(steering.on_setting))
    process.undo.enter_context(watch_reads(steering.on_read))
    in_returnn = parse_behavior(request.forced) if request.forced and request.in_returnn else None
    returnn = process.undo.enter_context(running_under(in_returnn, steering.on_returnn))
    process.at_end(steering.finish)
    process.at_end(returnn.finish)


class _Steering:
    """Sends each finding at once, since a worker may be killed at any time."""

    def __init__(self, process: Process, request: Request) -> None:
        self._process, self._request = process, request
        self._version = (request.forced or "").partition(",")[0]
        self._settings: dict[str, Setting[Any]] = {}
        self._reads: dict[str, set[str]] = {}
        self._sent: set[object] = set()

    def on_setting(self, setting: Setting[Any]) -> None:
        request, history = self._request, setting.registry.history
        if setting is not SETTING:
            self._settings[history] = setting
        if request.in_rfpad if setting is SETTING else self._version.startswith(f"{history}:"):
            override = setting.override(request.forced, replacing=request.replacing)
            self._process.undo.enter_context(override)

    def on_read(self, behavior: Behavior, name: str, frame: FrameType) -> None:
        module = module_of(frame)
        if module.startswith(_TOOLS) or (name == "version" and module.startswith("rfpad.")):
            return
        if name not in (names := self._reads.setdefault(behavior.history, set())):
            names.add(name)
            self._send_use(behavior, [name], is_first=len(names) == 1)
        # rfpad also plans each layer at the newest version, to see whether it has to warn.
        is_planning = any(caller.f_code.co_name == "plan" for caller in frames_from(frame))
        if not is_planning or vars(behavior)["version"] != behavior.versions[-1]:
            self.note_use(behavior)

    def note_use(self, behavior: Behavior) -> None:
        version = f"{behavior.history}:{vars(behavior)['version']}"
        if self._version.startswith(f"{behavior.history}:") and version != self._version:
            self._send_doubt(
                f"Part of the script is fixed at {version}, by an argument or a checkpoint, and "
                "stays there in every run. To measure it too, let it use the current behavior."
            )

    def on_returnn(self, run: ReturnnRun) -> None:
        for doubt in run.doubts:
            self._send_doubt(doubt)
        news = run.configuration, *run.reads
        if news not in self._sent and (behavior := run.behavior) is not None:
            self._sent.add(news)
            use = HistoryUse(
                behavior=str(behavior), reads=list(run.reads), pins=run.pins, runs_in="returnn"
            )
            self._process.send("use", use.model_dump())

    def finish(self) -> None:
        # A toolkit of the script's counts even if no flag was read. rfpad's own always exists.
        for history, setting in self._settings.items():
            if history not in self._reads:
                self._send_use(setting.current(), [], is_first=True)

    def _send_use(self, behavior: Behavior, reads: list[str], *, is_first: bool) -> None:
        use = HistoryUse(
            behavior=str(behavior),
            reads=reads,
            registry=describe(type(behavior)) if is_first else None,
            runs_in="setting" if behavior.history in self._settings else "rfpad",
        )
        self._process.send("use", use.model_dump())

    def _send_doubt(self, sentence: str) -> None:
        if sentence not in self._sent:
            self._sent.add(sentence)
            self._process.send("steering doubt", sentence)
