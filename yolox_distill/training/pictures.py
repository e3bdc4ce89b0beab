"""Pictures of a run: what it is fed, and what student and teacher see."""

from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from yolox_distill.data.images import UnreadableImage
from yolox_distill.data.loading.source import Size
from yolox_distill.evaluators.evaluator import Evaluator, Predict
from yolox_distill.inference.drawing import draw_batch, draw_boxes, draw_detections, in_rows, save_picture, sheet
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.structures import Batch
from yolox_distill.training.compiling import eagerly

_COLUMNS, _ROWS = 4, 4  # of the batch; the validation sheet has as many rows
_SIDE = 384
_SHOWN_SCORE = 0.3
_SHOWN_DETECTIONS = 100


class Pictures:
    """Draws into `folder`, each picture over the last of its kind, and leaves torch's random state as it was.

    `teacher` predicts the student's classes, and runs under `precision`, at `teacher_size` if given. With `labelled`
    off, the evaluator's boxes are a model's, and are not shown as ground truth.
    """

    def __init__(
        self,
        folder: Path,
        evaluator: Evaluator,
        precision: Precision,
        teacher: Predict | None = None,
        *,
        labelled: bool = True,
        teacher_size: Size | None = None,
    ) -> None:
        self._folder, self._precision, self._teacher, self._labelled = folder, precision, teacher, labelled
        self._classes = evaluator.annotations.classes
        self._whole_split, self._teacher_size = evaluator, teacher_size

    def first_batch(self, batch: Batch) -> Path:
        cells = draw_batch(batch, self._classes, _SIDE, _COLUMNS * _ROWS)
        return self._save("first_batch", sheet(in_rows(cells, _COLUMNS)))

    def validation(self, network: Predict) -> Path | None:
        """Draws the validation sheet, if any of its images can be read. The network runs in float32, as when scored."""
        if not self._images:
            return None
        heading = "student" if self._teacher else "predictions"
        columns = self._fixed_columns | {heading: self._seen_by(network, Precision(self._precision.device))}
        return self._save("validation", sheet(list(zip(*columns.values(), strict=True)), list(columns)))

    @cached_property
    def _evaluator(self) -> Evaluator:
        """An evaluator of a few images from all over the split, with boxes where there are any. Each is read once."""
        table, read = self._whole_split.annotations, cache(self._whole_split.read)
        table = (table.select(np.unique(table.owners).tolist()) if len(table.boxes) else table).spread(_ROWS)
        readable = []
        for row in range(len(table)):
            try:
                read(table.paths[row], table.size(row))
                readable.append(row)
            except UnreadableImage:
                continue  # Scoring reports it.
        shown = replace(self._whole_split, annotations=table.select(readable), confidence=_SHOWN_SCORE)
        return replace(shown, workers=0, read=read, may_overflow=True)

    @cached_property
    def _images(self) -> list[np.ndarray]:
        table, read = self._evaluator.annotations, self._evaluator.read
        return [read(table.paths[row], table.size(row)) for row in range(len(table))]

    @cached_property
    def _fixed_columns(self) -> dict[str, list[Image.Image]]:
        table, columns = self._evaluator.annotations, {}
        if self._labelled and len(table.boxes):
            columns["ground truth"] = [
                draw_boxes(image, table.boxes[table.rows(row)], table.labels[table.rows(row)], self._classes, _SIDE)
                for row, image in enumerate(self._images)
            ]
        if self._teacher:
            columns["teacher"] = self._seen_by(self._teacher, self._precision, self._teacher_size)
        return columns

    def _seen_by(self, predict: Predict, precision: Precision, size: Size | None = None) -> list[Image.Image]:
        # Eagerly, or a compiled teacher would be compiled again for this batch's shape.
        with random_state_kept(precision.device), eagerly():
            detections = replace(self._evaluator, size=size or self._evaluator.size).detect(predict, precision)
        return [
            draw_detections(image, detections[detections.images == row][:_SHOWN_DETECTIONS], self._classes, _SIDE)
            for row, image in enumerate(self._images)
        ]

    def _save(self, name: str, picture: Image.Image) -> Path:
        file = self._folder / f"{name}.jpg"
        self._folder.mkdir(exist_ok=True)
        save_picture(picture, file, quality=85)
        return file
