"""report.html: one self-contained page on a run, a comparison or a search."""

from yolox_distill.report.contents import ModelRow, Report, SplitDetections
from yolox_distill.report.page import write_report

__all__ = ["ModelRow", "Report", "SplitDetections", "write_report"]
