"""The report in SARIF 2.1.0, which code hosts show beside the lines of a pull request."""

import collections
import hashlib
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from behavior_versions.errors import printable
from rfpad.upgrade.reports.report import Report
from rfpad.upgrade.reports.text import move_in_words, pin_lines


class _Rule(NamedTuple):
    level: str
    summary: str
    description: str
    help: str


_RULES = {
    "changes": _Rule(
        "error",
        "The upgrade changes this layer's outputs.",
        "For some input, this conv or pool layer returns other numbers after the upgrade than "
        "before it. A model that was trained before the upgrade may get worse without any error.",
        "Run `rfpad check` on the file to see an input that shows the change. To keep today's "
        "outputs, follow the advice in the message; for a config, `rfpad migrate` writes the pins. "
        "Otherwise evaluate the model again after the upgrade.",
    ),
    "unknown": _Rule(
        "warning",
        "The upgrade is not proved to keep these outputs.",
        "rfpad could not read or could not decide a part of this file, so the upgrade may change "
        "the model's outputs.",
        "The message says what rfpad could not decide. To find out, run `rfpad snapshot` before "
        "and after the upgrade, and then `rfpad compare` on the two files.",
    ),
}


def as_sarif(reports: Sequence[Report], errors: Sequence[str]) -> dict[str, Any]:
    """Build the SARIF log of some reports, and of the errors of files that could not be read."""
    rules = [
        {
            "id": name,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": rule.description},
            "help": {"text": rule.help, "markdown": rule.help},
            "defaultConfiguration": {"level": rule.level},
        }
        for name, rule in _RULES.items()
    ]
    invocation = {
        "executionSuccessful": not errors,
        "toolExecutionNotifications": [{"level": "error", "message": _message(e)} for e in errors],
    }
    run = {
        "tool": {"driver": {"name": "rfpad", "version": version("rfpad"), "rules": rules}},
        "invocations": [invocation],
        "results": [result for report in reports for result in _results(report)],
        "properties": {"notes": {each.path: list(each.notes) for each in reports if each.notes}},
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return {"$schema": schema, "version": "2.1.0", "runs": [run]}


def _results(report: Report) -> Iterator[dict[str, Any]]:
    seen: collections.Counter[str] = collections.Counter()
    for subject, result in _findings(report):
        # A code host follows an alert from commit to commit by this. It leaves out the line and
        # the versions, which change while the finding stays.
        identity = repr((result["ruleId"], _uri(report.path), subject))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        seen[digest] += 1
        fingerprint = f"{digest}:{seen[digest]}"
        yield result | {"partialFingerprints": {"primaryLocationLineHash": fingerprint}}


def _findings(report: Report) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each result with its subject: a layer's name, or a doubt about the whole file."""
    for doubt in report.doubts:
        yield doubt, _result("unknown", doubt, report.path, None)
    for layer in report.layers:
        if layer.verdict == "unchanged":
            continue
        text = f"{layer.name} ({layer.op}),{move_in_words(report)}: {layer.reason}"
        if advice := layer.advice or ", ".join(pin_lines(report, layer.pins)):
            text += f" To keep today's outputs: {advice}"
        result = _result(layer.verdict, text, layer.file or report.path, layer.line)
        result["locations"][0]["logicalLocations"] = [{"name": layer.name}]
        yield layer.name, result | {"properties": {"flags": layer.flags, "extent": layer.extent}}


def _result(rule: str, text: str, path: str, line: int | None) -> dict[str, Any]:
    place = {"artifactLocation": {"uri": _uri(path)}, "region": {"startLine": line or 1}}
    return {
        "ruleId": rule,
        "level": _RULES[rule].level,
        "message": _message(text),
        "locations": [{"physicalLocation": place}],
    }


def _uri(path: str) -> str:
    file = Path(path)
    return file.as_uri() if file.is_absolute() else quote(file.as_posix(), errors="surrogateescape")


def _message(text: str) -> dict[str, str]:
    """SARIF reads brackets as links and braces as placeholders; a user's names must stay text."""
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": printable(text).translate(str.maketrans(escapes))}
