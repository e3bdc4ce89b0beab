"""The geometry of the page's charts, in percent of their area, so that they fit any width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolox_distill.evaluators.thresholds import RECALLS, Curve
from yolox_distill.report.contents import ModelRow
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.trackers import read_metrics

Point = tuple[float, float]
Records = Sequence[Mapping[str, Any]]

_STEPS_ON_AXIS = 6  # at most
_LOSS_POINTS = 60
_WIDEST_LINEAR_RATIO = 8  # of the slowest model's latency to the fastest's
_LABEL_ROOM = (7, 7)  # the width and height of a model's number
_DETECTION_LOSSES = ("loss/iou", "loss/obj", "loss/cls")  # L1 joins late, and only some runs distil


@dataclass(frozen=True)
class Axis:
    """An axis, which runs from its first tick to its last."""

    title: str
    ticks: Sequence[float]
    is_logarithmic: bool = False

    @classmethod
    def spanning(cls, title: str, low: float, high: float, least_step: float = 0.01) -> "Axis":
        """Returns a linear axis with round ticks that holds both values."""
        wanted = max((high - low) / _STEPS_ON_AXIS, least_step)
        decade = 10 ** math.floor(math.log10(wanted))
        step = next(decade * digit for digit in (1, 2, 5, 10) if decade * digit >= wanted)
        first = math.floor(low / step)
        return cls(title, [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)])

    @classmethod
    def logarithmic(cls, title: str, low: float, high: float) -> "Axis":
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [digit * 10.0**decade for decade in decades for digit in ((1, 2, 5) if len(decades) < 5 else (1,))]
        first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
        return cls(title, [tick for tick in ticks if first <= tick <= last], is_logarithmic=True)

    def place(self, value: float) -> float:
        """Returns how far along the axis the value lies, in percent."""
        low, at, high = map(math.log if self.is_logarithmic else float, (self.ticks[0], value, self.ticks[-1]))
        return round(100 * (at - low) / (high - low), 2)


class Line(NamedTuple):
    name: str  # the lines of one name share a colour
    points: Sequence[Point]
    has_dots: bool = False


class Rule(NamedTuple):
    """A dashed line across the chart, at one value."""

    name: str
    value: float


class Mark(NamedTuple):
    """A single point with a short label."""

    label: str
    point: Point
    is_chosen: bool = True
    spread: Point | None = None  # the lowest and the highest y
    label_is_left: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line] = ()
    marks: Sequence[Mark] = ()
    level: Rule | None = None  # horizontal
    limit: Rule | None = None  # vertical

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(line.name for line in self.lines))

    def place(self, point: Point) -> Point:
        """Returns the point's place from the top left corner, in percent."""
        return self.x.place(point[0]), round(100 - self.y.place(point[1]), 2)


def training_charts(runs: Mapping[str, Sequence[Path]], figure: str, teacher_ap: float | None) -> list[Chart]:
    """Returns the charts of validation AP and of the loss over the epochs, as far as the runs have logged them."""
    logs = [(name, read_metrics(RunFolder(folder).metrics)) for name, folders in runs.items() for folder in folders]
    key = f"val/{figure}"
    aps = [Line(name, [(one["epoch"], 100 * one[key]) for one in log if key in one], True) for name, log in logs]
    losses = [Line(name, _losses(log)) for name, log in logs]
    level = None if teacher_ap is None else Rule(f"teacher: {100 * teacher_ap:.1f}", 100 * teacher_ap)
    charts = []
    for title, lines, rule in ((f"Validation {figure}", aps, level), ("Detection loss in training", losses, None)):
        if points := [point for line in lines for point in line.points]:
            epochs, values = zip(*points, strict=True)
            highest = max(*values, rule.value if rule else 0.0, 1.0)
            axes = Axis.spanning("epoch", 0, max(epochs), least_step=1), Axis.spanning(title, 0, 1.05 * highest)
            charts.append(Chart(title, *axes, lines, level=rule))
    return charts


