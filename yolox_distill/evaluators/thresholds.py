"""Precision, recall and F1 at every score threshold, and the mistakes at the best one."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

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

    def best(self, beta: float = 1.0) -> OperatingPoint | None:
        """Returns the point with the best F-score, or None where nothing is found at any threshold.

        Recall counts `beta` times as much as precision (van Rijsbergen 1979).
        """
        if not self.f1.any():
            return None
        weighted = beta**2 * self.precision + self.recall
        f_scores = self.f1 if beta == 1 else self.precision * self.recall / np.where(weighted > 0, weighted, 1)
        return self.at(float(self.thresholds[f_scores.argmax()]))

    def at(self, threshold: float) -> OperatingPoint:
        """Returns the figures of the detections with at least this score. They are 0 where there is none."""
        kept = int(np.count_nonzero(self.thresholds >= threshold))
        figures = (float(values[kept - 1]) if kept else 0.0 for values in (self.precision, self.recall, self.f1))
        return OperatingPoint(threshold, *figures)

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


def condensed(confusion: Mapping[tuple[int, int], int], classes: int, most: int) -> tuple[list[int], int, NDArray[Any]]:
    """Returns the `most` frequent classes, the number of the others, and the confusion matrix in that order.

    The others, if there are any, share a row and a column. The last row is for no object, the last column for misses.
    """
    # A class counts by its boxes and its detections, so that one which only raises false alarms shows too.
    seen = Counter[int]()
    for pair, count in sorted(confusion.items()):
        for label in pair:
            seen[label] += count
    frequent = [label for label, _ in seen.most_common() if label != classes]
    named, others = frequent[:most], frequent[most:]
    groups = [*([label] for label in named), *([others] if others else []), [classes]]
    group_of = {label: index for index, group in enumerate(groups) for label in group}
    counts = np.zeros((len(groups), len(groups)), dtype=int)
    for (labelled, detected), count in confusion.items():
        counts[group_of[labelled], group_of[detected]] += count
    return named, len(others), counts


class Outcomes(NamedTuple):
    """Masks of the hits and the mistakes. A crowd or a difficult box, and a detection on one, is neither."""

    hits: NDArray[np.bool_]  # [detections]
    false: NDArray[np.bool_]  # [detections]
    missed: NDArray[np.bool_]  # [rows of the annotations]


def outcomes(truth: Annotations, detections: DetectionTable) -> Outcomes:
    """Returns which detections find a box of their class and which do not, and the boxes that none finds."""
    rows = _match(truth, detections)
    missed = ~(truth.crowd | truth.difficult)
    missed[rows[rows >= 0]] = False
    return Outcomes(rows >= 0, rows == _UNMATCHED, missed)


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
