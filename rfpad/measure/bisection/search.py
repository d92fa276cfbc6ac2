"""Finding out which toolkit a script uses, and searching that toolkit's flags."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from behavior_versions import Behavior, ConfigError
from behavior_versions.bisection import Bisection, Outcome, Progress, bisect, stand_in
from behavior_versions.errors import quote
from rfpad.histories import DEFAULT, registry_named
from rfpad.measure.bisection.messages import HistoryUse, Request
from rfpad.measure.bisection.outputs import OutputComparison, printed_difference
from rfpad.measure.bisection.runner import ScriptRun, run_in_child


class ScriptSearch:
    """The bisection of one script. Creating it runs the script once, as it is."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._command, self._folder = command, folder
        self.first_run = run_in_child(command, Request(), folder)
        self._runs: list[tuple[Behavior, ScriptRun]] = []
        self._is_first_run_used = False

    def bisect(
        self, old: str | None, new: str | None, progress: Callable[[Progress], object]
    ) -> Bisection:
        """Search between two behaviors, as they were typed, or raise `ConfigError`."""
        history = self._history(old, new)
        uses = [use for use in self.first_run.response.histories if use.history == history]
        registry = _registry(history, uses)
        own = registry.parse(uses[0].behavior) if uses else registry.at(registry.versions[0])
        pins = own.pins | (uses[0].pins if uses else {})
        start = own if old is None else registry.parse(old)
        end = _target(registry, new, pins)
        places = {use.runs_in for use in uses}
        is_ours = "rfpad" in places or (not uses and hasattr(registry, "plan"))
        request = Request(replacing=str(own), in_returnn="returnn" in places, in_rfpad=is_ours)

        def run(behavior: Behavior) -> Outcome:
            if behavior == own and not self._runs:
                done, self._is_first_run_used = self.first_run, True
            else:
                forced = request.model_copy(update={"forced": str(behavior)})
                done = run_in_child(self._command, forced, self._folder)
            self._runs.append((behavior, done))
            return Outcome(done, done.response.failure, _reads(done, history) or None)

        def report_progress(state: Progress) -> None:
            if state.runs or state.behavior != own:
                progress(state._replace(runs=state.runs + (start != own)))

        comparison = OutputComparison()
        result = bisect(start, end, run, comparison, report_progress)
        doubts = dict.fromkeys(each for _, done in self._runs for each in done.response.doubts)
        doubts |= comparison.doubts
        is_reached = any(
            use.history == history for _, done in self._runs for use in done.response.histories
        )
        if not is_reached and result.verdict == "same":
            doubts[
                f"The script read no flag of {history} in its own process, so no behavior reached "
                "it. Name its toolkit with --to, and run the model in the script's process."
            ] = None
        return dataclasses.replace(
            result,
            verdict="unknown" if doubts and result.verdict == "same" else result.verdict,
            doubts=[*result.doubts, *doubts, *self._remarks(result)],
            runs=result.runs + (not self._is_first_run_used),
        )

    def _history(self, *behaviors: str | None) -> str:
        uses = self.first_run.response.histories
        spellings = {use.history.lower(): use.history for use in uses}
        heads = [each.partition(",")[0] for each in behaviors if each]
        named = {head.partition(":")[0].strip().lower() for head in heads if ":" in head}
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

    def _remarks(self, result: Bisection) -> list[str]:
        """Advice that leaves the verdict as it is."""
        if len(self._runs) < 2 or any(run.response.failure for _, run in self._runs[:2]):
            return []
        first, second, last = (self._runs[index][1] for index in (0, 1, -1))
        if first.response.model_calls != second.response.model_calls:
            return [
                "If the script resumes from a checkpoint that an earlier run wrote, let each run "
                "start afresh, for instance in a new temporary directory."
            ]
        is_kept = result.verified and first.response.model_calls and not last.response.failure
        is_repeatable = is_kept and not printed_difference(first, second)
        if is_repeatable and (difference := printed_difference(first, last)):
            return [
                f"At {self._runs[-1][0]} the models return what they did, but "
                f"{difference.where} differs. Only what the models return was searched."
            ]
        return []


def _registry(history: str, uses: Sequence[HistoryUse]) -> type[Behavior]:
    # The script's own definition wins over an installed one of that name.
    if uses and uses[0].runs_in == "setting" and uses[0].registry:
        return stand_in(uses[0].registry)
    if uses and uses[0].runs_in == "rfpad" and uses[0].registry:
        try:
            return registry_named(history)
        except ConfigError:
            return stand_in(uses[0].registry)
    return registry_named(history)


def _target(registry: type[Behavior], text: str | None, pins: dict[str, object]) -> Behavior:
    """By default the newest version, with the script's pins. What is spelt out stays so."""
    if text is None or text.rpartition(":")[2].strip().lower() == "latest":
        return registry.at(registry.versions[-1], **pins)
    return registry.parse(text)


def _reads(run: ScriptRun, history: str) -> set[str]:
    return {name for use in run.response.histories if use.history == history for name in use.reads}
