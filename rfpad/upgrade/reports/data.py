"""The JSON report. Keys may be added; none is ever removed or given another meaning."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rfpad.upgrade.reports.report import LayerReport, Report


def as_data(reports: Sequence[Report], errors: Sequence[str]) -> dict[str, Any]:
    return {"format": 1, "files": [_file(report) for report in reports], "errors": list(errors)}


def _file(report: Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "from": report.old and str(report.old),
        "to": report.new and str(report.new),
        "verdict": report.verdict,
        "layers": [_layer(layer) | {"pins": _plain(report, layer.pins)} for layer in report.layers],
        "pins": _plain(report, report.pins),
        "kept_pins": _plain(report, report.kept_pins),
        "unknown_flags": report.unknown_flags,
        "flags": [dataclasses.asdict(flag) for flag in report.flags],
        "doubts": list(report.doubts),
        "notes": list(report.notes),
    }


def _plain(report: Report, pins: Mapping[str, Any]) -> Any:
    return without_infinity(report.pins_as_json(pins))


def without_infinity(data: object) -> Any:
    """Replace the numbers that JSON lacks with `"inf"`, `"-inf"` and `"nan"`."""
    return json.loads(json.dumps(data), parse_constant=lambda constant: str(float(constant)))


def _layer(layer: LayerReport) -> dict[str, Any]:
    keys = ("name", "op", "line", "verdict", "extent", "flags", "reason", "batch_dependent")
    found = {key: getattr(layer, key) for key in (*keys, "pins", "advice", "witness")}
    return found | ({"file": layer.file} if layer.file else {}) | dict(layer.observed)
