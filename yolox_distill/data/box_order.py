"""Noticing that the four numbers of each box are not in the order that their format prescribes."""

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.draft import BoxOrder, Draft
from yolox_distill.errors import UserError

_WORDS: dict[BoxOrder, str] = {
    "corners": "corners (x1, y1, x2, y2)",
    "size": "a corner and a size (x, y, width, height)",
    "centre": "a centre and a size (x, y, width, height)",
}
_SLACK = 0.02  # of the image's side, by which a box may overhang and still fit
_SUSPECT_SHARE = 0.25
# How many boxes make it certain; and how many, where their areas speak for the written order.
_ENOUGH, _ENOUGH_AGAINST_AREAS = 8, 50

Boxes = NDArray[np.float64]


@np.errstate(over="ignore", invalid="ignore")
def check_box_order(draft: Draft, edges: NDArray[np.int32]) -> None:
    """Stops, or notes the suspicion, if another order explains the boxes. `edges` is each row's image as x, y, x, y.

    The evidence is the areas in the file, or that many boxes do not fit their image and in another order all do.
    """
    rows = np.flatnonzero(draft.found[draft.images])
    boxes, areas, limits = draft.boxes[rows], draft.areas[rows], 1 if draft.fractional else edges[rows]
    explained = _has_area(boxes, areas)
    if draft.order == "size" and 2 * explained.sum() < len(rows):
        telling = _has_area(_as_written(boxes, "size"), areas) & ~explained
        if 2 * telling.sum() > len(rows):
            raise _refusal(draft, rows[telling.argmax()], "corners", "as their 'area' shows")

    misfits = ~_fits(boxes, limits)
    if misfits.sum() < max(_SUSPECT_SHARE * len(rows), 2):
        return
    numbers, row = _as_written(boxes, draft.order), rows[misfits.argmax()]
    for order in (order for order in _WORDS if _fits(_as_corners(numbers, order), limits).all()):
        # A camera whose objects leave at one edge gives boxes that would all fit if they were centred.
        certain = "corners" in (order, draft.order) or _overhang_on_both_axes(boxes, limits)
        if certain and len(rows) >= (_ENOUGH_AGAINST_AREAS if explained.all() else _ENOUGH):
            evidence = f"as {misfits.sum():,} of {len(rows):,} boxes do not fit their image, and read so all do"
            raise _refusal(draft, row, order, evidence)
        what = f"boxes that do not fit their image, but would if they were {_WORDS[order]}: check the order"
        draft.notes.add(what, draft.where(row), int(misfits.sum()))
        return


def _refusal(draft: Draft, row: int, order: BoxOrder, evidence: str) -> UserError:
    return UserError(
        f"{draft.where(row)}: the boxes seem to be written as {_WORDS[order]}, {evidence}. This format needs "
        f"{_WORDS[draft.order]}. Convert them; if they are right, clip them to their images and correct any areas."
    )


def _has_area(boxes: Boxes, areas: Boxes) -> NDArray[np.bool_]:
    """Returns whether each area is that of its box, with or without the pixel that some tools add to each side."""
    sides = boxes[:, 2:] - boxes[:, :2]
    close = (np.isclose((sides + pixel).prod(axis=1), areas, rtol=0.01, atol=1) for pixel in (0, 1))
    return np.asarray(np.logical_or(*close) & (sides > 0).all(axis=1) & (areas > 1))


def _fits(boxes: Boxes, limits: NDArray[np.int32] | int) -> NDArray[np.bool_]:
    return np.asarray(~_beyond(boxes, limits).any(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1))


def _overhang_on_both_axes(boxes: Boxes, limits: NDArray[np.int32] | int) -> bool:
    """Returns whether several boxes overhang only sideways, and several only up or down."""
    beyond = _beyond(boxes, limits)
    across, down = beyond[:, 0] | beyond[:, 2], beyond[:, 1] | beyond[:, 3]
    return bool(min((across & ~down).sum(), (down & ~across).sum()) >= 2)


def _beyond(boxes: Boxes, limits: NDArray[np.int32] | int) -> NDArray[np.bool_]:
    """Returns which coordinates lie outside their image."""
    return ~((boxes >= -_SLACK * limits) & (boxes <= (1 + _SLACK) * limits))


def _as_written(boxes: Boxes, order: BoxOrder) -> Boxes:
    start, size = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    return boxes if order == "corners" else np.hstack([start + size / 2 * (order == "centre"), size])


def _as_corners(numbers: Boxes, order: BoxOrder) -> Boxes:
    start = numbers[:, :2] - numbers[:, 2:] / 2 * (order == "centre")
    return numbers if order == "corners" else np.hstack([start, start + numbers[:, 2:]])
