"""What a reader hands over: a dataset's layout, and each split as it is written, before any check."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass
class Note:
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

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes.values())


@dataclass
class Draft:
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


@dataclass
class Layout:
    format: str
    root: Path
    readers: dict[str, Callable[[], Draft]]  # by split; nothing large is parsed until one is called
    classes: tuple[str, ...] | None = None  # None where the format has no list
    notes: Notes = field(default_factory=Notes)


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
        self._rows = array("q")  # image, label, line, difficult

    def add_image(self, path: str, *, found: bool, source: str, size: tuple[float, float] = (0, 0)) -> None:
        """Starts an image. `source` and a box's `line`, joined by a space, say where that box is written."""
        self._images.append((path, found, size))
        self._sources.append(source)

    def add_box(self, corners: Sequence[float], name: str, line: int, *, difficult: bool = False) -> None:
        label = self._names.setdefault(name, len(self._names))
        self._corners.extend(corners)
        self._rows.extend((len(self._images) - 1, label, line, difficult))

    def finish(self) -> Draft:
        images, labels, lines, difficult = np.array(self._rows, dtype=np.int64).reshape(-1, 4).T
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
            crowd=np.zeros(len(images), dtype=bool),
            difficult=difficult.astype(bool),
            where=lambda row: f"{self._sources[images[row]]} {lines[row]}",
            notes=self.notes,
            fractional=self._fractional,
        )
