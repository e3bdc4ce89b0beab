"""Lining a network's classes up with the data's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from yolox_distill.boxes import iou
from yolox_distill.data.classes import match_names
from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.matching import SAME_OBJECT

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
