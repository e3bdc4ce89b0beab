"""Checking a dataset without training: its report, and two sheets to look at."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from yolox_distill.assembly import parts
from yolox_distill.assembly.datasets import find_data, overrides_loader_hooks
from yolox_distill.data.check import DataReport, check_dataset
from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.source import ImageSource, Sample
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.inference.drawing import draw_boxes, sheet
from yolox_distill.text import printable

_COLUMNS, _ROWS = 4, 3
_SIDE = 400


def check_data(exp: Exp, folder: Path | None = None) -> tuple[DataReport, list[Path]]:
    """The report, and the files of the sheets."""
    exp = checked_copy(exp)
    if overrides_loader_hooks(exp, training=True):
        raise UserError("check-data does not run YOLOX's loader hooks. Give it the dataset's path, without -f.")
    dataset = find_data(exp, training=True)
    folder = _outside(dataset.root, folder, Path(exp.output_dir).expanduser() / "check_data")
    report = check_dataset(dataset)
    tables = list(dataset.tables().values())
    rows = [row for table in tables for row in _labelled_rows(table, max(_ROWS // len(tables), 1))]
    sheets = {folder / "labelled.jpg": sheet(rows), folder / "augmented.jpg": sheet(_augmented_rows(tables[0], exp))}
    folder.mkdir(parents=True, exist_ok=True)
    for file, picture in sheets.items():
        picture.save(file, quality=90)
    return report, list(sheets)


def _outside(root: Path, named: Path | None, default: Path) -> Path:
    folder = named or default
    if not folder.resolve().is_relative_to(root.resolve()):
        return folder
    if named:
        raise UserError(
            f"--output {named} is inside the dataset, where the sheets would pass for images. Name another."
        )
    return Path(tempfile.mkdtemp(prefix="check_data_"))


def _labelled_rows(table: Annotations, count: int) -> list[list[Image.Image]]:
    """Images from all over the split, in full rows of the sheet."""
    pictures = []
    for image in np.unique(np.linspace(0, len(table) - 1, count * _COLUMNS).round().astype(int)).tolist():
        rows = table.rows(image)
        with suppress(UnreadableImage):  # the report lists it
            pixels = read_image(table.paths[image], table.size(image))
            pictures.append(_drawn(Sample(pixels, table.boxes[rows], table.labels[rows]), table.classes))
    pictures = pictures or [Image.new("RGB", (_SIDE, _SIDE), "white")]
    return [pictures[first : first + _COLUMNS] for first in range(0, len(pictures), _COLUMNS)]


def _augmented_rows(table: Annotations, exp: Exp) -> list[list[Image.Image]]:
    """A batch a row. The last is one of the closing phase, without mosaic."""
    augmenter = Augmenter(ImageSource(table, exp.input_size), parts.augmentation(exp))
    batches = TrainBatches(augmenter, _COLUMNS, exp.seed or 0, (exp.input_size,), mosaic_steps=_ROWS - 1)
    rows = []
    for step in range(_ROWS):
        samples = zip(*(tensor.numpy() for tensor in batches[step][0].tensors()), strict=True)
        rows.append(
            [
                _drawn(Sample(image, boxes[valid], labels[valid]), table.classes)
                for image, boxes, labels, valid in samples
            ]
        )
    return rows


def _drawn(sample: Sample, classes: Sequence[str]) -> Image.Image:
    labels = sample.labels.tolist()
    return draw_boxes(sample.image, sample.boxes, labels, [printable(classes[label]) for label in labels], _SIDE)
