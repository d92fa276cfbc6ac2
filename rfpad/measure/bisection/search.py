"""Finding out which toolkit a script uses, and searching that toolkit's flags."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from behavior_versions import Behavior, ConfigError, allowing_retired
from behavior_versions.bisection import Bisection, Outcome, Progress, bisect, stand_in
from behavior_versions.errors import quote
from behavior_versions.moves import named_history, resolve_move
from rfpad.histories import DEFAULT, registry_named
from rfpad.measure.bisection.outputs import OutputComparison, Run
from rfpad.measure.bisection.probe import PROBE, HistoryUse, Request
from rfpad.measure.snapshots.comparison.rules import Rules
from rfpad.measure.snapshots.report import count_of_results
from rfpad.measure.snapshots.scripts import RecordedScript, record_script


class ScriptSearch:
    """The bisection of one script. Creating it runs the script once, as it is."""

    def __init__(self, command: Sequence[str], folder: Path, rules: Rules) -> None:
        self._command, self._folder, self._rules = command, folder, rules
        self.first_run = self._run(Request())

    def bisect(
        self, old: str | None, new: str | None, progress: Callable[[Progress], object]
    ) -> Bisection:
        """Search between two behaviors, as they were typed, or raise `ConfigError`."""
        history = self._history(old, new)
        uses = [use for use in _uses(self.first_run) if use.history == history]
        registry, use = _registry(history, uses), _deciding(uses)
        own = registry.parse(use.behavior) if use else registry.at(registry.versions[0])
        start, end, _ = resolve_move(own, old, new, pins=own.pins | (use.pins if use else {}))
        places = {use.runs_in for use in uses}
        is_ours = "rfpad" in places or (not uses and hasattr(registry, "plan"))
        request = Request(replacing=str(own), in_returnn="returnn" in places, in_rfpad=is_ours)
        runs: list[RecordedScript] = []

        def run(behavior: Behavior) -> Outcome:
            forced = request.model_copy(update={"forced": str(behavior)})
            runs.append(done := self._run(forced) if runs or behavior != own else self.first_run)
            reads = {name for use in _uses(done) if use.history == history for name in use.reads}
            output = done.recording and Run(behavior, done.recording.path)
            return Outcome(output, done.run.failure, reads or None)

        def report_progress(state: Progress) -> None:
            if state.runs or state.behavior != own:
                progress(state._replace(runs=state.runs + (start != own)))

        comparison = OutputComparison(self._rules)
        if start != own and self.first_run.recording:
            comparison.note_earlier(self.first_run.recording.path)
        result = bisect(start, end, run, comparison, report_progress)
        report = comparison.latest
        unsettled = [*comparison.cache_doubts, *(report.doubts if report else ())]
        doubts = [m.data for done in runs for m in done.run.watch.messages("steering doubt")]
        is_reached = any(use.history == history for done in runs for use in _uses(done))
        if not is_reached and result.verdict == "same":
            doubts.append(
                f"The script read no flag of {history}, so no behavior reached it. Name its "
                "toolkit with --to."
            )
        doubts = list(dict.fromkeys(doubts + unsettled))
        return dataclasses.replace(
            result,
            verdict="unknown" if doubts and result.verdict == "same" else result.verdict,
            verified=result.verified and not unsettled,
            doubts=result.doubts + doubts,
            runs=result.runs + (start != own),
            compared=count_of_results(report.compared) if report else None,
            skipped=list(report.skipped) if report else [],
            notes=[note for note in report.notes if "padded" in note] if report else [],
        )

    def _run(self, request: Request) -> RecordedScript:
        with allowing_retired():
            return record_script(self._command, self._folder, {PROBE: request.model_dump()})

    def _history(self, *behaviors: str | None) -> str:
        uses = _uses(self.first_run)
        spellings = {use.history.lower(): use.history for use in uses}
        named = {named_history(text).lower() for text in behaviors if text} - {""}
        if len(named) > 1:
            raise ConfigError(
                "--from and --to name two histories, whose flags cannot be mixed. Name one, or "
                "use `rfpad snapshot` and `rfpad compare`."
            )
        if named:
            name = named.pop()
            return spellings.get(name, name)
        found = {use.history for use in uses if use.reads} or {use.history for use in uses}
        if len(found) > 1:
            names = sorted(found)
            raise ConfigError(
                f"the script uses the flags of {' and '.join(map(quote, names))}. Name one, as in "
                f"--to {names[0]}:latest."
            )
        return found.pop() if found else DEFAULT


def _uses(done: RecordedScript) -> list[HistoryUse]:
    """Those of the main process come first. RETURNN's latest news replace its earlier ones."""
    uses: dict[object, HistoryUse] = {}
    for index, message in enumerate(done.run.watch.messages("use")):
        use = HistoryUse.model_validate(message.data)
        uses[message.process if use.runs_in == "returnn" else index] = use
    return list(uses.values())


def _deciding(uses: Sequence[HistoryUse]) -> HistoryUse | None:
    """The use that tells the script's own behavior."""
    return next((use for use in uses if use.reads), uses[0] if uses else None)


def _registry(history: str, uses: Sequence[HistoryUse]) -> type[Behavior]:
    use = next((use for use in uses if use.registry), None)
    if use is None or use.registry is None or any(each.runs_in == "returnn" for each in uses):
        return registry_named(history)
    if use.runs_in == "rfpad":
        with contextlib.suppress(ConfigError):
            return registry_named(history)
    return stand_in(use.registry)  # The script's own definition wins over an installed one.
