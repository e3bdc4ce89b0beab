"""Pascal VOC scoring (Everingham et al. 2010), at each of COCO's ten IoU thresholds as YOLOX reports it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.matching import box_overlaps
from yolox_distill.evaluators.scores import Scores
from yolox_distill.inference.detections import NO_ROWS, DetectionTable, grouped

_THRESHOLDS = np.arange(10, 20) / 20
_AT_50, _AT_75 = 0, 5


def voc_scores(truth: Annotations, detections: DetectionTable, *, eleven_points: bool) -> Scores:
    """AP, AP50 and AP75 by VOC's rule. AP50 is VOC's own mAP; 2007's is read at eleven recalls."""
    nearest, overlap = _nearest_boxes(truth, detections)
    ignored = truth.difficult | truth.crowd
    counts = np.bincount(truth.labels[~ignored], minlength=len(truth.classes))
    curves, rows_by_label = {}, dict(grouped(detections.labels, detections.scores))
    for label in np.flatnonzero(counts).tolist():
        own = rows_by_label.get(label, NO_ROWS)
        outcomes = (_hits(nearest[own], overlap[own] >= threshold, ignored) for threshold in _THRESHOLDS)
        curves[truth.classes[label]] = [_average_precision(hits, counts[label], eleven_points) for hits in outcomes]

    def figures(rows: list[list[float]]) -> dict[str, float | None]:
        columns: dict[str, Any] = {"AP": slice(None), "AP50": _AT_50, "AP75": _AT_75}
        return {name: float(np.array(rows)[:, at].mean()) if rows else None for name, at in columns.items()}

    per_class = {name: figures([curves[name]] if name in curves else []) for name in truth.classes}
    return Scores(figures(list(curves.values())), per_class)


def _nearest_boxes(truth: Annotations, detections: DetectionTable) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each detection, the row of its class that it overlaps most, and that IoU."""
    nearest, overlap = np.zeros(len(detections), dtype=np.int64), np.zeros(len(detections))
    for image, found in detections.by_image():
        rows = truth.rows(image)
        if rows.start < rows.stop:
            # VOC's corners are pixels that belong to the box, so each side is one longer than their distance.
            ious = box_overlaps(detections.boxes[found], truth.boxes[rows], border=1)
            ious *= detections.labels[found, None] == truth.labels[rows]
            nearest[found], overlap[found] = rows.start + ious.argmax(axis=1), ious.max(axis=1)
    return nearest, overlap


def _hits(nearest: NDArray[Any], close: NDArray[Any], ignored: NDArray[Any]) -> NDArray[Any]:
    """Whether each detection, best first, is the first on its box. Those on an ignored box are left out."""
    hits = np.zeros(len(close), dtype=bool)
    hits[np.flatnonzero(close)[np.unique(nearest[close], return_index=True)[1]]] = True
    return hits[~(close & ignored[nearest])]


def _average_precision(hits: NDArray[Any], boxes: int, eleven_points: bool) -> float:
    found = np.cumsum(hits)
    best_from_here = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    if not eleven_points:
        return float(best_from_here[hits].sum() / boxes)
    # In whole numbers, since 3 × 0.1 is above a recall of 3 in 10.
    reached = np.searchsorted(10 * found, boxes * np.arange(11))
    return float(np.append(best_from_here, 0.0)[reached].mean())
