"""Input sizes that suit a dataset: the shapes that waste the least padding, and the pixels that its boxes need.

A box's side is that of the square with its area.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.images import Size
from yolox_distill.data.table import Annotations
from yolox_distill.structures import LARGEST_STRIDE
from yolox_distill.text import listed, one_line

# In the input. A nano finds under a third of the boxes below the first, and hardly more from the second on.
_SMALLEST_SIDE, _NEEDED_SIDE = 10, 20
_FEWEST_BOXES = 10  # of a class that decides the size
_LEAST_CELLS = 2  # of the largest stride, along either side of an input
# Of the longer side. Below the first, the starters' size, large boxes get less exact too. Past the second, tiles pay.
_LEAST_CHOSEN_SIDE, _MOST_CHOSEN_SIDE = 416, 1920
_MOST_ENLARGED = 1.25
_MOST_IMAGES = 1000  # whose shapes stand for all
_FRAME_SIDE, _USUAL_OBJECTS = 1280, 10  # assumed where there is no data


@dataclass(frozen=True, eq=False)
class Aspect:
    """The shapes of a dataset's images, which may mix portrait and landscape, and the input sizes that suit them."""

    images: NDArray[Any]  # [n, 2]: heights and widths
    objects: int = _USUAL_OBJECTS  # in a crowded image, on which the time of NMS depends

    @classmethod
    def like(cls, size: Size) -> "Aspect":
        """Returns the aspect of camera frames that have the shape of this input."""
        return cls(np.array([size]) * _FRAME_SIDE // max(size))

    @property
    def typical(self) -> Size:
        """The height and width of the image with the median number of pixels."""
        height, width = self.images[np.argsort(self.images.prod(axis=1))[len(self.images) // 2]].tolist()
        return height, width

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        """The input sizes to choose from, smallest first: for each longer side, the one with the least padding.

        They end a little past the images' own pixels.
        """
        sizes = list[Size]()
        for size in self._least_padded():
            if sizes and self._enlargement(sizes[-1]) >= 1 and self._enlargement(size) > _MOST_ENLARGED:
                break
            # Rounding may keep the other side, and so the scale, where it was.
            if not sizes or (_scales(self.images, size) > _scales(self.images, sizes[-1])).mean() >= 0.25:
                sizes.append(size)
        return tuple(sizes)

    @property
    def full_size(self) -> Size:
        """The smallest input size that shrinks few of the images."""
        return next(size for size in self.sizes if self._enlargement(size) >= 1)

    def within(self, side: float) -> Size | None:
        """Returns the largest input size with no longer side than this, or None."""
        return next((size for size in reversed(self.sizes) if max(size) <= side), None)

    def _enlargement(self, size: Size) -> float:
        return float(np.quantile(_scales(self.images, size), 0.25))

    def _least_padded(self) -> Iterator[Size]:
        ratios = self.images[:, 1] / self.images[:, 0]
        for longer in count(_LEAST_CELLS):
            others = range(longer, _LEAST_CELLS - 1, -1)
            cells = np.array([shape for other in others for shape in ((other, longer), (longer, other))])
            # The input's pixels for each of an image's. Their mean favours neither of two equally common shapes.
            stretch = (cells[:, 1] / cells[:, 0])[:, None] / ratios
            rows, columns = cells[np.maximum(stretch, 1 / stretch).mean(axis=1).argmin()].tolist()
            yield LARGEST_STRIDE * rows, LARGEST_STRIDE * columns


@dataclass(frozen=True)
class SmallClass:
    """A class whose boxes are too small to be found at some input size."""

    name: str
    side: float  # of its median box, in that input
    needs: Size  # the input size at which it can be found, or else the one that keeps all of the images' pixels


def aspect(table: Annotations) -> Aspect:
    """Returns the shapes of the table's images."""
    rows = np.linspace(0, len(table) - 1, min(len(table), _MOST_IMAGES)).round().astype(int)
    return Aspect(table.sizes[rows].astype(np.int64), int(np.quantile(np.diff(table.offsets), 0.9)))


def box_sides(table: Annotations, size: Size | None = None) -> NDArray[Any]:
    """Returns the side of each row's box: in its image, or once that is fitted into an input of this size."""
    sides = np.sqrt((table.boxes[:, 2:] - table.boxes[:, :2]).clip(0).prod(axis=1, dtype=np.float64))
    return np.asarray(sides * _scales(table.sizes, size)[table.owners] if size else sides)


def sides_by_class(table: Annotations, size: Size | None = None) -> dict[str, NDArray[Any]]:
    """Returns the sides of the boxes that training learns from, for each class that has any."""
    learnt = table.learnt
    labels, sides = table.labels[learnt], box_sides(table, size)[learnt]
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return {table.classes[at]: own for at, own in zip(present, np.split(sides[order], starts[1:]), strict=False)}


def needed_size(table: Annotations) -> Size:
    """Returns the smallest input size at which each class's median box can be found well, within the images' pixels."""
    shapes = aspect(table)
    sides = sides_by_class(table, shapes.full_size).values()
    deciding = [own for own in sides if len(own) >= _FEWEST_BOXES] or sides
    share = max((_NEEDED_SIDE / float(np.median(own)) for own in deciding), default=1.0)
    longer = min(max(*_first_with(shapes, share), _LEAST_CHOSEN_SIDE), _MOST_CHOSEN_SIDE, max(shapes.full_size))
    return shapes.within(longer) or shapes.sizes[0]


def too_small(table: Annotations, size: Size) -> list[SmallClass]:
    """Returns the classes whose median box is too small to be found at this input size, the smallest first."""
    medians = {name: float(np.median(sides)) for name, sides in sides_by_class(table, size).items()}
    names = sorted((name for name, side in medians.items() if side < _SMALLEST_SIDE), key=medians.__getitem__)
    if not names:
        return []
    shapes = aspect(table)
    in_full = sides_by_class(table, shapes.full_size)
    needs = (_first_with(shapes, _NEEDED_SIDE / float(np.median(in_full[name]))) for name in names)
    return [SmallClass(name, medians[name], own) for name, own in zip(names, needs, strict=True)]


def too_small_warning(table: Annotations, size: Size) -> str | None:
    """Returns one line that names those classes, each with the size that it needs, or None if there are none."""

    def described(one: SmallClass) -> str:
        helps = one.needs[0] > size[0] or one.needs[1] > size[1]
        return f"{one.name} ({one.side:.1f} px, {'needs {}x{}'.format(*one.needs) if helps else 'needs closer images'})"

    classes = [described(one) for one in too_small(table, size)]
    return one_line(f"Too small to find at {size[0]}x{size[1]} px: {listed(classes, 3)}") if classes else None


def _scales(images: NDArray[Any], size: Size) -> NDArray[Any]:
    return np.asarray((np.array(size) / images).min(axis=1))


def _first_with(shapes: Aspect, share: float) -> Size:
    """Returns the first size that shows the images at this share of their scale in the full size, or else that size."""
    full = shapes.full_size
    scales = _scales(shapes.images, full)
    # The allowance is for rounding, where the share is met exactly.
    return next(s for s in shapes.sizes if s == full or np.median(_scales(shapes.images, s) / scales) >= share - 1e-9)
