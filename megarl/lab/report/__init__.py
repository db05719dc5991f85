"""One self-contained page that compares runs."""

from megarl.lab.report.page import write_report

__all__ = ["write_report"]
