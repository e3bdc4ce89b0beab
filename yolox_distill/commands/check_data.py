"""Checking a dataset without training: its report, and two sheets to look at."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from yolox_distill.atomic import output_folder
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.images import UnreadableImage, read_image, why_one_colour
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.data.splitting.partition import find_leaks
from yolox_distill.data.table import Annotations, boxes_per_class
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inference.drawing import (
    check_picture_output,
    draw_batch,
    draw_boxes,
    in_rows,
    picture_mark,
    save_picture,
    sheet,
)
from yolox_distill.inputs.datasets import LOADER_HOOKS, augmentation, open_data
from yolox_distill.text import one_line

_COLUMNS, _ROWS = 4, 3
_SIDE = 400
_EXAMPLES = 10
_FEW_BOXES = 10
_THREADS = 4  # each holds one decoded image


@dataclass(frozen=True)
class DataReport:
    """What `check-data` finds in a dataset."""

    dataset: Dataset
    unreadable: dict[str, str]  # the message, by path
    duplicates: list[dict[str, str]]  # paths of the same picture, under "train" and under "val" or "test"
    one_colour: dict[str, str]  # the likely cause, by path
    rare_classes: dict[str, int]  # the boxes to learn from, by class

    def text(self) -> str:
        """The dataset's summary, and what decoding found."""
        pairs = [" = ".join(pair.values()) for pair in self.duplicates]
        lines = [
            *_listed("Images that cannot be decoded", list(self.unreadable.values())),
            *_listed("Images of train that training leaves out, being copies of val or test images", pairs),
        ]
        if self.one_colour:
            causes = [f"{path}: {cause}" for path, cause in self.one_colour.items()]
            lines += _listed("Warning: images that decode to nearly one colour", causes)
        if self.rare_classes:
            lines += _listed(
                "Warning: classes with almost no boxes to learn from",
                [f"{name}: {count}" for name, count in self.rare_classes.items()],
            )
            lines.append("  Label more of them, or merge or drop them with the setting class_map.")
        return "\n".join([self.dataset.summary(), *map(one_line, lines)])

    def to_json(self) -> dict[str, Any]:
        """Plain types, ready for `json.dump`."""
        return {
            "format": self.dataset.format,
            "root": str(self.dataset.root),
            "classes": list(self.dataset.classes),
            "splits": {split: _counts(table) for split, table in self.dataset.tables().items()},
            "notes": [{"scope": scope, **asdict(note)} for scope, note in self.dataset.notes()],
            "unreadable": list(self.unreadable),
            "duplicates": self.duplicates,
            "one_colour": self.one_colour,
            "rare_classes": self.rare_classes,
        }


def check_data(
    config: RunConfig, folder: Path | None = None, *, overwrite: bool = False
) -> tuple[DataReport, list[Path]]:
    """Checks the Exp's dataset, and returns the report and the files of the two sheets, drawn into `folder`."""
    if config.has_own(*LOADER_HOOKS):
        raise UserError("check-data does not run YOLOX's loader hooks. Give it the dataset's path, without -f.")
    dataset, config = open_data(config, training=True)
    default = Path(config.output_dir).expanduser() / "check_data"
    with output_folder(_outside(dataset.root, folder, default), default, overwrite) as folder:
        files = [folder / "labelled.jpg", folder / "augmented.jpg"]
        for file in files:
            check_picture_output(file, "check-data", overwrite)
        report = check_dataset(dataset)
        tables = list(dataset.tables().values())
        rows = [row for table in tables for row in _labelled_rows(table, max(_ROWS // len(tables), 1))]
        pictures = [sheet(rows), sheet(_augmented_rows(tables[0], config))]
        folder.mkdir(parents=True, exist_ok=True)
        for file, picture in zip(files, pictures, strict=True):
            save_picture(picture, file, quality=90, exif=picture_mark("check-data"))
    return report, files


def check_dataset(dataset: Dataset) -> DataReport:
    """Decodes every image, and finds the copies of val and test images that training would leave out."""
    tables = dataset.tables()
    report = DataReport(dataset, {}, [], {}, _rare_classes(tables["train"]) if "train" in tables else {})
    with ThreadPoolExecutor(_THREADS) as pool:
        for table in tables.values():
            for path, (is_readable, fault) in zip(table.paths, pool.map(_decoded, table.paths), strict=True):
                if fault:
                    (report.one_colour if is_readable else report.unreadable)[path] = fault
    if "train" in tables and len(tables) > 1:
        scored = {split: dataset.images_of(table) for split, table in tables.items()}
        for row, split, path in find_leaks(scored.pop("train"), scored):
            report.duplicates.append({"train": tables["train"].paths[row], split: path})
    return report


def _decoded(path: str) -> tuple[bool, str | None]:
    """Returns whether the image can be decoded, and what is wrong with it."""
    try:
        return True, why_one_colour(path, read_image(path))
    except UnreadableImage as error:
        return False, str(error)


def _rare_classes(train: Annotations) -> dict[str, int]:
    """The classes with a handful of boxes, where another has at least three times as many."""
    counts = np.bincount(train.labels[train.learnt], minlength=len(train.classes)).tolist()
    bound = min(_FEW_BOXES - 1, max(counts) / 3)
    return {name: count for name, count in zip(train.classes, counts, strict=True) if count <= bound}


def _counts(table: Annotations) -> dict[str, Any]:
    by_class = dict(zip(table.classes, boxes_per_class(table), strict=True))
    counts = {"images": len(table), "boxes": sum(by_class.values()), "ignore_regions": int(table.ignore_regions.sum())}
    return {**counts, "boxes_per_class": by_class}


def _listed(title: str, findings: list[str]) -> list[str]:
    rest = [f"  and {len(findings) - _EXAMPLES:,} more"] if len(findings) > _EXAMPLES else []
    return [f"{title}: {len(findings):,}", *(f"  {finding}" for finding in findings[:_EXAMPLES]), *rest]


def _outside(root: Path, named: Path | None, default: Path) -> Path | None:
    """Returns `named`, or a temporary folder where the default one would lie inside the dataset."""
    if not (named or default).resolve().is_relative_to(root.resolve()):
        return named
    if named:
        raise UserError(
            f"--output {named} is inside the dataset, where the sheets would pass for images. Name another."
        )
    return Path(tempfile.mkdtemp(prefix="check_data_"))


def _labelled_rows(table: Annotations, count: int) -> list[list[Image.Image]]:
    """Images from all over the split, in full rows of the sheet."""
    table, pictures = table.spread(count * _COLUMNS), []
    for image in range(len(table)):
        rows = table.rows(image)
        with suppress(UnreadableImage):  # the report lists it
            pixels = read_image(table.paths[image], table.size(image))
            pictures.append(draw_boxes(pixels, table.boxes[rows], table.labels[rows], table.classes, _SIDE))
    return in_rows(pictures or [Image.new("RGB", (_SIDE, _SIDE), "white")], _COLUMNS)


def _augmented_rows(table: Annotations, config: RunConfig) -> list[list[Image.Image]]:
    """A batch a row. The last is one of the closing phase, without mosaic."""
    augmenter = Augmenter(ImageSource(table, config.input_size), augmentation(config))
    batches = TrainBatches(augmenter, _COLUMNS, config.seed or 0, (config.input_size,), mosaic_steps=_ROWS - 1)
    return [draw_batch(batches[step][0], table.classes, _SIDE) for step in range(_ROWS)]
