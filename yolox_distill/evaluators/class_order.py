"""Finding which of a teacher's nameless classes stands for which class of the data."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from yolox_distill.boxes import iou
from yolox_distill.data.table import Annotations

_SAME_OBJECT = 0.5
_CONFIDENT = 0.1
_MAJORITY = 0.6


def apparent_class_rows(truth: Annotations, detections: NDArray[Any], teacher_classes: int) -> dict[int, int]:
    """The teacher's class for each class of the data whose boxes it finds and mostly calls one thing.

    Empty where two classes of the data get the same answer, since then no order explains it.
    """
    votes = np.zeros((len(truth.classes), teacher_classes))
    confident = detections[detections[:, 5] >= _CONFIDENT]
    for image in np.unique(confident[:, 0]).astype(int):
        found, rows = confident[confident[:, 0] == image], truth.rows(image)
        overlaps = iou(torch.tensor(truth.boxes[rows])[:, None], torch.tensor(found[:, 1:5]).float()).numpy()
        scores = (overlaps >= _SAME_OBJECT) * found[:, 5]
        seen = scores.any(axis=1)
        np.add.at(votes, (truth.labels[rows][seen], found[scores.argmax(axis=1)[seen], 6].astype(int)), 1)
    boxes = np.bincount(truth.labels, minlength=len(votes))
    clear = (votes.max(axis=1) > _MAJORITY * votes.sum(axis=1)) & (votes.sum(axis=1) >= boxes / 4)
    rows_by_label = {int(label): int(votes[label].argmax()) for label in np.flatnonzero(clear)}
    return rows_by_label if len(set(rows_by_label.values())) == len(rows_by_label) else {}
