"""Running a detector over a split, and scoring it against the labels or against a teacher's detections."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.data.loading.loader import load_in_order
from yolox_distill.data.loading.source import PADDING, Image, Size, letterbox
from yolox_distill.data.table import Annotations
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.metrics import coco_scores, detection_cap, voc_scores
from yolox_distill.evaluators.scores import Scores
from yolox_distill.inference.detections import DetectionTable, Predict, detect_batch
from yolox_distill.precision import Precision
from yolox_distill.progress import track

ReadImage = Callable[[str, Size], Image]
REFERENCE_SCORE = 0.3
_THREADS = 4  # each holds one decoded image


class EvalBatch(NamedTuple):
    """Some images of a split, letterboxed. One that cannot be read is blank."""

    images: Tensor  # [images, height, width, 3] in uint8
    sizes: list[Size]  # of the originals
    faults: list[str]


@dataclass(frozen=True)
class Evaluator:
    """The images and labels of one split, with the settings by which a network is run and scored on them."""

    annotations: Annotations
    size: Size
    confidence: float = 0.01
    nms_iou: float = 0.65
    max_dets: int | None = None  # by default it follows the annotations
    batch_size: int = 8
    workers: int = 0
    metric: str = "coco"
    read: ReadImage = read_image
    labels: Sequence[int] | None = None  # the class of the annotations for each of the network's, or -1; else the same
    # For a network in training, whose lagging statistics may overflow at one validation and not at the next.
    may_overflow: bool = False
    tile: Size | None = None  # the network sees each image in tiles of this size

    def __getitem__(self, first: int) -> EvalBatch:
        """Returns the batch that starts at image `first`."""
        table = self.annotations
        rows = range(first, min(first + self.batch_size, len(table)))
        images = np.full((len(rows), *self.size, 3), PADDING, dtype=np.uint8)
        faults = []
        for image, row in zip(images, rows, strict=True):
            try:
                image[:] = letterbox(self.read(table.paths[row], table.size(row)), self.size)
            except UnreadableImage as error:
                faults.append(str(error))
        return EvalBatch(torch.from_numpy(images), list(map(table.size, rows)), faults)

    def check_images(self, world: World = ALONE) -> None:
        """Decodes every image, so that a damaged one stops a run before its first step and not at a validation."""

        def fault(row: int) -> str | None:
            try:
                self.read(self.annotations.paths[row], self.annotations.size(row))
            except UnreadableImage as error:
                return str(error)
            return None

        # A user's own reader need not be safe to call from several threads.
        with ThreadPoolExecutor(_THREADS if self.read is read_image else 1) as pool:
            faults = list(filter(None, pool.map(fault, range(len(self.annotations))[world.rank :: world.size])))
        self._refuse_unreadable(world.gather(faults))

    def on_some_images(self, count: int) -> "Evaluator":
        """Returns an evaluator of at most so many of the images, spread evenly."""
        return replace(self, annotations=self.annotations.spread(count), workers=0)

    def evaluate(self, predict: Predict, precision: Precision, world: World = ALONE) -> Scores:
        detections = self.detect(predict, precision, world)
        return world.gather(self.score(detections) if world.is_main else None)[0]  # type: ignore[return-value]

    def score(self, detections: DetectionTable) -> Scores:
        if self.metric == "coco":
            return coco_scores(self.annotations, detections, self.max_dets or detection_cap(self.annotations))
        return voc_scores(self.annotations, detections, eleven_points=self.metric == "voc07")

    def detect(self, predict: Predict, precision: Precision, world: World = ALONE) -> DetectionTable:
        """Returns the detections on every image, each image's best first. A network must be in eval mode.

        Ranks take whole batches in turn, so each image is seen once, in the batch one process would put it in.
        An image that cannot be read, or on which the network overflows, is an error: it would count as missed.
        """
        firsts = range(0, len(self.annotations), self.batch_size)[world.rank :: world.size]
        found, faults, overflows = [np.zeros((0, 7))], [], 0
        with closing(load_in_order(self, firsts, self.workers, precision.device.type == "cuda")) as batches:
            for first, batch in zip(track(firsts, "Scoring"), batches, strict=True):
                detected = detect_batch(
                    predict,
                    batch.images,
                    batch.sizes,
                    precision,
                    self.confidence,
                    self.nms_iou,
                    labels=self.labels,
                    tile=self.tile,
                )
                found += [np.insert(rows, 0, image, axis=1) for image, rows in enumerate(detected.rows, first)]
                faults += batch.faults
                overflows += detected.overflows
        shares = world.gather((np.concatenate(found), faults, overflows))
        self._refuse_unreadable([share[1] for share in shares])
        self._report_overflow(sum(share[2] for share in shares), precision)
        rows = np.concatenate([share[0] for share in shares])
        table = DetectionTable(rows[:, 0].astype(np.int64), rows[:, 1:5], rows[:, 5], rows[:, 6].astype(np.int64))
        return table[np.argsort(table.images, kind="stable")]

    def _refuse_unreadable(self, faults_by_rank: list[list[str]]) -> None:
        if faults := [fault for share in faults_by_rank for fault in share]:
            raise UnreadableImage(
                f"{len(faults)} of the {len(self.annotations)} images to score cannot be read, and no score is right "
                f"without them. The first: {faults[0]}"
            )

    def _report_overflow(self, images: int, precision: Precision) -> None:
        if not images:
            return
        fault = f"The network's output is not finite on {images} of {len(self.annotations)} images, in {precision.name}"
        if self.may_overflow:
            logger.warning(f"{fault}. This passes if its statistics only lag behind its weights, as early in a run.")
        elif precision.is_half:
            raise UserError(f"{fault}, so it cannot be scored. Leave --fp16 and --bf16 off.")
        else:
            raise UserError(
                f"{fault}, so it cannot be scored. Its weights or statistics have diverged: take another checkpoint. "
                "If it is a float16 ONNX file, export it without --fp16."
            )


def against_teacher(evaluator: Evaluator, teacher: Predict, precision: Precision, world: World = ALONE) -> Evaluator:
    """Returns an evaluator of the same images, whose truth is what the teacher is fairly sure of."""
    found = replace(evaluator, confidence=REFERENCE_SCORE).detect(teacher, precision, world)
    return replace(evaluator, annotations=evaluator.annotations.with_boxes(found.images, found.boxes, found.labels))
