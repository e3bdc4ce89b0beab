"""Detections, and how they are chosen: thresholding and NMS, in float32 under every precision."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import batched_nms

from yolox_distill.atomic import write_whole
from yolox_distill.data.images import DECODED_SUFFIXES
from yolox_distill.errors import UserError
from yolox_distill.precision import float32_region
from yolox_distill.structures import Predictions

if TYPE_CHECKING:
    from PIL.Image import Image

    from yolox_distill.inference.detector import ImageLike

# Maps what `network_input` makes to a network's predictions, or straight to candidates.
Predict = Callable[[Tensor], Predictions | Tensor]
NO_ROWS = np.zeros(0, dtype=np.int64)


class Detection(NamedTuple):
    """One object, in plain Python values."""

    box: tuple[float, float, float, float]
    score: float
    label: int
    name: str


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, best first. An index gives one `Detection`; a slice, a mask or indices give several."""

    boxes: NDArray[np.float32]  # [n, 4]: x1, y1, x2, y2 in the upright image's own pixels, clipped to it
    scores: NDArray[np.float32]  # [n]
    labels: NDArray[np.int64]  # [n]: indices into `Detector.classes`
    names: tuple[str, ...]  # [n]: each object's class

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int | np.integer[Any]) -> Detection: ...

    @overload
    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> "Detections": ...

    def __getitem__(self, rows: Any) -> "Detection | Detections":
        if isinstance(rows, Integral):
            row = int(rows)
            return Detection(
                tuple(self.boxes[row].tolist()), float(self.scores[row]), int(self.labels[row]), self.names[row]
            )
        kept = np.arange(len(self))[rows]
        return Detections(
            self.boxes[kept], self.scores[kept], self.labels[kept], tuple(self.names[row] for row in kept)
        )

    def draw(self, image: "ImageLike", *, rgb: bool = False) -> "Image":
        """Returns a PIL picture of the boxes on the `image` that they were found in, which a notebook shows.

        Args:
            image, rgb: As they were passed to the detector.
        """
        # Both import this module.
        from yolox_distill.inference.detector import to_bgr
        from yolox_distill.inference.drawing import draw_detections

        return draw_detections(to_bgr(image, rgb=rgb), self, {one.label: one.name for one in self})

    def save(self, path: str | os.PathLike[str], image: "ImageLike | None" = None, *, rgb: bool = False) -> None:
        """Writes a .json file with each `Detection`, or a picture as from `draw`. An existing file is replaced.

        Args:
            path: The file. Its ending chooses the format.
            image, rgb: For a picture, as they were passed to the detector.
        """
        from yolox_distill.inference.drawing import save_picture

        file = Path(path).expanduser()
        if file.suffix.lower() == ".json":
            write_whole(file, json.dumps([one._asdict() for one in self], ensure_ascii=False).encode())
        elif file.suffix.lower() not in DECODED_SUFFIXES:
            raise UserError(f"The ending of {file} chooses the format. Use .json, or a picture's such as .jpg or .png.")
        elif image is None:
            raise UserError(f"A picture needs the image that the boxes were found in: save({file.name!r}, image).")
        elif isinstance(image, str | os.PathLike) and file.resolve() == Path(image).expanduser().resolve():
            raise UserError(f"{file} is the image itself. Give the picture another name.")
        else:
            save_picture(self.draw(image, rgb=rgb), file)


def inside_image(
    boxes: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any], size: Sequence[int], classes: Sequence[str]
) -> Detections:
    """The detections clipped to an image of this height and width, without those of which nothing is left."""
    boxes = boxes.clip(0, [size[1], size[0]] * 2).astype(np.float32)
    kept = (labels >= 0) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    labels = labels[kept].astype(np.int64)
    return Detections(boxes[kept], scores[kept], labels, tuple(classes[label] for label in labels))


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
        """Each image that has detections, and their rows, best first."""
        return grouped(self.images, self.scores)


def grouped(keys: NDArray[Any], scores: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each key that occurs, and its rows from the highest score down. Equal scores keep their order."""
    order = np.lexsort((-scores, keys))
    present, starts = np.unique(keys[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts[1:]), strict=False)


def candidates(output: Predictions | Tensor) -> Tensor:
    """Each anchor's best class as [images, anchors, 6]: corners in input pixels, score and class."""
    if isinstance(output, Tensor):
        return output
    with float32_region():
        best_logits, labels = output.classes.max(dim=2)
        scores = output.objectness.float().sigmoid() * best_logits.float().sigmoid()
        # The sigmoid would hide an overflow.
        scores = scores.where(output.objectness.isfinite(), torch.nan)
        return torch.cat([output.boxes(), scores[..., None], labels[..., None].float()], dim=2)


def select_detections(
    output: Predictions | Tensor, confidence: float, nms_iou: float, class_agnostic: bool = False
) -> list[Tensor]:
    """Each image's detections, best first, as [n, 6] like its candidates."""
    detections = []
    for image in candidates(output):
        rows = image[(image[:, 4] >= confidence) & image.isfinite().all(dim=1)]
        groups = torch.zeros_like(rows[:, 5]) if class_agnostic else rows[:, 5]
        # batched_nms parts the classes by shifting their boxes, which one huge box would round away.
        detections.append(rows[batched_nms(rows[:, :4].double(), rows[:, 4].double(), groups, nms_iou)])
    return detections
