"""A dataset on disk: its classes, its splits, and which of them training and evaluation use."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from yolox_distill import text
from yolox_distill.data.classes import (
    MAX_CLASSES,
    alphabetical,
    class_name,
    distinct_names,
    lookalikes,
    match_names,
    merged_names,
    near_misses,
)
from yolox_distill.data.draft import SPLITS, Draft, DraftBuilder, Layout, Note, Notes, split_called
from yolox_distill.data.formats.pairing import refuse_shared_files
from yolox_distill.data.formats.recognition import recognise
from yolox_distill.data.relabelling import ClassMap, Relabelling
from yolox_distill.data.repair import CROWD_NOTE, NoBoxes, validate
from yolox_distill.data.splitting.history import ImageHistory
from yolox_distill.data.splitting.partition import Images, Partition, partition
from yolox_distill.data.splitting.released import released_train_and_val
from yolox_distill.data.splitting.signatures import ReadPixels
from yolox_distill.data.table import Annotations, boxes_per_class
from yolox_distill.errors import UserError, suggestion

Record = tuple[str | PathLike[str], Any, Sequence[str]]  # an image's path, [n, 4] corners, and n class names
# How the notes start, and the images are named, that show a dataset which the first release read otherwise.
_NEW_CORRECTIONS = (
    "duplicate rows",
    "rotated boxes",
    "rows with columns after the box",
    "images listed more than once",
    "images of the right name",
    "label files of the right name",
    "masks and other pictures",
    "unreadable images",
)
_NEWLY_READ = re.compile(r"\.(jp2|j2k|mpo|dib|pbm|pnm)$")


def open_dataset(
    path: Path, *, classes: Sequence[str] | None = None, annotation_files: Mapping[str, str] | None = None
) -> "Dataset":
    """Returns the dataset in a folder or a zip, or the one that a YAML, COCO JSON or CSV file describes.

    `classes` fixes the class list and its order; labels are matched to it by name. `annotation_files` names
    the COCO file of a split, under `annotations/` or by its path.
    """
    fixed = _class_list(classes)
    files = {_split_name(split): file for split, file in (annotation_files or {}).items()}
    return Dataset(recognise(Path(path), fixed, files), fixed)


class Dataset:
    """A dataset's classes and splits. Each split is read and checked when it is first asked for."""

    histories: Sequence[ImageHistory] = ()  # of the networks whose training images must not be scored
    is_parted_as_released = False
    _read_own: ReadPixels | None = None

    def __init__(self, layout: Layout, classes: tuple[str, ...] | None = None) -> None:
        self.format = layout.format
        self.root = layout.root
        self.split_names = tuple(split for split in SPLITS if split in layout.readers)
        self._layout = layout
        self._drafts: dict[str, Draft] = {}
        self._tables: dict[str, Annotations] = {}
        self._notes: dict[str, Notes] = {}
        self._relabelled: tuple[Dataset, Relabelling] | None = None  # what the tables come from, if not from files
        self.classes = classes or layout.classes or self._classes_in_use()
        if len(self.classes) > MAX_CLASSES:
            raise UserError(f"{self.root} has more than {MAX_CLASSES:,} classes. Check its labels.")
        for name in lookalikes(self.classes):
            layout.notes.add("class names that differ only in letter case, kept apart", name)
        for name in near_misses(self.classes):
            layout.notes.add("class names that differ only in punctuation or width, kept apart", name)

    @classmethod
    def from_records(
        cls,
        splits: Mapping[str, Iterable[Record]],
        *,
        classes: Sequence[str] | None = None,
        root: str | Path = ".",
    ) -> "Dataset":
        """Returns a dataset of (image path, [[x1, y1, x2, y2], ...], [class name, ...]) records, by split.

        Boxes are in pixels, and relative paths start at `root`.
        """
        folder = Path(root).expanduser().absolute()
        layout = Layout("custom", folder, {})
        for name, records in splits.items():
            layout.readers[_split_name(name)] = partial(_read_records, list(records), name, folder)
        return cls(layout, _class_list(classes))

    def relabelled(
        self, class_map: ClassMap | None, *, classes: Sequence[str] | None = None, use_crowds: bool = False
    ) -> "Dataset":
        """Returns a copy of the dataset with other labels, alike in every split.

        `class_map` gives a class its new name, or None to drop its boxes. Classes that get one name merge, and those
        that it does not name stay. `classes` orders the mapped classes. With `use_crowds`, crowds are ordinary boxes.
        """
        fixed, source = _class_list(classes), self
        # The class list may be that of the mapped classes, or may lack those that the map is there to drop.
        lacking = -1 in match_names(list(map(class_name, class_map or ())), self.classes)
        if class_map and (lacking or fixed == self.classes) and self._layout.readers and not self._relabelled:
            source = Dataset(replace(self._layout, notes=Notes()), self.classes)
            source.classes = source._own_classes(() if fixed == self.classes else self.classes)
        relabelling = Relabelling(source.classes, class_map or {}, fixed, use_crowds)
        dataset = self._unparted_copy()
        dataset.classes, dataset._relabelled = relabelling.classes, (source, relabelling)
        dataset._tables, dataset._notes = {}, {}
        return dataset

    def with_histories(self, histories: Sequence[ImageHistory]) -> "Dataset":
        """Returns a copy of the dataset whose val images leave out all that these training histories have learnt."""
        dataset = self._unparted_copy()
        dataset.histories = histories
        return dataset

    def parted_as_released(self) -> "Dataset":
        """Returns a copy of the dataset, split into train and val as releases without image histories did it."""
        dataset = self._unparted_copy()
        dataset.is_parted_as_released = True
        return dataset

    def _unparted_copy(self) -> "Dataset":
        dataset = copy.copy(self)
        for cached in ("_scored_split", "partition"):
            vars(dataset).pop(cached, None)
        return dataset

    @property
    def unmapped_classes(self) -> tuple[str, ...]:
        """The classes as the files have them, before any `class_map`."""
        return self._relabelled[0].unmapped_classes if self._relabelled else self.classes

    def split(self, name: str) -> Annotations:
        """Returns all of one split, whether or not training would hold a share of it out."""
        split = split_called(name)
        if split is None or split not in self.split_names:
            raise UserError(f"{self.root} has no {name!r} split. {self._splits_present()}")
        if split not in self._tables:
            self._tables[split], self._notes[split] = self._read(split)
        return self._tables[split]

    def images_of(self, table: Annotations) -> Images:
        """Returns one of this dataset's tables together with the signatures by which copies of its images are found."""
        return Images.of(table, self._read_own)

    @cached_property
    def partition(self) -> Partition:
        """The images that a run learns from, validates on, and leaves untouched. No picture is in two of them."""
        if "train" not in self.split_names:
            raise UserError(f"{self.root} has no train split to train on. {self._splits_present()}")
        tables = self.tables()
        if not tables["train"].learnt.any():
            raise _only_crowds(tables["train"], "train", "nothing to learn from")
        if self.is_parted_as_released:
            return Partition(*map(self.images_of, released_train_and_val(tables)))
        if "val" in tables and tables["val"].crowd.all():
            raise _only_crowds(tables["val"], "val", "nothing to score")
        return partition({split: self.images_of(table) for split, table in tables.items()}, self.root, self.histories)

    def for_training(self) -> tuple[Annotations, Annotations]:
        """Returns the train and val tables. Without a val split, a share of train is held out."""
        return self.partition.train.table, self.partition.val.table

    def for_evaluation(self) -> Annotations:
        """Returns the images to score a trained network on: val, else a labelled test split, else those held out."""
        if self._scored_split is None:
            return self.partition.val.table
        table = self.split(self._scored_split)
        if table.crowd.all():
            raise _only_crowds(table, self._scored_split, "nothing to score")
        return table

    def refuse_classes_of_only_crowds(self) -> None:
        """Stops a run that would learn nothing of a class because all its boxes are marked as crowds."""
        if names := _classes_of_only_crowds(self.split("train")):
            raise UserError(
                f"Train has only crowds (iscrowd) of {text.listed(names)}, and crowds are not learnt. CVAT marks its "
                "masks so. To use them as ordinary boxes, set use_crowds True; to do without a class, map it to None "
                "in class_map."
            )

    def tables(self) -> dict[str, Annotations]:
        """Returns every split. A faulty test split that nothing depends on is left out, with a note."""
        for split in self.split_names:
            try:
                self.split(split)
            except UserError as error:
                if split != "test" or self._scored_split == "test":
                    raise
                self._notes[split] = Notes()
                self._notes[split].add("splits that cannot be used", error)
        return {split: self._tables[split] for split in SPLITS if split in self._tables}

    def notes(self) -> list[tuple[str, Note]]:
        """Returns all that was skipped, clipped, repaired or is suspect, by split or under "dataset"."""
        across = _compare_splits(self.tables())
        groups = [("dataset", self._layout.notes), ("dataset", across)]
        groups += [(split, self._notes[split]) for split in self.split_names]
        return [(scope, note) for scope, notes in groups for note in notes]

    @property
    def has_new_corrections(self) -> bool:
        """Whether the first release may have read these files into other tables. It reads every split."""
        noted = any(note.what.startswith(_NEW_CORRECTIONS) for _, note in self.notes())
        paths = (path.lower() for table in self.tables().values() for path in table.paths)
        followed = [file.name.lower() for file in self._layout.used_files if "imagesets" not in str(file).lower()]
        lists = set(followed) - {"labelmap.txt"} if self.format == "voc" else "label_list.txt" in followed
        return noted or bool(lists) or any(map(_NEWLY_READ.search, paths))

    def summary(self) -> str:
        """Returns a table of images and boxes by split and class, then the notes. It reads every split."""
        tables = self.tables()
        titles = ["images", "  without boxes", "boxes", *(f"  {name}" for name in self.classes), "ignore regions"]
        columns = [[f"{count:,}" for count in _counts(table)] for table in tables.values()]
        rows = list(zip(titles, *columns, strict=True))
        shown = rows if any(table.ignore_regions.any() for table in tables.values()) else rows[:-1]
        heading = f"Dataset {self.root}: {self.format} format, {len(self.classes)} classes"
        counts = text.table(["", *tables], shown)
        notes = (text.one_line(f"{scope}: {note}") for scope, note in self.notes())
        return "\n".join([text.one_line(heading), counts, *notes])

    def short_summary(self) -> str:
        """Returns a line that counts the classes and images, and one for each kind of note, over all splits."""
        images = ", ".join(f"{len(table):,} {split}" for split, table in self.tables().items())
        merged = Notes()
        for _, note in self.notes():
            merged.add(note.what, note.example.removeprefix(f"{self.root}{os.sep}"), note.count)
        heading = f"Dataset {self.root}: {len(self.classes)} classes, {images} images"
        return "\n".join(map(text.one_line, [heading, *(f"  {note}" for note in merged)]))

    @cached_property
    def _scored_split(self) -> str | None:
        if "val" in self.split_names:
            return "val"
        if "test" not in self.split_names:
            return None
        if "train" in self.split_names:
            try:
                self.split("test")
            except NoBoxes:  # the labels of a test split are often withheld
                return None
        return "test"

    def _read(self, split: str) -> tuple[Annotations, Notes]:
        if self._relabelled:
            source, relabelling = self._relabelled
            return _relabelled(source.split(split), source._notes.get(split, Notes()), relabelling, split)
        if self._draft(split).by_name:
            refuse_shared_files(self._draft(split), self._other_drafts(split))
        draft = self._drafts.pop(split).with_each_image_once()
        return validate(draft, self.classes), draft.notes

    def _draft(self, split: str) -> Draft:
        if split not in self._drafts:
            self._drafts[split] = self._layout.readers[split]()
        return self._drafts[split]

    def _other_drafts(self, split: str) -> Iterator[Draft]:
        for other in (other for other in self.split_names if other != split):
            with suppress(UserError):  # it is reported when that split is asked for
                yield self._layout.readers[other]() if other in self._tables else self._draft(other)

    def _own_classes(self, first: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the classes `first`, followed by the others that the dataset's files list or use."""
        others = merged_names([self._layout.classes or (), self._classes_in_use()])
        return (*first, *(name for name, index in zip(others, match_names(others, first), strict=True) if index < 0))

    def _classes_in_use(self) -> tuple[str, ...]:
        return alphabetical(name for split in self._layout.readers for name in self._draft(split).names)

    def _splits_present(self) -> str:
        return f"Its splits are: {', '.join(self.split_names) or 'none'}.{self._layout.notes.as_lines()}"


# Gives a dataset the histories, or the released split, that decide which of its images a run validates on.
Parting = Callable[[Dataset], Dataset]


def with_usual_parts(dataset: Dataset) -> Dataset:
    return dataset


def _read_records(records: Iterable[Record], split: str, root: Path) -> Draft:
    """Returns the draft of a split's records. Several may name one image, as the rows of a CSV file do."""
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


def _counts(table: Annotations) -> list[int]:
    boxes, blank = boxes_per_class(table), int((np.diff(table.offsets) == 0).sum())
    return [len(table), blank, sum(boxes), *boxes, int(table.ignore_regions.sum())]


def _relabelled(table: Annotations, notes: Notes, relabelling: Relabelling, split: str) -> tuple[Annotations, Notes]:
    result, kept = relabelling.apply(table, split), Notes()
    for note in notes:
        used = relabelling.use_crowds and note.what == CROWD_NOTE
        kept.add("crowd regions, used as ordinary boxes" if used else note.what, note.example, note.count)
    gone = np.flatnonzero(np.diff(result.offsets) < np.diff(table.offsets))
    if len(gone):
        kept.add("boxes dropped or merged by class_map", table.paths[gone[0]], len(table.labels) - len(result.labels))
    return result, kept


def _only_crowds(table: Annotations, split: str, outcome: str) -> UserError:
    if (table.crowd & ~table.ignore_regions).any():
        return UserError(
            f"The boxes of the {split} split are marked as crowds (iscrowd), so there is {outcome}. CVAT marks its "
            "masks so. To use them as ordinary boxes, set use_crowds True."
        )
    return UserError(
        f"The boxes of the {split} split are marked ignore or have no area, so there is {outcome}. Correct them."
    )


def _classes_of_only_crowds(train: Annotations) -> list[str]:
    labels = np.setdiff1d(train.labels[train.crowd & ~train.ignore_regions], train.labels[train.learnt])
    return [train.classes[label] for label in labels]


def _compare_splits(tables: Mapping[str, Annotations]) -> Notes:
    notes = Notes()
    if "train" not in tables:
        return notes
    train = tables["train"]
    for name in _classes_of_only_crowds(train):
        notes.add("classes that train has only as crowds, which stops training unless use_crowds is set", name)
    for split, table in tables.items():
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
