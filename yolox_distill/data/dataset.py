"""A dataset on disk: its classes, its splits, and which of them training and evaluation use."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from yolox_distill import text
from yolox_distill.data.classes import alphabetical, class_name, distinct_names, lookalikes
from yolox_distill.data.draft import Draft, DraftBuilder, Layout, Note, Notes
from yolox_distill.data.formats.recognition import recognise
from yolox_distill.data.limits import MAX_CLASSES
from yolox_distill.data.repair import NoBoxes, validate
from yolox_distill.data.splits import SPLITS, hold_out, photo_of, split_called
from yolox_distill.data.table import Annotations, boxes_per_class
from yolox_distill.errors import UserError, suggestion

Record = tuple[str | PathLike[str], Any, Sequence[str]]  # an image's path, [n, 4] corners, and n class names


def open_dataset(
    path: Path, *, classes: Sequence[str] | None = None, annotation_files: Mapping[str, str] | None = None
) -> "Dataset":
    """The dataset in a folder or a zip, or the one that a YAML or COCO JSON file describes.

    `classes` fixes the class list and its order; labels are matched to it by name. `annotation_files` names
    the COCO file of a split, under `annotations/` or by its path.
    """
    fixed = _class_list(classes)
    files = {_split_name(split): file for split, file in (annotation_files or {}).items()}
    return Dataset(recognise(Path(path), fixed, files), fixed)


class Dataset:
    """A dataset's classes and splits. Each split is read and checked when it is first asked for."""

    def __init__(self, layout: Layout, classes: tuple[str, ...] | None = None) -> None:
        self.format = layout.format
        self.root = layout.root
        self.split_names = tuple(split for split in SPLITS if split in layout.readers)
        self._layout = layout
        self._drafts: dict[str, Draft] = {}
        self._tables: dict[str, Annotations] = {}
        self._notes: dict[str, Notes] = {}
        self.classes = classes or layout.classes or self._classes_in_use()
        if len(self.classes) > MAX_CLASSES:
            raise UserError(f"{self.root} has more than {MAX_CLASSES:,} classes. Check its labels.")
        for name in lookalikes(self.classes):
            layout.notes.add("class names that differ only in letter case, kept apart", name)

    @classmethod
    def from_records(
        cls,
        splits: Mapping[str, Iterable[Record]],
        *,
        classes: Sequence[str] | None = None,
        root: str | Path = ".",
    ) -> "Dataset":
        """A dataset of (image path, [[x1, y1, x2, y2], ...], [class name, ...]) records, by split.

        Boxes are in pixels, and relative paths start at `root`.
        """
        folder = Path(root).expanduser().absolute()
        layout = Layout("custom", folder, {})
        for name, records in splits.items():
            layout.readers[_split_name(name)] = partial(read_records, list(records), name, folder)
        return cls(layout, _class_list(classes))

    def split(self, name: str) -> Annotations:
        """All of one split, whether or not training would hold a share of it out."""
        split = split_called(name)
        if split is None or split not in self.split_names:
            raise UserError(f"{self.root} has no {name!r} split. {self._splits_present()}")
        if split not in self._tables:
            draft = self._drafts.pop(split, None) or self._layout.readers[split]()
            self._tables[split] = validate(draft, self.classes)
            self._notes[split] = draft.notes
        return self._tables[split]

    def for_training(self) -> tuple[Annotations, Annotations]:
        """The train and val tables. Without a val split, test serves; without either, a share is held out."""
        if "train" not in self.split_names:
            raise UserError(f"{self.root} has no train split to train on. {self._splits_present()}")
        train = self.split("train") if self._validation_split else self._held_out[0]
        return train, self.for_evaluation()

    def for_evaluation(self) -> Annotations:
        """The images that training validates on."""
        return self.split(self._validation_split) if self._validation_split else self._held_out[1]

    def tables(self) -> dict[str, Annotations]:
        """Every split. A faulty test split that nothing depends on is left out, with a note."""
        for split in self.split_names:
            try:
                self.split(split)
            except UserError as error:
                if split != "test" or self._validation_split == "test":
                    raise
                self._notes[split] = Notes()
                self._notes[split].add("splits that cannot be used", error)
        return {split: self._tables[split] for split in SPLITS if split in self._tables}

    def notes(self) -> list[tuple[str, Note]]:
        """All that was skipped, clipped, repaired or is suspect, by split or under "dataset"."""
        across = _compare_splits(self.tables())
        groups = [("dataset", self._layout.notes), ("dataset", across)]
        groups += [(split, self._notes[split]) for split in self.split_names]
        return [(scope, note) for scope, notes in groups for note in notes]

    def summary(self) -> str:
        """A table of images and boxes by split and class, then the notes. It reads every split."""
        tables = self.tables()
        titles = ["images", "  without boxes", "boxes", *(f"  {name}" for name in self.classes)]
        columns = [[f"{count:,}" for count in _counts(table)] for table in tables.values()]
        heading = f"Dataset {self.root}: {self.format} format, {len(self.classes)} classes"
        counts = text.table(["", *tables], list(zip(titles, *columns, strict=True)))
        return "\n".join([one_line(heading), counts, *(one_line(f"{scope}: {note}") for scope, note in self.notes())])

    @cached_property
    def _validation_split(self) -> str | None:
        if "val" in self.split_names:
            return "val"
        if "test" not in self.split_names:
            return None
        if "train" in self.split_names:
            try:
                self.split("test")
            except NoBoxes:  # the labels of a test split are often withheld
                return None
        logger.info("The dataset has no val split, so its test split is used for validation.")
        return "test"

    @cached_property
    def _held_out(self) -> tuple[Annotations, Annotations]:
        train, val = hold_out(self.split("train"))
        logger.info(
            "The dataset has no val or labelled test split, so {} of its {} images are held out for "
            "validation, the same ones in every run.",
            len(val),
            len(train) + len(val),
        )
        return train, val

    def _classes_in_use(self) -> tuple[str, ...]:
        self._drafts = {split: read() for split, read in self._layout.readers.items()}
        return alphabetical(name for draft in self._drafts.values() for name in draft.names)

    def _splits_present(self) -> str:
        findings = "".join(f"\n  {note}" for note in self._layout.notes)
        return f"Its splits are: {', '.join(self.split_names) or 'none'}.{findings}"


