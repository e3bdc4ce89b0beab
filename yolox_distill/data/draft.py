"""What a format's reader hands over: a dataset's layout, its splits by name, and each split before any check."""

import math
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolox_distill.errors import UserError

# What the four numbers of a box are in its file: two corners, a corner and a size, or a centre and a size.
BoxOrder = Literal["corners", "size", "centre"]
SPLITS = ("train", "val", "test")
MAX_BOXES = 100_000  # in one image
# The flags of a box, which every format that has them spells alike.
MARKS = ("iscrowd", "difficult", "ignore")
NO_BOX_NOTE = "objects with no box, skipped"
ORPHAN_NOTE = "label files with no image, skipped"
_ALIASES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "minival", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def split_called(name: str) -> str | None:
    """Returns the split that this whole name stands for: `Valid` or `train2017`, but not `train_station`."""
    return _ALIASES.get(name.lower().rstrip("0123456789"))


def split_mentioned(name: str) -> str | None:
    """Returns the split that a name mentions last, such as val for `instances_val2017`, or None."""
    words = _WORD.findall(re.sub(r"(?i)trainval", "Train", name))
    return next((split for word in reversed(words) if (split := split_called(word))), None)


def without_split(name: str) -> str:
    """Returns the name without its words for a split, which is what the files of one export have in common."""
    return _WORD.sub(lambda word: "" if split_called(word[0]) else word[0], name)


@dataclass
class Note:
    """One kind of finding, with how often it occurs and its first example."""

    what: str
    count: int
    example: str

    def __str__(self) -> str:
        return f"{self.what}: {self.count:,} (first: {self.example})"


class Notes:
    """A count and the first example for each kind of finding."""

    def __init__(self) -> None:
        self._notes: dict[str, Note] = {}

    def add(self, what: str, example: object, count: int = 1) -> None:
        if count:
            self._notes.setdefault(what, Note(what, 0, str(example))).count += count

    def get(self, what: str) -> Note | None:
        return self._notes.get(what)

    def as_lines(self) -> str:
        """Returns the notes as indented lines, to follow a message."""
        return "".join(f"\n  {note}" for note in self)

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes.values())


class Claim(NamedTuple):
    """An annotation's claim on a file that was found by its name alone. A higher `rank` is a better fit."""

    owner: str
    rank: tuple[int, ...]


@dataclass
class Draft:
    """One split as its files give it, before any check or repair. An ignore region is both `crowd` and `difficult`."""

    origin: str  # the file or folder to name in a message about the whole split
    paths: list[str]  # [images]: as written, where the image was not found
    found: NDArray[np.bool_]  # [images]
    sizes: NDArray[np.float64]  # [images, 2]: declared height and width; not positive where unknown
    images: NDArray[np.int64]  # [rows]: indices into paths, in any order
    boxes: NDArray[np.float64]  # [rows, 4]: corners
    names: Sequence[str]
    labels: NDArray[np.int64]  # [rows]: indices into names
    areas: NDArray[np.float64]  # [rows]: NaN where not given
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    where: Callable[[int], str]  # a row's file and line
    notes: Notes
    fractional: bool = False  # whether boxes are fractions of the image's sides, not pixels
    order: BoxOrder = "corners"  # as written; `boxes` holds corners in any case
    label_files: Collection[str] = ()  # where they are found from the images
    unlabelled: Collection[str] = ()  # the images that count as background only for want of an annotation file
    by_name: dict[str, Claim] = field(default_factory=dict)  # by path: the images and label files found so

    def with_each_image_once(self) -> "Draft":
        """Returns the draft in which entries that have led to one image file are one image."""
        if len(set(self.paths)) == len(self.paths):
            return self
        numbers: dict[object, int] = {}
        keys = (path if self.found[entry] else entry for entry, path in enumerate(self.paths))
        merged = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        first = np.unique(merged, return_index=True)[1]
        for entry in np.delete(np.arange(len(merged)), first):
            self.notes.add("images listed more than once, merged", self.paths[entry])
        paths = [self.paths[entry] for entry in first]
        return replace(self, paths=paths, found=self.found[first], sizes=self.sizes[first], images=merged[self.images])


