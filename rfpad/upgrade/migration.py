"""`rfpad.migrate`: the migration of `behavior_versions`, with the prover to spare it pins."""

import dataclasses
import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from behavior_versions import Behavior, Version, migration
from behavior_versions.config import VERSION_KEY, Document, Entry, parse, read_text
from behavior_versions.migration import ConfigFile, Migration, Obstacle, Pin
from rfpad.core.source import Source
from rfpad.histories import DEFAULT
from rfpad.upgrade.checker.targets import chosen_history
from rfpad.upgrade.prover.coverage import unmodelled_versions
from rfpad.upgrade.prover.pins import keeps_outputs, open_flags, pins_to_keep
from rfpad.upgrade.readers import kind_of

_COVERAGE = "The pins cover the layers that the file lists, and no others."


def migrate(
    path: str | os.PathLike[str],
    new: int | str | Behavior | None = None,
    write: bool = False,
    *,
    accept: Version | Iterable[Version] = (),
    unneeded: Collection[str] = (),
    prune: Collection[str] = (),
) -> Migration:
    """Raise a config's version, and pin the flags that would or might change an output.

    A layer that the config lists keeps its pins, even if no run calls it. A target with flags is
    taken if they change no output and agree with the file's pins. Nothing is written if the file
    has changed since it was read.

    TOML has no null, so a pin to None goes into the version's text, as in `"mytk:3,clip=null"`. A
    top-level version of another toolkit is written with its history, as in `"mel:4"`.

    Args:
        path: A TOML, YAML, JSON or RETURNN config, of any toolkit.
        new: A version of the file's history, `"latest"`, or a behavior. By default it is the
            newest version that pins can reach.
        write: Replace the file. Otherwise it is only read.
        accept: Versions with a change that cannot be pinned, once you have dealt with it.
        unneeded: Flags that you know not to matter, as from an audit. They get no pin.
        prune: Pins to take out of the file. They count as unneeded.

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
    file = read_file(path, new)
    result = migration.migrate(file, new, accept, unneeded=unneeded, prune=prune)
    return result.write() if write else result


def read_file(path: str | os.PathLike[str], new: int | str | Behavior | None) -> "ProvedFile":
    """Read a config's settings for the history that `new` names, or else for its own."""
    path = Path(path)
    if kind_of(path) in ("onnx", "mxnet"):
        raise Document(str(path)).error(
            "a model file has no place for a version or pins, so it cannot be migrated. Run "
            "`rfpad check` on it, and put the pins that it lists in the config that runs the model."
        )
    return _read(path, chosen_history(None, new), read_text(path))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProvedFile(ConfigFile):
    """A config whose layers the prover can judge."""

    source: Source
    needed_by_run: Mapping[str, Pin] = dataclasses.field(default_factory=dict)

    def needing(self, pins: Mapping[str, Pin], open_flags: Collection[str]) -> Self:
        """Add what a run showed: the pins that it needs, and the flags that may matter to it."""
        source, flags = self.source, self.behavior.flags
        ruled_out = [name for name in source.ruled_out if name not in open_flags]
        return dataclasses.replace(
            self,
            source=source._replace(ruled_out=ruled_out),
            needed_by_run={name: pins[name] for name in pins if not source.step_for(flags[name])},
            notes=tuple(note for note in self.notes if note not in (_COVERAGE, *source.doubts)),
        )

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
        pins, of_run = pins_to_keep(self.source, old, new), self.needed_by_run
        for name in old.differing(new):
            if name in of_run and not (name in pins and pins[name].proved):
                pins[name] = of_run[name]._replace(value=old.flag_values[name])
        return {name: pins[name] for name in old.flags if name in pins}

    def keeps_outputs(self, old: Behavior, new: Behavior) -> bool:
        return keeps_outputs(self.source, old, new)

    def rewritten(self, new: Behavior, entries: Sequence[Entry]) -> str:
        if self.source.origin != "returnn":
            return super().rewritten(new, entries)
        from rfpad.upgrade.readers import returnn

        content = self.document.bom + self.document.text
        return returnn.rewrite(self.document.name, content, new.version, entries)

    def must_name_history(self) -> bool:
        from rfpad.upgrade.readers.toolkits import others_with_bare_versions

        is_plainly_ours = self.behavior.history == DEFAULT and (
            bool(self.source.layers) or not others_with_bare_versions()
        )
        return super().must_name_history() and not is_plainly_ours

    def without_pin(self, name: str) -> str:
        if self.source.origin != "returnn":
            return super().without_pin(name)
        from rfpad.upgrade.readers.returnn.editing import without_key

        return without_key(self.document.name, self.document.bom + self.document.text, name)


def _read(path: Path, history: str, content: str) -> ProvedFile:
    from rfpad.upgrade.readers import config, returnn  # `import rfpad` stays quick without them

    if kind_of(path) == "returnn":
        source, document = returnn.parse(str(path), content)
        keys, key, pinned, doubts = tuple[str, ...](), VERSION_KEY, True, source.doubts
    else:
        source, settings, doubts = config.read_document(parse(str(path), content), history)
        _, pinned, _, document, keys, _, key = settings
    if source.behavior is None:
        raise document.error(f"not migrated. {' '.join(doubts)}")
    # The migration says how old the version that it reaches is.
    kept = (note for note in source.notes if note != config.old_version_note(source.behavior))
    notes = (*kept, *source.notes_on_other_histories())
    if source.layers and not source.doubts:
        notes += (_COVERAGE,)
    elif not doubts:
        notes += source.doubts
    reread = functools.partial(_read, path, history)
    return ProvedFile(
        document,
        source.behavior,
        source.pins,
        reread,
        keys,
        pinned,
        doubts,
        notes,
        key,
        source=source,
    )
