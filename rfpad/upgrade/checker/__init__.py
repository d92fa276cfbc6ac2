"""The checker: it reads a file, asks the prover about each layer, and builds the report."""

from rfpad.upgrade.checker.files import check, check_each_toolkit
from rfpad.upgrade.checker.verdicts import report_on
from rfpad.upgrade.reports.report import LayerReport, Report

__all__ = ["LayerReport", "Report", "check", "check_each_toolkit", "report_on"]
