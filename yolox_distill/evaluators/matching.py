"""Pairing detections with boxes at IoU 0.5 by COCO's rule, and lining a network's classes up with the data's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from yolox_distill.boxes import iou
from yolox_distill.data.classes import match_names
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


_CONFIDENT = 0.1
_MAJORITY = 0.6


def in_classes(table: Annotations, classes: Sequence[str]) -> Annotations:
    """The table with its labels matched to `classes` by name, and without the boxes of any other class."""
    labels = np.array(match_names(table.classes, classes), dtype=np.int32)[table.labels]
    kept = labels >= 0
    columns = {name: getattr(table, name)[kept] for name in ("boxes", "areas", "crowd", "difficult")}
    offsets = np.concatenate([[0], np.cumsum(kept)])[table.offsets]
    return replace(table, classes=tuple(classes), labels=labels[kept], offsets=offsets, **columns)


def apparent_class_rows(truth: Annotations, detections: NDArray[Any], teacher_classes: int) -> dict[int, int]:
    """The teacher's class for each class of the data whose boxes it finds and mostly calls one thing.

    Empty where two classes of the data get the same answer, since then no order explains it.
    """
    votes = np.zeros((len(truth.classes), teacher_classes))
    confident = detections[detections[:, 5] >= _CONFIDENT]
    for image in np.unique(confident[:, 0]).astype(int):
        found, rows = confident[confident[:, 0] == image], truth.rows(image)
        overlaps = iou(torch.tensor(truth.boxes[rows])[:, None], torch.tensor(found[:, 1:5]).float()).numpy()
        scores = (overlaps >= SAME_OBJECT) * found[:, 5]
        seen = scores.any(axis=1)
        np.add.at(votes, (truth.labels[rows][seen], found[scores.argmax(axis=1)[seen], 6].astype(int)), 1)
    boxes = np.bincount(truth.labels, minlength=len(votes))
    clear = (votes.max(axis=1) > _MAJORITY * votes.sum(axis=1)) & (votes.sum(axis=1) >= boxes / 4)
    rows_by_label = {int(label): int(votes[label].argmax()) for label in np.flatnonzero(clear)}
    return rows_by_label if len(set(rows_by_label.values())) == len(rows_by_label) else {}
