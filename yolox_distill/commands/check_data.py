"""Checking a dataset without training: its report, and three sheets to look at."""

import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from yolox_distill.atomic import output_folder
from yolox_distill.commands.new import starter_config, starter_sizes
from yolox_distill.data.box_sizes import box_sides, needed_size, sides_by_class, too_small, too_small_warning
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.images import UnreadableImage, read_image, why_one_colour
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.source import ImageSource, Size, fitted_size, resized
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
from yolox_distill.progress import track
from yolox_distill.text import listed, one_line
from yolox_distill.text import table as columns

_COLUMNS, _ROWS = 4, 3
_SIDE = 400
_CLOSE_UP_SIDE, _CLOSE_UP_ROWS = 200, 4
_SURROUNDINGS = 3  # a close-up's side, in sides of its box
_LISTED_CLASSES = 20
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
    input_size: Size  # at which the boxes' sizes are judged

    def text(self) -> str:
        """The dataset's summary, the sizes of its images and boxes, and what decoding found."""
        pairs = [" = ".join(pair.values()) for pair in self.duplicates]
        lines = [
            *_size_lines(_first_table(self.dataset), self.input_size),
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
        train = _first_table(self.dataset)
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
            "input_size": self.input_size,
            "needed_size": needed_size(train),
            "too_small": [asdict(one) for one in too_small(train, self.input_size)],
        }


