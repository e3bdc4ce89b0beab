"""The result of an evaluation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from yolox_distill.inference.detections import DetectionTable
from yolox_distill.text import table

NEAR_ZERO_AP = 0.05
COCO_MAX_DETS = 100


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float  # detections with at least this score are kept
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Scores:
    """The figures of an evaluation, as fractions. A figure is None where the split has no box to measure with."""

    figures: Mapping[str, float | None]  # "AP", "AP50" and the rest
    per_class: Mapping[str, Mapping[str, float | None]]
    # Only `evaluate` fills these in, where it is asked to.
    best_f1: OperatingPoint | None = None
    latency_ms: float | None = None
    max_dets: int | None = None  # the detections that counted for each image and class; VOC's metrics count all
    detections: DetectionTable | None = field(default=None, compare=False, repr=False)  # those that were scored
    # What `evaluate` was asked for besides, for `report` and `as_json`.
    more_text: tuple[str, ...] = field(default=(), repr=False)
    more_figures: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def ap(self) -> float:
        return self.figures["AP"] or 0.0

    @property
    def headline(self) -> str:
        return f"AP {percent(self.figures['AP'])}, AP50 {percent(self.figures['AP50'])}"

    def as_json(self) -> dict[str, Any]:
        per_class = {name: dict(row) for name, row in self.per_class.items()}
        return {**self.figures, "per_class": per_class, "max_dets": self.max_dets, **self.more_figures}

    def class_table(self, named: Callable[[str], str] = str) -> str:
        """Returns a table with a row for each class that has a box in the split."""
        measured = {name: row for name, row in self.per_class.items() if row["AP"] is not None}
        columns = map(named, next(iter(self.per_class.values())))
        return table(["class", *columns], [[name, *map(percent, row.values())] for name, row in measured.items()])

    def report(self, named: Callable[[str], str] = str) -> str:
        """Returns the overall figures and each class's, as text. `named` gives the title of each figure's column."""
        overall = table(list(map(named, self.figures)), [list(map(percent, self.figures.values()))])
        if self.max_dets not in (None, COCO_MAX_DETS):
            overall += f"\nUp to {self.max_dets} detections count for each image and class, not COCO's {COCO_MAX_DETS}."
        return "\n\n".join([overall, self.class_table(named), *self.more_text])


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.2f}"
