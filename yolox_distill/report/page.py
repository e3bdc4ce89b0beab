"""Filling the template, and writing the page."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from functools import cache
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from loguru import logger
from markupsafe import Markup

from yolox_distill import __version__
from yolox_distill.atomic import write_whole
from yolox_distill.evaluators.metrics import SAME_OBJECT
from yolox_distill.report.analysis import analyse
from yolox_distill.report.charts import latency_chart, training_charts
from yolox_distill.report.contents import Report
from yolox_distill.text import printable


def write_report(report: Report, path: Path) -> Path | None:
    """Writes the page and returns its path. A failure is a warning and gives None, since the work itself is done."""
    with warning_of_failure():
        page = _template().render(
            report=report,
            figure=report.figure_name,
            analysis=analyse(report.val, report.test) if report.val else None,
            training_charts=training_charts(report.runs, report.figure_name, report.teacher_ap),
            latency_chart=latency_chart(report.models, report.figure_name, report.budget_ms),
            model_columns=list(dict.fromkeys(title for model in report.models for title in model.details)),
            today=date.today(),
        )
        write_whole(path, page.encode(), sync=False)
        return path
    return None


@contextmanager
def warning_of_failure() -> Iterator[None]:
    """Turns any error into a warning that there is no report."""
    try:
        yield
    except Exception as error:  # such as a full disk, or a fault in the user's own reader of images
        logger.warning(f"There is no report, but all else is saved. The cause: {type(error).__name__}: {error}")


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("yolox_distill.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_spelt_out,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"points": _points, "share": _share, "counted": _counted, "mean": mean, "stdev": stdev}
    environment.globals |= {"version": __version__, "same_object": SAME_OBJECT}
    return environment.get_template("report.html")


def _spelt_out(value: Any) -> Any:
    """Spells out what a name may hold and UTF-8 or HTML may not, such as the stray bytes of a file's name."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _points(ap: float | None) -> str:
    return "–" if ap is None else f"{100 * ap:.1f}"


def _share(fraction: float) -> str:
    return f"{100 * fraction:.0f}\N{NO-BREAK SPACE}%"


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"
