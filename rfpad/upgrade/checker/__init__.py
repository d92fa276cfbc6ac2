"""The checker: which layers would change, and an input that proves it."""

from rfpad.upgrade.checker.report import LayerReport, Report
from rfpad.upgrade.checker.verdicts import report_on

__all__ = ["LayerReport", "Report", "report_on"]
