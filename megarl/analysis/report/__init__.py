"""One self-contained page that compares runs."""

from megarl.analysis.report.page import write_report

__all__ = ["write_report"]
