"""The report in SARIF 2.1.0, which code hosts show beside the lines of a pull request."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from behavior_versions.errors import printable
from rfpad.upgrade.checker import Report
from rfpad.upgrade.reports.text import move_in_words, pin_lines

_RULES = {
    "changes": ("error", "The upgrade changes this layer's outputs."),
    "unknown": ("warning", "The upgrade is not proved to keep these outputs."),
}


def as_sarif(reports: Sequence[Report], errors: Sequence[str]) -> dict[str, Any]:
    rules = [
        {"id": name, "shortDescription": {"text": text}, "defaultConfiguration": {"level": level}}
        for name, (level, text) in _RULES.items()
    ]
    invocation = {
        "executionSuccessful": not errors,
        "toolExecutionNotifications": [{"level": "error", "message": _message(e)} for e in errors],
    }
    run = {
        "tool": {"driver": {"name": "rfpad", "version": version("rfpad"), "rules": rules}},
        "invocations": [invocation],
        "results": [result for report in reports for result in _results(report)],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return {"$schema": schema, "version": "2.1.0", "runs": [run]}


def _results(report: Report) -> Iterator[dict[str, Any]]:
    for doubt in report.doubts:
        yield _result("unknown", doubt, report.path, None)
    for layer in report.layers:
        if layer.verdict == "unchanged":
            continue
        text = f"{layer.name} ({layer.op}),{move_in_words(report)}: {layer.reason}"
        if layer.pins:
            text += f" To keep today's outputs: {', '.join(pin_lines(report, layer.pins))}"
        result = _result(layer.verdict, text, layer.file or report.path, layer.line)
        result["locations"][0]["logicalLocations"] = [{"name": layer.name}]
        yield result | {"properties": {"flags": layer.flags, "extent": layer.extent}}


def _result(rule: str, text: str, path: str, line: int | None) -> dict[str, Any]:
    file = Path(path)
    uri = file.as_uri() if file.is_absolute() else quote(file.as_posix(), errors="surrogateescape")
    place = {"artifactLocation": {"uri": uri}, "region": {"startLine": line or 1}}
    return {
        "ruleId": rule,
        "level": _RULES[rule][0],
        "message": _message(text),
        "locations": [{"physicalLocation": place}],
    }


def _message(text: str) -> dict[str, str]:
    """SARIF reads brackets as links and braces as placeholders; a user's names must stay text."""
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": printable(text).translate(str.maketrans(escapes))}
