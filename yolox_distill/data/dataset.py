"""A dataset on disk: its classes, its splits, and which of them training and evaluation use."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from loguru import logger

from yolox_distill import text
from yolox_distill.data.classes import (
    alphabetical,
    class_name,
    distinct_names,
    lookalikes,
    match_names,
    merged_names,
    near_misses,
)
from yolox_distill.data.draft import Draft, Layout, Note, Notes
from yolox_distill.data.formats.pairing import refuse_shared_files
from yolox_distill.data.formats.recognition import recognise
from yolox_distill.data.formats.records import Record, read_records
from yolox_distill.data.limits import MAX_CLASSES
from yolox_distill.data.relabelling import ClassMap, Relabelling
from yolox_distill.data.repair import CROWD_NOTE, NoBoxes, validate
from yolox_distill.data.splits import SPLITS, hold_out, photo_of, split_called
from yolox_distill.data.table import Annotations, boxes_per_class
from yolox_distill.errors import UserError, suggestion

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
    """The dataset in a folder or a zip, or the one that a YAML, COCO JSON or CSV file describes.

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
        """A dataset of (image path, [[x1, y1, x2, y2], ...], [class name, ...]) records, by split.

        Boxes are in pixels, and relative paths start at `root`.
        """
        folder = Path(root).expanduser().absolute()
        layout = Layout("custom", folder, {})
        for name, records in splits.items():
            layout.readers[_split_name(name)] = partial(read_records, list(records), name, folder)
        return cls(layout, _class_list(classes))

    def relabelled(
        self, class_map: ClassMap | None, *, classes: Sequence[str] | None = None, use_crowds: bool = False
    ) -> "Dataset":
        """A copy of the dataset with other labels, alike in every split.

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
        dataset = copy.copy(self)
        dataset.classes, dataset._relabelled = relabelling.classes, (source, relabelling)
        dataset._tables, dataset._notes = {}, {}
        for cached in ("_validation_split", "_held_out"):
            vars(dataset).pop(cached, None)
        return dataset

    @property
    def unmapped_classes(self) -> tuple[str, ...]:
        """The classes as the files have them, before any `class_map`."""
        return self._relabelled[0].unmapped_classes if self._relabelled else self.classes

    def split(self, name: str) -> Annotations:
        """All of one split, whether or not training would hold a share of it out."""
        split = split_called(name)
        if split is None or split not in self.split_names:
            raise UserError(f"{self.root} has no {name!r} split. {self._splits_present()}")
        if split not in self._tables:
            self._tables[split], self._notes[split] = self._read(split)
        return self._tables[split]

    def for_training(self) -> tuple[Annotations, Annotations]:
        """The train and val tables. Without a val split, test serves; without either, a share is held out."""
        if "train" not in self.split_names:
            raise UserError(f"{self.root} has no train split to train on. {self._splits_present()}")
        train = self.split("train") if self._validation_split else self._held_out[0]
        if not train.learnt.any():
            raise _only_crowds(train, "train", "nothing to learn from")
        return train, self.for_evaluation()

    def for_evaluation(self) -> Annotations:
        """The images that training validates on."""
        if self._validation_split is None:
            return self._held_out[1]
        table = self.split(self._validation_split)
        if table.crowd.all():
            raise _only_crowds(table, self._validation_split, "nothing to score")
        return table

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

    @property
    def has_new_corrections(self) -> bool:
        """Whether the first release may have read these files into other tables. It reads every split."""
        noted = any(note.what.startswith(_NEW_CORRECTIONS) for _, note in self.notes())
        paths = (path.lower() for table in self.tables().values() for path in table.paths)
        followed = [file.name.lower() for file in self._layout.used_files if "imagesets" not in str(file).lower()]
        lists = set(followed) - {"labelmap.txt"} if self.format == "voc" else "label_list.txt" in followed
        return noted or bool(lists) or any(map(_NEWLY_READ.search, paths))

    def summary(self) -> str:
        """A table of images and boxes by split and class, then the notes. It reads every split."""
        tables = self.tables()
        titles = ["images", "  without boxes", "boxes", *(f"  {name}" for name in self.classes), "ignore regions"]
        columns = [[f"{count:,}" for count in _counts(table)] for table in tables.values()]
        rows = list(zip(titles, *columns, strict=True))
        shown = rows if any(table.ignore_regions.any() for table in tables.values()) else rows[:-1]
        heading = f"Dataset {self.root}: {self.format} format, {len(self.classes)} classes"
        counts = text.table(["", *tables], shown)
        notes = (text.one_line(f"{scope}: {note}") for scope, note in self.notes())
        return "\n".join([text.one_line(heading), counts, *notes])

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
        """These classes, then the others that the files list or use."""
        others = merged_names([self._layout.classes or (), self._classes_in_use()])
        return (*first, *(name for name, index in zip(others, match_names(others, first), strict=True) if index < 0))

    def _classes_in_use(self) -> tuple[str, ...]:
        return alphabetical(name for split in self._layout.readers for name in self._draft(split).names)

    def _splits_present(self) -> str:
        return f"Its splits are: {', '.join(self.split_names) or 'none'}.{self._layout.notes.as_lines()}"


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


def _compare_splits(tables: Mapping[str, Annotations]) -> Notes:
    notes = Notes()
    if "train" not in tables:
        return notes
    train = tables["train"]
    learnt = set(train.labels[train.learnt].tolist())
    for label in sorted(set(train.labels[train.crowd & ~train.ignore_regions].tolist()) - learnt):
        notes.add("classes that train has only as crowds, not learnt unless use_crowds is set", train.classes[label])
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
