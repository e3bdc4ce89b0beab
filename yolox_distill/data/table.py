"""The one annotation table that every format is read into."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROW_COLUMNS = ("boxes", "labels", "areas", "crowd", "difficult")


class TextColumn:
    """Strings packed into one array, so that forked workers do not copy them by counting references."""

    def __init__(self, texts: Iterable[str]) -> None:
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        self._bytes = np.frombuffer(b"".join(encoded), dtype=np.uint8)
        self._offsets = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        start, stop = self._offsets[index], self._offsets[index + 1]
        return self._bytes[start:stop].tobytes().decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True, eq=False)
class Annotations:
    """The images and boxes of one split, in flat arrays."""

    classes: tuple[str, ...]
    paths: TextColumn  # [images]
    sizes: NDArray[np.int32]  # [images, 2]: height and width of the frame that the boxes were drawn in
    offsets: NDArray[np.int64]  # [images + 1]: where each image's rows start
    boxes: NDArray[np.float32]  # [rows, 4]: x1, y1, x2, y2 in pixels
    labels: NDArray[np.int32]  # [rows]: indices into classes
    areas: NDArray[np.float32]  # [rows]: what COCO scoring sorts into small, medium and large
    crowd: NDArray[np.bool_]  # [rows]: not trained on, and neither hit nor miss in scoring
    difficult: NDArray[np.bool_]  # [rows]: trained on, but neither hit nor miss in scoring

    @classmethod
    def without_boxes(cls, classes: tuple[str, ...], paths: TextColumn, sizes: NDArray[Any]) -> "Annotations":
        nothing = np.zeros(0)
        blank = cls(classes, paths, sizes.astype(np.int32), *[nothing] * 6)  # type: ignore[arg-type]
        return blank.with_boxes(nothing, np.zeros((0, 4)), nothing)

    def with_boxes(self, images: NDArray[Any], boxes: NDArray[Any], labels: NDArray[Any]) -> "Annotations":
        """Returns the same images with other boxes. `images` gives each box's image, in rising order."""
        return replace(
            self,
            offsets=np.searchsorted(images, np.arange(len(self) + 1)).astype(np.int64),
            boxes=boxes.astype(np.float32),
            labels=labels.astype(np.int32),
            areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1).astype(np.float32),
            crowd=np.zeros(len(boxes), dtype=bool),
            difficult=np.zeros(len(boxes), dtype=bool),
        )

    def __len__(self) -> int:
        return len(self.paths)

    def size(self, image: int) -> tuple[int, int]:
        height, width = self.sizes[image].tolist()
        return height, width

    def rows(self, image: int) -> slice:
        return slice(self.offsets[image], self.offsets[image + 1])

    @property
    def owners(self) -> NDArray[np.int64]:
        """Each row's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def ignore_regions(self) -> NDArray[np.bool_]:
        """Which rows mark no object, but a region to leave out. They are both `crowd` and `difficult`."""
        return self.crowd & self.difficult

    @property
    def learnt(self) -> NDArray[np.bool_]:
        """Which rows training learns from."""
        return np.asarray(~self.crowd & (self.boxes[:, 2:] > self.boxes[:, :2]).all(axis=1))

    def keeping(self, kept: NDArray[np.bool_]) -> "Annotations":
        """Returns the same images with just these rows."""
        offsets = np.concatenate([[0], np.cumsum(kept)])[self.offsets]
        return replace(self, offsets=offsets, **{name: getattr(self, name)[kept] for name in _ROW_COLUMNS})

    def spread(self, count: int) -> "Annotations":
        """Returns the table of at most so many images, taken evenly from first to last."""
        return self.select(np.unique(np.linspace(0, len(self) - 1, count).round().astype(int)).tolist())

    def select(self, images: Sequence[int]) -> "Annotations":
        """Returns the table of just these images, in this order."""
        chosen = np.asarray(images, dtype=np.int64)
        counts = np.diff(self.offsets)[chosen]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(self.offsets[chosen] - offsets[:-1], counts) + np.arange(offsets[-1])
        columns = {name: getattr(self, name)[rows] for name in _ROW_COLUMNS}
        paths = TextColumn(self.paths[image] for image in images)
        return replace(self, paths=paths, sizes=self.sizes[chosen], offsets=offsets, **columns)


def boxes_per_class(table: Annotations) -> list[int]:
    """Returns how many objects of each class the table has."""
    return np.bincount(table.labels[~table.ignore_regions], minlength=len(table.classes)).tolist()


def repeated_rows(images: NDArray[Any], boxes: NDArray[Any], *columns: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns which rows equal an earlier one in their image, their box and all further columns."""
    # Sorting one number first leaves few rows to compare in full.
    keys = images * 1e4 + (boxes.clip(-1e9, 1e9) * np.sqrt([1, 2, 3, 5])).sum(axis=1)
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = counts[groups] > 1
    suspects = np.flatnonzero(repeated)
    rows = np.column_stack([column[suspects] for column in (images, boxes, *columns)])
    repeated[suspects[np.unique(rows, axis=0, return_index=True)[1]]] = False
    return repeated
