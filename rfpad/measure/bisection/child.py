"""One run of the script, in a process of its own, under the behavior that the search asks for."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import behavior_versions
from behavior_versions import Behavior, Setting
from behavior_versions.bisection import describe
from behavior_versions.reads import watch_reads
from rfpad import engine
from rfpad.core.script import read_script, run_script
from rfpad.core.settings import SETTING
from rfpad.core.stack import frames_from, module_of
from rfpad.histories import parse_behavior
from rfpad.histories.returnn.runtime import ReturnnRun, running_under
from rfpad.measure.bisection.messages import HistoryUse, Request, Response, RunFiles
from rfpad.measure.snapshots.recorder import recording

_TOOLS = ("rfpad.measure.", "rfpad.histories.returnn.runtime", "rfpad.histories.returnn.state")
"""These read flags on behalf of the search, not of the script."""


def main(folder: str, script: str, *arguments: str) -> None:
    files = RunFiles(Path(folder))
    request = Request.model_validate_json(files.request.read_bytes())
    reads = _Reads(request)
    engine.observers.append(lambda call: reads.note_use(call.behavior))
    in_returnn = parse_behavior(request.forced) if request.forced and request.in_returnn else None
    with (
        files.snapshot.open("wb") as file,
        _overriding(request) as settings,
        watch_reads(reads.note),
        running_under(in_returnn) as returnn,
    ):
        with recording(file) as recorder:
            failure = run_script(script, read_script(script), arguments)
        recorder.finish()
    response = Response(
        failure=failure,
        model_calls=recorder.calls,
        histories=[*_use_of_returnn(returnn), *reads.uses(settings)],
        doubts=[*returnn.doubts, *reads.doubts.values()],
    )
    files.response.write_text(response.model_dump_json(), encoding="utf-8")


@contextlib.contextmanager
def _overriding(request: Request) -> Iterator[list[Setting[Any]]]:
    """Force the behavior on its toolkit's setting, and list the settings, also future ones."""
    history = (request.forced or "").partition(":")[0]
    settings = []
    with contextlib.ExitStack() as undo:

        def on_setting(setting: Setting[Any]) -> None:
            settings.append(setting)
            is_rfpads = setting is SETTING and request.in_rfpad
            if is_rfpads or (setting is not SETTING and setting.registry.history == history):
                undo.enter_context(setting.override(request.forced, replacing=request.replacing))

        with behavior_versions.watch_settings(on_setting):
            yield settings


class _Reads:
    """Which flags of which toolkits the script reads."""

    def __init__(self, request: Request) -> None:
        self._forced = (request.forced or "").partition(",")[0]
        self._first: dict[str, Behavior] = {}
        self._names: dict[str, dict[str, None]] = {}
        self.doubts: dict[str, str] = {}

    def note(self, behavior: Behavior, name: str, frame: FrameType) -> None:
        module = module_of(frame)
        if module.startswith(_TOOLS) or (name == "version" and module.startswith("rfpad.")):
            return
        self._first.setdefault(behavior.history, behavior)
        self._names.setdefault(behavior.history, {})[name] = None
        # rfpad also plans each layer at the newest version, to see whether it has to warn.
        is_planning = any(each.f_code.co_name == "plan" for each in frames_from(frame))
        if not is_planning or vars(behavior)["version"] != behavior.versions[-1]:
            self.note_use(behavior)

    def note_use(self, behavior: Behavior) -> None:
        version = f"{behavior.history}:{vars(behavior)['version']}"
        if self._forced.startswith(f"{behavior.history}:") and version != self._forced:
            self.doubts[version] = (
                f"Part of the script is fixed at {version}, by an argument or a checkpoint, and "
                "stays there in every run. To measure it too, let it use the current behavior."
            )

    def uses(self, settings: list[Setting[Any]]) -> Iterator[HistoryUse]:
        # A toolkit of the script's counts even if no flag was read. rfpad's own always exists.
        unread = {each.registry.history: each.current() for each in settings if each is not SETTING}
        for history, behavior in (unread | self._first).items():
            yield HistoryUse(
                behavior=str(behavior),
                reads=list(self._names.get(history, ())),
                registry=describe(type(behavior)),
                runs_in="setting" if history in unread else "rfpad",
            )


def _use_of_returnn(run: ReturnnRun) -> list[HistoryUse]:
    if run.behavior is None:
        return []
    behavior, reads = str(run.behavior), list(run.reads)
    return [HistoryUse(behavior=behavior, reads=reads, pins=run.pins, runs_in="returnn")]
