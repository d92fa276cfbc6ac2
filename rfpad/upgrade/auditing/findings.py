"""What the processes of an audited run have sent, put together."""

import dataclasses
from typing import Any

from behavior_versions import Behavior
from rfpad.histories import DEFAULT, has_plan, registry_named
from rfpad.histories.returnn.runtime import ReturnnRun, VersionCheck
from rfpad.histories.returnn.state import Configuration
from rfpad.histories.returnn.version_uses import UseInFile
from rfpad.runs import Watch
from rfpad.upgrade.auditing.call_sites import CallSite
from rfpad.upgrade.auditing.calls import CallSetup, with_own_pins
from rfpad.upgrade.auditing.reads import FlagRead, reads_in_returnn
from rfpad.upgrade.auditing.recorder import LayerRecord
from rfpad.upgrade.auditing.transport import Unpacker
from rfpad.upgrade.auditing.upgrade import Upgrade


@dataclasses.dataclass(frozen=True)
class Findings:
    """All that an audit knows of a run. Lists are in the order of the first call or read."""

    upgrade: Upgrade
    directory: str
    """Where the run began."""
    records: list[LayerRecord]
    reads: list[FlagRead]
    """The reads outside conv and pool."""
    doubts: list[str]
    """A sentence on each piece of unwatched code. Such code may have read any flag."""
    unseen_work: list[str]
    """The same for processes and threads that went unseen or were cut short."""
    returnn: ReturnnRun
    built_before: dict[str, str]
    """RETURNN's flags that were read before the audit began, each with the class that did."""
    chosen: list[Behavior]
    """The behavior of each setting as the main process ended. The first is rfpad's own."""
    unpacker: Unpacker
    """It keeps the stand-ins for the run's toolkits alive, so that `--to` can name them."""


def gather(watch: Watch, upgrade: Upgrade, directory: str) -> Findings:
    """Read the messages of `probe.install`."""
    unpacker, returnn = Unpacker(watch), _returnn_run(watch)
    reads = [
        FlagRead(with_own_pins(unpacker.behavior(reference)), flag, line)
        for reference, flag, line in dict.fromkeys(_sent(watch, "read"))
    ]
    doubts, records = _sent(watch, "doubt"), []
    for record in _records(watch, unpacker):
        if (active := record.setup.active) is None or has_plan(type(active.behavior)):
            records.append(record)
        else:
            reads.append(FlagRead(active, "", (record.site.file, record.site.line)))
            doubts.append(
                f"The history {active.behavior.history} cannot be imported outside the run, so its "
                "conv and pool calls cannot be judged. Define it at the top of a module of its own."
            )
    chosen = [unpacker.behavior(reference) for reference in _sent(watch, "chosen")]
    return Findings(
        upgrade,
        directory,
        records,
        [*reads, *reads_in_returnn(returnn)],
        list(dict.fromkeys(doubts)),
        [doubt.replace(f"{directory}/", "") for doubt in watch.doubts],
        returnn,
        next(iter(watch.from_main("built before")), {}),
        chosen or [registry_named(DEFAULT).at(1)],
        unpacker,
    )


def _records(watch: Watch, unpacker: Unpacker) -> list[LayerRecord]:
    newest = {(sent.process, sent.data[0]): sent.data[1] for sent in watch.messages("record")}
    merged: dict[tuple[CallSite, CallSetup], LayerRecord] = {}
    for record in map(unpacker.record, newest.values()):
        if (known := merged.setdefault((record.site, record.setup), record)) is not record:
            known.merge(record)
    return list(merged.values())


def _returnn_run(watch: Watch) -> ReturnnRun:
    run = ReturnnRun(None)
    for fields in _sent(watch, "returnn configuration")[-1:]:
        run.configuration = Configuration(*fields)
    for message in watch.messages("returnn check"):
        fields, check = _as_tuples(message.data)
        configuration = Configuration(*fields)
        if run.configuration and message.process != "main":  # A worker may have no backend.
            configuration = configuration._replace(history=run.configuration.history)
        run.checks[configuration, VersionCheck(*check)] = None
    run.uses = dict.fromkeys(UseInFile(*fields) for fields in _sent(watch, "returnn use"))
    run.unwatched = dict.fromkeys(_sent(watch, "returnn unwatched"))
    return run


def _sent(watch: Watch, topic: str) -> list[Any]:
    return [_as_tuples(message.data) for message in watch.messages(topic)]


def _as_tuples(data: Any) -> Any:
    return tuple(map(_as_tuples, data)) if isinstance(data, list) else data
