"""Precision, recall and F1 at every score threshold, and the mistakes at the best one."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.metrics import SAME_OBJECT, box_overlaps
from yolox_distill.evaluators.scores import OperatingPoint, percent
from yolox_distill.inference.detections import NO_ROWS, DetectionTable, grouped
from yolox_distill.text import table

RECALLS = np.linspace(0, 1, 101)
_UNMATCHED, _IGNORED = -1, -2
_MOST_CLASSES_IN_MATRIX = 2000  # a full matrix grows with their square


@dataclass(frozen=True, eq=False)
class Curve:
    """Precision, recall and F1 at each distinct score, from the highest down."""

    boxes: int
    thresholds: NDArray[Any]
    precision: NDArray[Any]
    recall: NDArray[Any]
    f1: NDArray[Any]

    @classmethod
    def of(cls, scores: NDArray[Any], hits: NDArray[Any], boxes: int) -> "Curve":
        descending, group = np.unique(-scores, return_inverse=True)
        kept, found = (np.bincount(group, weights, len(descending)).cumsum() for weights in (None, hits))
        return cls(boxes, -descending, found / kept, found / max(boxes, 1), 2 * found / (kept + boxes))

    def best(self) -> OperatingPoint | None:
        """Returns the point with the best F1, or None where nothing is found at any threshold."""
        if not self.f1.any():
            return None
        at = self.f1.argmax()
        return OperatingPoint(
            *(float(values[at]) for values in (self.thresholds, self.precision, self.recall, self.f1))
        )

    def envelope(self) -> NDArray[Any]:
        """Returns the best precision at each of RECALLS or beyond. Its mean is COCO's AP50."""
        best_from_here = np.maximum.accumulate(self.precision[::-1])[::-1]
        return np.append(best_from_here, 0.0)[np.searchsorted(self.recall, RECALLS)]


@dataclass(frozen=True, eq=False)
class ThresholdStudy:
    """The curves of one evaluation, and its confusion matrix."""

    classes: tuple[str, ...]
    overall: Curve  # every class's detections and boxes together
    per_class: Mapping[int, Curve]  # by label, for the classes that have boxes
    confusion_threshold: float  # the best overall, if there is one
    confusion: Mapping[tuple[int, int], int]  # as `confusions` gives them

    def report(self) -> str:
        if self.overall.best() is None:
            return f"No threshold is best: nothing is found at IoU {SAME_OBJECT}."
        named = [("all classes", self.overall), *((self.classes[at], curve) for at, curve in self.per_class.items())]
        rows = [[name, *_cells(curve.best())] for name, curve in named]
        return table([f"best F1 at IoU {SAME_OBJECT}", "threshold", "precision", "recall", "F1"], rows)

    def as_json(self) -> dict[str, Any]:
        def point(curve: Curve) -> dict[str, float] | None:
            best = curve.best()
            return asdict(best) if best else None

        return {
            "best_f1": point(self.overall),
            "best_f1_per_class": {self.classes[label]: point(curve) for label, curve in self.per_class.items()},
            "confusion": {
                "threshold": self.confusion_threshold,
                "classes": self.classes,
                "counts": self.matrix().tolist() if len(self.classes) <= _MOST_CLASSES_IN_MATRIX else None,
                "pairs": sorted([*pair, count] for pair, count in self.confusion.items()),
            },
        }

    def matrix(self) -> NDArray[np.int64]:
        """Returns the counts by [true, detected] class, with a last row for false alarms and a column for misses."""
        counts = np.zeros((len(self.classes) + 1,) * 2, dtype=np.int64)
        for pair, count in self.confusion.items():
            counts[pair] = count
        return counts


def study_thresholds(truth: Annotations, detections: DetectionTable) -> ThresholdStudy:
    """Returns the curves over all classes and for each, and the confusion matrix at the best threshold."""
    rows = _match(truth, detections)
    scores, labels, hits = (values[rows != _IGNORED] for values in (detections.scores, detections.labels, rows >= 0))
    boxes = np.bincount(truth.labels[~(truth.crowd | truth.difficult)], minlength=len(truth.classes))
    overall = Curve.of(scores, hits, int(boxes.sum()))
    rows_by_label, per_class = dict(grouped(labels, scores)), {}
    for label in np.flatnonzero(boxes).tolist():
        own = rows_by_label.get(label, NO_ROWS)
        per_class[label] = Curve.of(scores[own], hits[own], int(boxes[label]))
    best = overall.best()
    threshold = best.threshold if best else 0.0
    confusion = confusions(truth, detections[detections.scores >= threshold])
    return ThresholdStudy(truth.classes, overall, per_class, threshold, confusion)


def confusions(truth: Annotations, detections: DetectionTable) -> Counter[tuple[int, int]]:
    """Returns the counts by true and detected class. One more class stands for no object, and for a miss.

    Only what matching within classes leaves over is paired across them, so the pairs of equal classes are its hits.
    """
    rows = _match(truth, detections)
    free = ~(truth.crowd | truth.difficult)
    free[rows[rows >= 0]] = False
    left = rows == _UNMATCHED
    rows[left] = _match(truth, detections[left], free, same_class=False)
    free[rows[rows >= 0]] = False

    none, counted = len(truth.classes), rows != _IGNORED
    true_labels = np.append(truth.labels, none)[rows[counted]]  # _UNMATCHED picks the last
    counts = Counter(zip(true_labels.tolist(), detections.labels[counted].tolist(), strict=True))
    counts.update((label, none) for label in truth.labels[free].tolist())
    return counts


def _match(
    truth: Annotations, detections: DetectionTable, free: NDArray[Any] | None = None, same_class: bool = True
) -> NDArray[np.int64]:
    """Returns each detection's row in `truth` by COCO's rule, among the rows that `free` marks, or else all.

    A detection that finds only a crowd or a difficult box is _IGNORED.
    """
    matched = np.full(len(detections), _UNMATCHED, dtype=np.int64)
    free = np.ones(len(truth.boxes), dtype=bool) if free is None else free.copy()
    for image, found in detections.by_image():
        rows = truth.rows(image)
        crowd, ignored = truth.crowd[rows], truth.crowd[rows] | truth.difficult[rows]
        overlaps = box_overlaps(detections.boxes[found], truth.boxes[rows], crowd)
        if same_class:
            overlaps *= detections.labels[found, None] == truth.labels[rows]
        for index in np.flatnonzero((overlaps >= SAME_OBJECT).any(axis=1)):
            close = (overlaps[index] >= SAME_OBJECT) & free[rows]
            if not close.any():
                continue
            counted = close & ~ignored
            best = int((overlaps[index] * (counted if counted.any() else close)).argmax())
            matched[found[index]] = _IGNORED if ignored[best] else rows.start + best
            free[rows.start + best] = crowd[best]  # a crowd takes any number
    return matched


def shown_threshold(threshold: float) -> str:
    """Returns the threshold as text, rounded down so that typing it in keeps the detection that set it."""
    return f"{math.floor(1000 * threshold) / 1000:.3f}"


def _cells(point: OperatingPoint | None) -> list[str]:
    if point is None:
        return ["-"] * 4
    return [shown_threshold(point.threshold), *map(percent, (point.precision, point.recall, point.f1))]
