"""`rfpad.migrate`: the migration of `behavior_versions`, with the prover to spare it pins."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from behavior_versions import Behavior, Version, migration
from behavior_versions.config import Document, Entry, parse, read_text
from behavior_versions.migration import ConfigFile, Migration, Obstacle, Pin
from rfpad.core.source import Source
from rfpad.upgrade.checker.targets import chosen_history
from rfpad.upgrade.prover.coverage import unmodelled_versions
from rfpad.upgrade.prover.pins import keeps_outputs, open_flags, pins_to_keep
from rfpad.upgrade.readers import kind_of


def migrate(
    path: str | os.PathLike[str],
    new: int | str | Behavior | None = None,
    write: bool = False,
    *,
    accept: Version | Iterable[Version] = (),
) -> Migration:
    """Raise a config's version, and pin the flags that would or might change an output.

    Args:
        path: A TOML, YAML, JSON or RETURNN config, of any toolkit.
        new: A version of the file's history, `"latest"`, or a behavior. By default it is the
            newest version that pins can reach.
        write: Replace the file. Otherwise it is only read.
        accept: Versions with a change that cannot be pinned, once you have dealt with it.

    Returns:
        The migration. It has the `old` and the `new` behavior, the added `pins`, a `diff`, and the
        `obstacles` that it stopped before.

    Raises:
        ConfigError: The file cannot be migrated safely, or cannot be written. It is left as it was.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = (path := pathlib.Path(folder, "a.toml")).write_text("behavior_version = 2")
        ...     migrate(path, new=3).pins
        {'pool_ignore_pad': False}
    """
    path = Path(path)
    if kind_of(path) in ("onnx", "mxnet"):
        raise Document(str(path)).error(
            "a model file has no place for a version or pins, so it cannot be migrated. Run "
            "`rfpad check` on it, and put the pins that it lists in the config that runs the model."
        )
    result = migration.migrate(_read(path, chosen_history(None, new), read_text(path)), new, accept)
    return result.write() if write else result


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ProvedFile(ConfigFile):
    """A config whose layers the prover can judge."""

    source: Source

    def obstacles(self, new: Behavior) -> list[Obstacle]:
        old, source = self.behavior, self.source
        advice = "rfpad does not model it. Read the toolkit's notes on what it changes."
        found = [Obstacle(version, None, advice) for version in unmodelled_versions(old, new)]
        for name in open_flags(source, old, new):
            for change in old.steps_between(name, new):
                if step := source.step_for(change):
                    found.append(Obstacle(change.since, name, step))
        return found

    def needed_pins(self, old: Behavior, new: Behavior) -> dict[str, Pin]:
        return pins_to_keep(self.source, old, new)

    def keeps_outputs(self, old: Behavior, new: Behavior) -> bool:
        return keeps_outputs(self.source, old, new)

    def rewritten(self, new: Behavior, entries: Sequence[Entry]) -> str:
        if self.source.origin != "returnn":
            return super().rewritten(new, entries)
        from rfpad.upgrade.readers import returnn

        content = self.document.bom + self.document.text
        return returnn.rewrite(self.document.name, content, new.version, entries)


def _read(path: Path, history: str, content: str) -> _ProvedFile:
    from rfpad.upgrade.readers import config, returnn  # `import rfpad` stays quick without them

    if kind_of(path) == "returnn":
        source, document = returnn.parse(str(path), content)
        keys, pinned, doubts = tuple[str, ...](), True, source.doubts
    else:
        source, settings, doubts = config.read_document(parse(str(path), content), history)
        document, keys, pinned = settings.document, settings.keys, settings.pinned
    if source.behavior is None:
        raise document.error(f"not migrated. {' '.join(doubts)}")
    notes = (*source.notes, *source.notes_on_other_histories())
    if source.layers and not source.doubts:
        notes += ("The pins cover the layers that the file lists, and no others.",)
    elif not doubts:
        notes += source.doubts
    reread = functools.partial(_read, path, history)
    return _ProvedFile(
        document, source.behavior, source.pins, reread, keys, pinned, doubts, notes, source=source
    )