def _losses(log: Records) -> list[Point]:
    """Returns the detection loss by epoch, averaged over neighbouring steps where there are many."""
    logged = [one for one in log if all(term in one for term in _DETECTION_LOSSES)]
    rows = np.array([(one["step"], sum(one[term] for term in _DETECTION_LOSSES)) for one in logged]).reshape(-1, 2)
    rows = rows[np.isfinite(rows[:, 1])]
    if not rows[:, 1].any():
        return []
    rows[:, 0] /= max(one["step"] / one["epoch"] for one in log if one["step"])  # the steps of an epoch
    return [tuple(part.mean(axis=0).tolist()) for part in np.array_split(rows, min(len(rows), _LOSS_POINTS))]


def threshold_charts(curve: Curve, threshold: float) -> list[Chart]:
    """Returns precision, recall and F1 against the score threshold, and precision against recall."""
    share = [0, 20, 40, 60, 80, 100]
    points = [curve.at(step / 100) for step in range(101) if step / 100 <= curve.thresholds[0]]
    lines = [
        Line(name, [(point.threshold, 100 * getattr(point, name.lower())) for point in points])
        for name in ("precision", "recall", "F1")
    ]
    scores, chosen = Axis("score threshold", [tick / 100 for tick in share]), curve.at(threshold)
    # Each recall's own precision: the envelope, which AP takes, would pass above the chosen point.
    reached = np.unique(np.searchsorted(curve.recall, RECALLS).clip(max=len(curve.recall) - 1))
    trade = Line("all classes", list(zip(100 * curve.recall[reached], 100 * curve.precision[reached], strict=True)))
    mark = Mark(f"{threshold:.3f}", (100 * chosen.recall, 100 * chosen.precision), label_is_left=chosen.recall > 0.85)
    return [
        Chart("By threshold, in %", scores, Axis("%", share), lines, limit=Rule(f"{threshold:.3f}", threshold)),
        Chart("Precision against recall, in %", Axis("recall", share), Axis("precision", share), [trade], [mark]),
    ]


def latency_chart(models: Sequence[ModelRow], figure: str, budget_ms: float | None) -> Chart | None:
    """Returns AP against latency, with each model's number in the table, or None for fewer than two points."""
    timed = [(number, one, one.latency_ms) for number, one in enumerate(models, 1) if one.aps and one.latency_ms]
    if len(timed) < 2:
        return None
    latencies = [latency for *_, latency in timed] + ([budget_ms] if budget_ms else [])
    if max(latencies) > _WIDEST_LINEAR_RATIO * min(latencies):
        x = Axis.logarithmic("latency in ms (logarithmic)", min(latencies) / 1.1, 1.1 * max(latencies))
    else:
        x = Axis.spanning("latency in ms", 0, 1.1 * max(latencies))
    aps = [100 * ap for _, one, _ in timed for ap in one.aps]
    y = Axis.spanning(figure, max(min(aps) - 1, 0), max(aps) + 1)
    marks: list[Mark] = []
    for number, one, latency in sorted(timed, key=lambda entry: -entry[2]):
        point = latency, 100 * float(np.mean(one.aps))
        is_crowded = any(
            abs(x.place(mark.point[0]) - x.place(point[0])) < _LABEL_ROOM[0]
            and abs(y.place(mark.point[1]) - y.place(point[1])) < _LABEL_ROOM[1]
            for mark in marks
            if not mark.label_is_left
        )
        marks.append(Mark(str(number), point, one.ship, (100 * min(one.aps), 100 * max(one.aps)), is_crowded))
    limit = Rule(f"budget: {budget_ms:g} ms", budget_ms) if budget_ms else None
    return Chart(f"{figure} against latency", x, y, marks=sorted(marks, key=lambda mark: mark.is_chosen), limit=limit)
