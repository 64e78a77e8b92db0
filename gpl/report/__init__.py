"""Self-contained HTML reports."""

from gpl.report.page import ReportImage, Section, check_report, write_report

__all__ = ["ReportImage", "Section", "check_report", "write_report"]