@dataclass
class Layout:
    """A dataset's format, classes and splits, as far as they are known before a split is read."""

    format: str
    root: Path
    readers: dict[str, Callable[[], Draft]]  # by split; nothing large is parsed until one is called
    classes: tuple[str, ...] | None = None  # None where the format has no list
    notes: Notes = field(default_factory=Notes)
    used_files: set[Path] = field(default_factory=set)  # those that gave the splits or the classes


class DraftBuilder:
    """Collects a draft image by image. Boxes belong to the image added last."""

    def __init__(self, origin: object, *, fractional: bool = False) -> None:
        self.notes = Notes()
        self._origin = str(origin)
        self._fractional = fractional
        self._images: list[tuple[str, bool, tuple[float, float]]] = []  # path, found, declared size
        self._sources: list[str] = []
        self._names: dict[str, int] = {}
        self._corners = array("d")
        self._rows = array("q")  # image, label, line, crowd, difficult

    def add_image(self, path: str, *, found: bool = False, source: str, size: tuple[float, float] = (0, 0)) -> None:
        """Starts an image. `source` and a box's `line`, joined by a space, say where that box is written."""
        self._images.append((path, found, size))
        self._sources.append(source)

    def add_box(self, corners: Sequence[float], name: str, line: int, marks: Collection[str] = ()) -> None:
        """Adds a box. `marks` are those of `MARKS` that it bears."""
        label = self._names.setdefault(name, len(self._names))
        self._corners.extend(corners)
        self._rows.extend((len(self._images) - 1, label, line, *crowd_and_difficult(marks)))

    def finish(self) -> Draft:
        images, labels, lines, crowd, difficult = np.array(self._rows, dtype=np.int64).reshape(-1, 5).T
        return Draft(
            origin=self._origin,
            paths=[path for path, _, _ in self._images],
            found=np.array([found for _, found, _ in self._images], dtype=bool),
            sizes=np.array([size for _, _, size in self._images], dtype=np.float64).reshape(-1, 2),
            images=images,
            boxes=np.array(self._corners).reshape(-1, 4),
            names=list(self._names),
            labels=labels,
            areas=np.full(len(images), np.nan),
            crowd=crowd.astype(bool),
            difficult=difficult.astype(bool),
            where=lambda row: f"{self._sources[images[row]]} {lines[row]}",
            notes=self.notes,
            fractional=self._fractional,
            order="centre" if self._fractional else "corners",
        )


def require_few_boxes(count: int, source: object) -> None:
    """Refuses more boxes than one image may have. Readers call it before they parse them, which takes long."""
    if count > MAX_BOXES:
        raise UserError(
            f"{source} has {count:,} boxes, and the limit is {MAX_BOXES:,} for an image. Cut the image into tiles."
        )


def crowd_and_difficult(marks: Collection[str]) -> tuple[bool, bool]:
    """Returns the `crowd` and `difficult` flags of a box that has these of `MARKS`."""
    return "iscrowd" in marks or "ignore" in marks, "difficult" in marks or "ignore" in marks


def rotated_hull(corners: Sequence[float], degrees: float, where: str, notes: Notes) -> Sequence[float]:
    """Returns the upright box around one that is turned about its centre."""
    if not math.isfinite(degrees) or not degrees % 180:
        return corners
    notes.add("rotated boxes, read as the upright box around them", where)
    x1, y1, x2, y2 = corners
    cos, sin = (round(abs(part(math.radians(degrees))), 12) for part in (math.cos, math.sin))
    width, height = abs(x2 - x1) * cos + abs(y2 - y1) * sin, abs(x2 - x1) * sin + abs(y2 - y1) * cos
    return [(x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2]
