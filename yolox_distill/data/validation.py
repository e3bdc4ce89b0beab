"""The checks and repairs that turn any format's draft into the annotation table."""

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.classes import match_names
from yolox_distill.data.draft import Draft
from yolox_distill.data.frames import settle_frames
from yolox_distill.data.limits import MAX_BOXES
from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.errors import UserError, suggestion

_ROUNDING = 0.05  # pixels by which a box can pass the edge just through the digits it was written with


class NoBoxes(UserError):
    """A split without a single box."""


def validate(draft: Draft, classes: tuple[str, ...]) -> Annotations:
    """The table of a draft. Whatever is skipped or repaired is added to the draft's notes."""
    _require_images(draft)
    _require_boxes(draft)
    labels = _match_labels(draft, classes)
    frames = settle_frames(draft)
    boxes, kept = _fit_boxes(draft, frames)

    rows = np.flatnonzero(kept)
    rows = rows[np.argsort(draft.images[rows], kind="stable")]
    counts = np.bincount(draft.images[rows], minlength=len(draft.paths))[draft.found]
    areas = np.where(draft.areas > 0, draft.areas, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    return Annotations(
        classes=classes,
        paths=TextColumn(path for path, found in zip(draft.paths, draft.found, strict=True) if found),
        sizes=frames[draft.found],
        offsets=np.concatenate([[0], np.cumsum(counts)]),
        boxes=boxes[rows].astype(np.float32),
        labels=labels[rows],
        areas=areas[rows].clip(max=np.finfo(np.float32).max).astype(np.float32),
        crowd=draft.crowd[rows],
        difficult=draft.difficult[rows],
    )


def _require_boxes(draft: Draft) -> None:
    if not len(draft.boxes):
        findings = "".join(f"\n  {note}" for note in draft.notes)
        raise NoBoxes(f"{draft.origin} has no boxes. Export the dataset with its labels.{findings}")
    broken = ~np.isfinite(draft.boxes).all(axis=1)
    if broken.any():
        raise UserError(f"{draft.where(int(broken.argmax()))}: a box needs four finite numbers. Correct it.")
    counts = np.bincount(draft.images)
    if counts.max() > MAX_BOXES:
        raise UserError(
            f"{draft.origin} gives {draft.paths[counts.argmax()]} {counts.max():,} boxes, and the limit is "
            f"{MAX_BOXES:,}. Cut the image into tiles."
        )


def _require_images(draft: Draft) -> None:
    missing = np.flatnonzero(~draft.found)
    if not len(missing):
        return
    first = draft.paths[missing[0]]
    orphaned = ~draft.found[draft.images]
    if 2 * len(missing) > len(draft.paths) or (orphaned.size and orphaned.all()):
        raise UserError(
            f"{len(missing):,} of the {len(draft.paths):,} images of {draft.origin} are missing, the first "
            f"being {first}. Put the images, or a link to their folder, inside the dataset's folder."
        )
    draft.notes.add("missing images, skipped", first, len(missing))
    _note_rows(draft, "boxes of missing images, skipped", orphaned)


def _match_labels(draft: Draft, classes: tuple[str, ...]) -> NDArray[np.int32]:
    matches = match_names(draft.names, classes)
    labels = np.array(matches, dtype=np.int32)[draft.labels]
    if (labels < 0).any():
        row = int((labels < 0).argmax())
        name = draft.names[draft.labels[row]]
        raise UserError(
            f"{draft.where(row)}: the label {name!r} is not in the class list. Correct it, or add it to the "
            f"list. {suggestion(name, classes)}"
        )
    respelled = np.array([classes[match] != name for name, match in zip(draft.names, matches, strict=True)])
    _note_rows(draft, "labels matched to a class in another letter case", respelled[draft.labels])
    return labels


def _fit_boxes(draft: Draft, frames: NDArray[np.int32]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The boxes in pixels, clipped to their image, and which of them to keep."""
    present = draft.found[draft.images]
    edges = frames[draft.images][:, [1, 0, 1, 0]]
    boxes = draft.boxes * edges if draft.fractional else draft.boxes.copy()
    if not draft.fractional and np.abs(boxes).max() < 2 and (boxes % 1).any():
        raise UserError(
            f"{draft.where(0)}: every box lies within the first two pixels, so the coordinates seem to be "
            "fractions of the image. Multiply them by its width and height."
        )

    backwards = (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
    boxes[backwards] = np.sort(boxes[backwards].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    flat = (boxes[:, 2:] == boxes[:, :2]).any(axis=1)
    overhanging = ((boxes < -_ROUNDING) | (boxes > edges + _ROUNDING)).any(axis=1)
    np.clip(boxes, 0, edges, out=boxes)
    outside = present & overhanging & ~flat & (boxes[:, 2:] == boxes[:, :2]).any(axis=1)
    if 2 * outside.sum() > present.sum():
        raise UserError(
            f"{draft.where(int(outside.argmax()))}: this box, like most, lies outside its image. Check the "
            "order and the unit of the coordinates, and that these are the images that were labelled."
        )

    kept = present & ~outside
    _note_rows(draft, "boxes wholly outside their image, skipped", outside)
    _note_rows(draft, "boxes partly outside their image, clipped", kept & overhanging)
    _note_rows(draft, "boxes with swapped corners, put in order", kept & backwards)
    _note_rows(draft, "boxes with no area, scored but not trained on", kept & flat)
    _note_rows(draft, "crowd regions, neither trained on nor scored", kept & draft.crowd)
    _note_rows(draft, "difficult boxes, trained on but not scored", kept & draft.difficult)
    return boxes, kept


def _note_rows(draft: Draft, what: str, rows: NDArray[np.bool_]) -> None:
    if rows.any():
        draft.notes.add(what, draft.where(int(rows.argmax())), int(rows.sum()))