def one_line(line: str) -> str:
    """The line with control characters spelled out, so that a file's name cannot forge a line of the log."""
    return text.printable(line).replace("\n", "\\n")


def _counts(table: Annotations) -> list[int]:
    return [len(table), int((np.diff(table.offsets) == 0).sum()), len(table.boxes), *boxes_per_class(table)]


def _compare_splits(tables: Mapping[str, Annotations]) -> Notes:
    notes = Notes()
    if "train" not in tables:
        return notes
    train = tables["train"]
    paths = set(train.paths)
    photos = {photo_of(path) for path in paths if ".rf." in path}
    for split, table in tables.items():
        if split == "train":
            continue
        for path in table.paths:
            if path in paths:
                notes.add(f"{split} images that are also in train, which inflates scores", path)
            elif photos and photo_of(path) in photos:
                notes.add(f"{split} images named as copies of a photo in train, which inflates scores", path)
        for name, trained, scored in zip(train.classes, *map(boxes_per_class, (train, table)), strict=True):
            if scored and not trained:
                notes.add(f"classes with boxes in {split} but none in train", name)
    return notes


def _split_name(name: str) -> str:
    split = split_called(name)
    if split is None:
        raise UserError(f"{name!r} is not the name of a split. {suggestion(name, SPLITS)}")
    return split


def _class_list(classes: Sequence[str] | None) -> tuple[str, ...] | None:
    if isinstance(classes, str):
        raise UserError(f"The classes are the single text {classes!r}. Give a list, as in [{classes!r}].")
    return None if classes is None else distinct_names(classes)


def read_records(records: Iterable[Record], split: str, root: Path) -> Draft:
    """The draft of a split's records. Several may name one image, as the rows of a CSV file do."""
    origin = f"the {split} split"
    by_image: dict[Path, list[tuple[list[float], str, int]]] = {}
    for number, record in enumerate(records, start=1):
        try:
            path, boxes, names = record
            corners = np.asarray(boxes, dtype=np.float64)
            if isinstance(names, str) or (corners.size and corners.shape[1:] != (4,)):
                raise ValueError("boxes and names have to be lists, even of one")
            rows = [(box, class_name(name), number) for box, name in zip(corners.tolist(), names, strict=True)]
            by_image.setdefault(root / path, []).extend(rows)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Record {number} of {origin} is not "
                f"(image path, [[x1, y1, x2, y2], ...], [class name, ...]) with a name for each box: {error}."
            ) from error

    builder = DraftBuilder(origin)
    for image, rows in by_image.items():
        builder.add_image(str(image), found=image.is_file(), source=f"{image} in {origin}, record")
        for row in rows:
            builder.add_box(*row)
    return builder.finish()
