"""Reports as text, JSON and SARIF."""

import json
from collections.abc import Sequence

from rfpad.upgrade.reports.report import Report

FORMATS = ("text", "json", "sarif")


def render(reports: Sequence[Report], format: str, errors: Sequence[str] = ()) -> str:
    """Format reports. JSON and SARIF also get the `errors` of files that could not be read."""
    if format == "text":
        from rfpad.upgrade.reports.text import as_text

        if any(report.origin == "run" for report in reports):
            from rfpad.upgrade.reports.runs import run_blocks

            return as_text(reports, run_blocks)
        return as_text(reports)
    if format == "json":
        from rfpad.upgrade.reports.data import as_data

        return json.dumps(as_data(reports, errors), allow_nan=False)
    from rfpad.upgrade.reports.sarif import as_sarif

    return json.dumps(as_sarif(reports, errors), allow_nan=False, indent=2)
