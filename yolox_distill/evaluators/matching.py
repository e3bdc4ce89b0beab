"""Pairing detections with boxes at IoU 0.5, by COCO's rule: the surest first, each with the best box still free."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.table import Annotations

SAME_OBJECT = 0.5
UNMATCHED, IGNORED = -1, -2


def match(truth: Annotations, detections: NDArray[Any]) -> NDArray[np.int64]:
    """Each detection's row in `truth`. One that finds only a crowd or a difficult box is IGNORED."""
    return _match(truth, detections, np.ones(len(truth.boxes), dtype=bool), same_class=True)


def confusion_matrix(truth: Annotations, detections: NDArray[Any]) -> NDArray[np.int64]:
    """[true class, detected class], with a last row for false alarms and a last column for misses.

    Only what `match` leaves over is paired across classes, so the diagonal holds exactly its hits.
    """
    rows = match(truth, detections)
    free = ~(truth.crowd | truth.difficult)
    free[rows[rows >= 0]] = False
    left = rows == UNMATCHED
    rows[left] = _match(truth, detections[left], free, same_class=False)
    free[rows[rows >= 0]] = False

    none, counted = len(truth.classes), rows != IGNORED
    counts = np.zeros((none + 1, none + 1), dtype=np.int64)
    true_labels = np.append(truth.labels, none)[rows[counted]]  # UNMATCHED picks the last
    np.add.at(counts, (true_labels, detections[counted, 6].astype(int)), 1)
    counts[:none, none] = np.bincount(truth.labels[free], minlength=none)
    return counts


def _match(truth: Annotations, detections: NDArray[Any], free: NDArray[Any], same_class: bool) -> NDArray[np.int64]:
    matched, free = np.full(len(detections), UNMATCHED, dtype=np.int64), free.copy()
    order = np.lexsort((-detections[:, 5], detections[:, 0]))
    starts = np.searchsorted(detections[order, 0], np.arange(len(truth) + 1))
    for image in range(len(truth)):
        found, rows = order[starts[image] : starts[image + 1]], truth.rows(image)
        crowd, ignored = truth.crowd[rows], truth.crowd[rows] | truth.difficult[rows]
        overlaps = _overlaps(detections[found, None, 1:5], truth.boxes[rows].astype(np.float64), crowd)
        if same_class:
            overlaps *= detections[found, None, 6] == truth.labels[rows]
        for place in np.flatnonzero((overlaps >= SAME_OBJECT).any(axis=1)):
            close = (overlaps[place] >= SAME_OBJECT) & free[rows]
            if not close.any():
                continue
            counted = close & ~ignored
            best = int((overlaps[place] * (counted if counted.any() else close)).argmax())
            matched[found[place]] = IGNORED if ignored[best] else rows.start + best
            free[rows.start + best] = crowd[best]  # a crowd takes any number
    return matched


def _overlaps(found: NDArray[Any], boxes: NDArray[Any], crowd: NDArray[Any]) -> NDArray[Any]:
    """IoU, or for a crowd the share of the detection that lies inside it."""

    def area(low: NDArray[Any], high: NDArray[Any]) -> NDArray[Any]:
        return (high - low).clip(min=0).prod(axis=-1)

    shared = area(np.maximum(found[..., :2], boxes[:, :2]), np.minimum(found[..., 2:], boxes[:, 2:]))
    own = area(found[..., :2], found[..., 2:])
    return shared / np.where(crowd, own, own + area(boxes[:, :2], boxes[:, 2:]) - shared).clip(min=1e-12)