def check_data(
    source: RunConfig | Path, folder: Path | None = None, *, overwrite: bool = False
) -> tuple[DataReport, list[Path]]:
    """Checks a dataset, and returns the report and the files of the sheets, drawn into `folder`.

    `source` is an Exp's configuration, or the dataset's path, which stands for the Exp that `new` writes for it.
    """
    config = starter_config(source) if isinstance(source, Path) else source
    if config.has_own(*LOADER_HOOKS):
        raise UserError("check-data does not run YOLOX's loader hooks. Give it the dataset's path, without -f.")
    dataset, config = open_data(config, training=True)
    default = Path(config.output_dir).expanduser() / "check_data"
    with output_folder(_outside(dataset.root, folder, default), default, overwrite) as folder:
        train = _first_table(dataset)
        if isinstance(source, Path):
            config = config.replaced(test_size=None, **starter_sizes(train))
        files = [folder / "labelled.jpg", folder / "augmented.jpg"]
        files += [folder / "smallest.jpg"] if train.learnt.any() else []
        for file in files:
            check_picture_output(file, "check-data", overwrite)
        report = check_dataset(dataset, config.eval_size)
        tables = list(dataset.tables().values())
        rows = [row for table in tables for row in _labelled_rows(table, max(_ROWS // len(tables), 1))]
        pictures = [sheet(rows), sheet(_augmented_rows(train, config))]
        pictures += [_smallest_sheet(train, config.eval_size) for _ in files[2:]]
        folder.mkdir(parents=True, exist_ok=True)
        for file, picture in zip(files, pictures, strict=True):
            save_picture(picture, file, quality=90, exif=picture_mark("check-data"))
    return report, files


def check_dataset(dataset: Dataset, input_size: Size | None = None) -> DataReport:
    """Decodes every image, and finds the copies of val and test images that training would leave out."""
    tables = dataset.tables()
    rare = _rare_classes(tables["train"]) if "train" in tables else {}
    report = DataReport(dataset, {}, [], {}, rare, input_size or needed_size(_first_table(dataset)))
    with ThreadPoolExecutor(_THREADS) as pool:
        for split, table in tables.items():
            decoded = track(pool.map(_decoded, table.paths), f"Decoding {split}", len(table))
            for path, (is_readable, fault) in zip(table.paths, decoded, strict=True):
                if fault:
                    (report.one_colour if is_readable else report.unreadable)[path] = fault
    if "train" in tables and len(tables) > 1:
        scored = {split: dataset.images_of(table) for split, table in tables.items()}
        for row, split, path in find_leaks(scored.pop("train"), scored):
            report.duplicates.append({"train": tables["train"].paths[row], split: path})
    return report


def _first_table(dataset: Dataset) -> Annotations:
    """Returns the train split, or the first other where there is none."""
    return next(iter(dataset.tables().values()))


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
    sizes = {"{}x{}".format(*size): count for size, count in _image_sizes(table)}
    sides = {name: _quantiles(own) for name, own in sides_by_class(table).items()}
    return {**counts, "boxes_per_class": by_class, "image_sizes": sizes, "box_sides": sides}


def _image_sizes(table: Annotations) -> list[tuple[Size, int]]:
    return Counter((height, width) for height, width in table.sizes.tolist()).most_common()


def _quantiles(sides: np.ndarray) -> dict[str, float]:
    return dict(zip(("p10", "median", "p90"), np.quantile(sides, (0.1, 0.5, 0.9)).round(1).tolist(), strict=True))


def _size_lines(train: Annotations, size: Size) -> list[str]:
    """Returns the lines on the sizes of the images, and of each class's boxes, from the smallest class up."""
    images = ["{}x{} ({:,})".format(*own, count) for own, count in _image_sizes(train)]
    lines = ["", f"Image sizes, as height x width: {listed(images, 4)}"]
    in_image = sides_by_class(train)
    in_input = {name: float(np.median(sides)) for name, sides in sides_by_class(train, size).items()}
    if not in_input:
        return lines
    names = sorted(in_input, key=in_input.__getitem__)
    rows = [
        [name, *(f"{side:.0f}" for side in (*_quantiles(in_image[name]).values(), in_input[name]))]
        for name in names[:_LISTED_CLASSES]
    ]
    header = ["box sides in px", "smallest 10%", "median", "largest 10%", "median at {}x{}".format(*size)]
    lines += columns(header, rows).split("\n")
    if len(names) > _LISTED_CLASSES:
        lines.append(f"and {len(names) - _LISTED_CLASSES:,} classes with larger boxes")
    lines.append("The input size that suits these images and boxes is {}x{}.".format(*needed_size(train)))
    return [*lines, f"Warning: {warning}"] if (warning := too_small_warning(train, size)) else lines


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
    augmenter = Augmenter(ImageSource(table, config.input_size), augmentation(config), config.crop_size)
    size = config.crop_size or config.input_size
    batches = TrainBatches(augmenter, _COLUMNS, config.seed or 0, (size,), mosaic_steps=_ROWS - 1)
    return [draw_batch(batches[step][0], table.classes, _SIDE) for step in range(_ROWS)]


def _smallest_sheet(table: Annotations, size: Size) -> Image.Image:
    """Returns close-ups of the smallest boxes, each as it is in its image and as the network gets it."""
    learnt = np.flatnonzero(table.learnt)
    rows = learnt[np.argsort(box_sides(table, size)[learnt], kind="stable")]
    # Each class's smallest box comes before any class's second.
    by_class = np.argsort(table.labels[rows], kind="stable")
    labels = table.labels[rows][by_class]
    places = np.empty(len(rows), np.int64)
    places[by_class] = np.arange(len(rows)) - np.searchsorted(labels, labels)
    pictures, owners = [], table.owners
    for row in rows[np.argsort(places, kind="stable")][: _COLUMNS * _CLOSE_UP_ROWS]:
        with suppress(UnreadableImage):  # the report lists it
            pixels = read_image(table.paths[owners[row]], own := table.size(owners[row]))
            fitted, box, label = resized(pixels, fitted_size(own, size)), table.boxes[row], int(table.labels[row])
            scales = np.tile(np.divide(fitted.shape[1::-1], own[::-1]), 2)
            name = table.classes[label]
            pictures += [_close_up(pixels, box, label, name), _close_up(fitted, box * scales, label, name)]
    titles = ["in the image", "at {}x{} px".format(*size)] * _COLUMNS
    blank = Image.new("RGB", (_CLOSE_UP_SIDE, _CLOSE_UP_SIDE), "white")
    return sheet(in_rows(pictures or [blank], len(titles)), titles)


def _close_up(pixels: np.ndarray, box: np.ndarray, label: int, name: str) -> Image.Image:
    """Returns the square around a box, enlarged so that its pixels show, with the box's name and size."""
    width, height = box[2:] - box[:2]
    side = int(max(_SURROUNDINGS * max(width, height), 8))
    corner = ((box[:2] + box[2:] - side) / 2).round()
    scale = _CLOSE_UP_SIDE / side
    # OpenCV puts whole numbers on pixel centres; boxes put them on pixel edges.
    matrix = np.column_stack([scale * np.eye(2), scale * (0.5 - corner) - 0.5])
    square = cv2.warpAffine(pixels, matrix, (_CLOSE_UP_SIDE,) * 2, flags=cv2.INTER_NEAREST, borderValue=(255,) * 3)
    shown = (box - np.tile(corner, 2))[None] * scale
    return draw_boxes(square, shown, np.array([label]), {label: f"{name} {height:.0f}x{width:.0f}"})
