"""The JSON report. Keys may be added; none is ever removed or given another meaning."""

from collections.abc import Sequence
from typing import Any

from rfpad.upgrade.checker import LayerReport, Report


def as_data(reports: Sequence[Report], errors: Sequence[str]) -> dict[str, Any]:
    return {"format": 1, "files": [_file(report) for report in reports], "errors": list(errors)}


def _file(report: Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "from": report.old and str(report.old),
        "to": report.new and str(report.new),
        "verdict": report.verdict,
        "layers": [_layer(layer) for layer in report.layers],
        "pins": report.pins,
        "kept_pins": report.kept_pins,
        "doubts": list(report.doubts),
        "notes": list(report.notes),
    }


def _layer(layer: LayerReport) -> dict[str, Any]:
    keys = ("name", "op", "line", "verdict", "extent", "flags", "reason", "batch_dependent")
    found = {key: getattr(layer, key) for key in (*keys, "pins", "witness")}
    return found | ({"file": layer.file} if layer.file else {}) | dict(layer.observed)
