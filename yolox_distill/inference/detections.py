"""The one path from letterboxed images, through the network and NMS, to boxes in the images' own pixels.

Thresholding and NMS run in float32 or better under every precision.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import batched_nms

from yolox_distill.data.loading.source import Size, fit_scale, fitted_size
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.tiles import Tiling
from yolox_distill.precision import Precision, float32_region
from yolox_distill.structures import Predictions, network_input

# Maps what `network_input` makes to a network's predictions, or straight to candidates.
Predict = Callable[[Tensor], Predictions | Tensor]
NO_ROWS = np.zeros(0, dtype=np.int64)
_TILES_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class DetectionTable:
    """The detections on a whole split, one a row. Indexing it with a mask, a slice or indices selects rows."""

    images: NDArray[np.int64]  # [n]: the image's index in the split
    boxes: NDArray[np.float64]  # [n, 4]: x1, y1, x2, y2 in that image's own pixels
    scores: NDArray[np.float64]  # [n]
    labels: NDArray[np.int64]  # [n]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "DetectionTable":
        return DetectionTable(self.images[rows], self.boxes[rows], self.scores[rows], self.labels[rows])

    def by_image(self) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Returns each image that has detections, with their rows, best first."""
        return grouped(self.images, self.scores)


def grouped(keys: NDArray[Any], scores: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Returns each key that occurs, with its rows from the highest score down. Equal scores keep their order."""
    order = np.lexsort((-scores, keys))
    present, starts = np.unique(keys[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts[1:]), strict=False)


class BatchDetections(NamedTuple):
    """What was detected in one batch."""

    rows: list[NDArray[np.float64]]  # for each image, [n, 6], best first: corners in its own pixels, score and class
    overflows: int  # the images with a score that is not finite, or with such a box whose score counts
    network_seconds: float  # the time spent before NMS


@torch.no_grad()
def detect_batch(
    predict: Predict,
    images: Tensor,
    sizes: Sequence[Size],
    precision: Precision,
    confidence: float,
    nms_iou: float,
    class_agnostic: bool = False,
    labels: Sequence[int] | None = None,
    tile: Size | None = None,
) -> BatchDetections:
    """Runs the network and NMS on a batch, and scales the boxes back to each image's own pixels.

    Args:
        images: What `letterbox` makes, stacked to [images, height, width, 3].
        sizes: Each image's height and width before that.
        labels: The class to report for each of the network's, or -1 to drop it.
        tile: The network sees each image in overlapping tiles of this size.
    """
    bounds, seconds = (images.shape[1], images.shape[2]), []

    def detect(inputs: Tensor) -> tuple[list[Tensor], int]:
        start = time.perf_counter()
        output = _candidates_in(inputs, predict, precision, confidence)
        overflows = _overflows(output, confidence)  # which waits for a GPU
        seconds.append(time.perf_counter() - start)
        # Classes are mapped before NMS, so that merged ones suppress each other.
        mapped = output if labels is None else _relabelled(output, labels)
        kept = select_detections(mapped, confidence, nms_iou, class_agnostic)
        return [rows.cpu() for rows in kept], overflows

    def detect_in_tiles(image: Tensor, tiling: Tiling) -> tuple[Tensor, bool]:
        parts = [detect(tiles) for tiles in tiling.cut(image).split(_TILES_AT_ONCE)]
        merged = tiling.merged([rows for kept, _ in parts for rows in kept], class_agnostic)
        return select_detections(merged[None], confidence, nms_iou, class_agnostic)[0], any(bad for _, bad in parts)

    if tile is None:
        kept, overflows = detect(images)
    else:
        tilings = (Tiling.covering(fitted_size(size, bounds), tile) for size in sizes)
        results = list(map(detect_in_tiles, images, tilings))
        kept, overflows = [rows for rows, _ in results], sum(overflowed for _, overflowed in results)
    found = [rows.numpy().astype(np.float64) for rows in kept]
    for rows, size in zip(found, sizes, strict=True):
        rows[:, :4] /= fit_scale(size, bounds)
    return BatchDetections(found, overflows, sum(seconds))


def _candidates_in(images: Tensor, predict: Predict, precision: Precision, confidence: float) -> Tensor:
    if isinstance(predict, ExportedModel):
        return predict.likely_candidates(images, confidence)
    with precision.autocast():
        return candidates(predict(network_input(images.to(precision.device, non_blocking=True))))


def _relabelled(output: Tensor, labels: Sequence[int]) -> Tensor:
    new = output.new_tensor(labels)[output[..., 5].long()]
    return torch.cat([output[..., :4], torch.stack([output[..., 4].where(new >= 0, -1.0), new], dim=2)], dim=2)


def _overflows(output: Tensor, confidence: float) -> int:
    """Returns the number of images with a score that is not finite, or with such a box whose score counts."""
    if _is_finite(output):
        return 0
    scores = output[..., 4]
    return int((~scores.isfinite() | ((scores >= confidence) & ~output[..., :4].isfinite().all(dim=2))).any(1).sum())


def _is_finite(values: Tensor) -> bool:
    """Returns whether the sum is finite, and so each value. That is several times quicker than asking of each."""
    return math.isfinite(values.sum())


def candidates(output: Predictions | Tensor) -> Tensor:
    """Returns each anchor with its best class, as [images, anchors, 6]: corners in input pixels, score and class."""
    if isinstance(output, Tensor):
        return output
    with float32_region():
        best_logits, labels = output.classes.max(dim=2)
        scores = output.objectness.float().sigmoid() * best_logits.float().sigmoid()
        # The sigmoid would hide an overflow.
        scores = scores.where(output.objectness.isfinite(), torch.nan)
        return torch.cat([output.boxes(), scores[..., None], labels[..., None].float()], dim=2)


def select_detections(output: Tensor, confidence: float, nms_iou: float, class_agnostic: bool) -> list[Tensor]:
    """Returns each image's candidates that pass the score threshold and NMS, best first."""
    detections = []
    for image in output:
        rows = image[image[:, 4] >= confidence]
        rows = rows if _is_finite(rows) else rows[rows.isfinite().all(dim=1)]
        groups = torch.zeros_like(rows[:, 5]) if class_agnostic else rows[:, 5]
        # batched_nms parts the classes by shifting their boxes, which one huge box would round away.
        detections.append(rows[batched_nms(rows[:, :4].double(), rows[:, 4].double(), groups, nms_iou)])
    return detections
