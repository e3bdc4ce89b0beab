"""Pairing detections with boxes at IoU 0.5 by COCO's rule, and lining a network's classes up with the data's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.classes import match_names
from yolox_distill.data.table import Annotations
from yolox_distill.inference.detections import DetectionTable

SAME_OBJECT = 0.5
UNMATCHED, IGNORED = -1, -2
CONFIDENT = 0.1


def match(truth: Annotations, detections: DetectionTable) -> NDArray[np.int64]:
    """Each detection's row in `truth`. One that finds only a crowd or a difficult box is IGNORED."""
    return _match(truth, detections, np.ones(len(truth.boxes), dtype=bool), same_class=True)


def confusions(truth: Annotations, detections: DetectionTable) -> Counter[tuple[int, int]]:
    """The counts by true and detected class. One more class stands for no object, and for a miss.

    Only what `match` leaves over is paired across classes, so the pairs of equal classes are exactly its hits.
    """
    rows = match(truth, detections)
    free = ~(truth.crowd | truth.difficult)
    free[rows[rows >= 0]] = False
    left = rows == UNMATCHED
    rows[left] = _match(truth, detections[left], free, same_class=False)
    free[rows[rows >= 0]] = False

    none, counted = len(truth.classes), rows != IGNORED
    true_labels = np.append(truth.labels, none)[rows[counted]]  # UNMATCHED picks the last
    counts = Counter(zip(true_labels.tolist(), detections.labels[counted].tolist(), strict=True))
    counts.update((label, none) for label in truth.labels[free].tolist())
    return counts


def _match(truth: Annotations, detections: DetectionTable, free: NDArray[Any], same_class: bool) -> NDArray[np.int64]:
    matched, free = np.full(len(detections), UNMATCHED, dtype=np.int64), free.copy()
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
            matched[found[index]] = IGNORED if ignored[best] else rows.start + best
            free[rows.start + best] = crowd[best]  # a crowd takes any number
    return matched


def box_overlaps(found: NDArray[Any], boxes: NDArray[Any], crowd: Any = False, border: int = 0) -> NDArray[Any]:
    """The IoU of each detection with each box, or for a crowd the share of the detection that lies inside it.

    `border` is added to every side's length.
    """

    def area(low: NDArray[Any], high: NDArray[Any]) -> NDArray[Any]:
        return (high - low + border).clip(min=0).prod(axis=-1)

    found, boxes = found[:, None], boxes.astype(np.float64)
    shared = area(np.maximum(found[..., :2], boxes[:, :2]), np.minimum(found[..., 2:], boxes[:, 2:]))
    own = area(found[..., :2], found[..., 2:])
    return shared / np.where(crowd, own, own + area(boxes[:, :2], boxes[:, 2:]) - shared).clip(min=1e-12)


def in_classes(table: Annotations, classes: Sequence[str]) -> Annotations:
    """The table with its labels matched to `classes` by name, and without the boxes of any other class."""
    labels = np.array(match_names(table.classes, classes), dtype=np.int32)[table.labels]
    return replace(table, classes=tuple(classes), labels=labels).keeping(labels >= 0)


def class_votes(truth: Annotations, detections: DetectionTable, network_classes: int) -> NDArray[np.float64]:
    """Returns how many boxes of each class of the data a network finds under each of its own: [data's, network's]."""
    votes = np.zeros((len(truth.classes), network_classes))
    confident = detections[detections.scores >= CONFIDENT]
    for image, found in confident.by_image():
        rows = truth.rows(image)
        close = box_overlaps(confident.boxes[found], truth.boxes[rows]) >= SAME_OBJECT
        seen, surest = close.any(axis=0), found[close.argmax(axis=0)]
        np.add.at(votes, (truth.labels[rows][seen], confident.labels[surest[seen]]), 1)
    return votes
