"""Filling the template, and writing the page."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from loguru import logger

from yolox_distill.atomic import write_whole
from yolox_distill.report.contents import Report


def write_report(report: Report, path: Path) -> Path | None:
    """Writes the page and returns its path. A failure is a warning and gives None, since the work itself is done."""
    try:
        pages = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
        write_whole(path, pages.get_template("report.html").render(report=report).encode())
    except Exception as error:
        logger.warning(f"The report is missing, but all else is saved. The cause: {error}")
        return None
    return path
