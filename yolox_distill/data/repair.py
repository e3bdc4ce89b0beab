"""The checks and repairs that turn any format's draft into the annotation table."""

import re
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.box_order import check_box_order
from yolox_distill.data.classes import match_names
from yolox_distill.data.draft import NO_BOX_NOTE, ORPHAN_NOTE, Draft, require_few_boxes
from yolox_distill.data.images import (
    MAX_PIXELS,
    Header,
    InaccessibleImage,
    OversizedImage,
    Size,
    UnreadableImage,
    read_header,
    refuse_unscaled,
    too_many_lost,
)
from yolox_distill.data.table import Annotations, TextColumn, repeated_rows
from yolox_distill.errors import UserError, suggestion

# Opening every file of a large split takes longer than parsing it, so the rest are opened only if
# one of this many disagrees with its declared size.
SPOT_CHECKS = 1000
CROWD_NOTE = "crowd regions, neither trained on nor scored unless use_crowds is set"
_NOMINAL_SIDE = 640
_SIZEABLE = 100  # pixels in a box
_ROUNDING = 0.05  # pixels by which a box can pass the edge just through the digits it was written with
_BACKGROUND_WORD = re.compile(r"background|negative|(?<![a-z])(?:bg|neg|empty|null|no.?objects?)(?![a-z])")
_FEW_RENAMED = 3


class NoBoxes(UserError):
    """A split without a single box."""


def validate(draft: Draft, classes: tuple[str, ...]) -> Annotations:
    """Returns the annotation table of a draft. Whatever is skipped or repaired is added to the draft's notes."""
    _require_images(draft)
    _require_boxes(draft)
    _require_labels(draft)
    labels = _match_labels(draft, classes)
    frames = _settle_frames(draft)
    boxes, kept = _fit_boxes(draft, labels, frames)

    rows = np.flatnonzero(kept)
    rows = rows[np.argsort(draft.images[rows], kind="stable")]
    counts = np.bincount(draft.images[rows], minlength=len(draft.paths))[draft.found]
    areas = np.where(_credible_areas(draft), draft.areas, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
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
        raise NoBoxes(f"{draft.origin} has no boxes. Export the dataset with its labels.{draft.notes.as_lines()}")
    broken = ~np.isfinite(draft.boxes).all(axis=1)
    if broken.any():
        raise UserError(f"{draft.where(int(broken.argmax()))}: a box needs four finite numbers. Correct it.")
    counts = np.bincount(draft.images)
    require_few_boxes(int(counts.max()), f"{draft.paths[counts.argmax()]} in {draft.origin}")
    if (lost := draft.notes.get(NO_BOX_NOTE)) and too_many_lost(lost.count, lost.count + len(draft.boxes)):
        raise UserError(
            f"{lost.example}: this object has no box, and {lost.count:,} such would count as background. Export the "
            "dataset with a box for each object."
        )


def _require_images(draft: Draft) -> None:
    missing = np.flatnonzero(~draft.found)
    if not len(missing):
        return
    first = draft.paths[missing[0]]
    orphaned = ~draft.found[draft.images]
    if too_many_lost(len(missing), len(draft.paths)) or (orphaned.size and orphaned.all()):
        raise UserError(
            f"{len(missing):,} of the {len(draft.paths):,} images of {draft.origin} are missing, the first "
            f"being {first}. Put the images, or a link to their folder, inside the dataset's folder, or remove "
            f"their entries from its annotations and lists.{draft.notes.as_lines()}"
        )
    draft.notes.add("missing images, skipped", first, len(missing))
    _note_rows(draft, "boxes of missing images, skipped", orphaned)


def _require_labels(draft: Draft) -> None:
    """Stops where the images without an annotation file are too many to be background.

    Those whose folder or name calls them background do not count, unless images with boxes are called the same.
    """
    if not draft.unlabelled:
        return
    taken = {name for image in np.unique(draft.images) for name in _background_names(draft.paths[image])}
    doubtful = [path for path in draft.unlabelled if not _background_names(path) - taken]
    total = int(draft.found.sum()) - len(draft.unlabelled) + len(doubtful)
    orphans = draft.notes.get(ORPHAN_NOTE)
    # As many files left over on both sides are pairs whose names have come apart.
    renamed = orphans and min(orphans.count, len(doubtful)) > max(_FEW_RENAMED, total / 4)
    if 2 * len(doubtful) > total or renamed:
        raise UserError(
            f"{len(doubtful):,} of the {int(draft.found.sum()):,} images of {draft.origin} have no label file, the "
            f"first being {doubtful[0]}, so their objects would count as background. Add the labels under the names "
            "of the images, or remove the images. If they do show no objects, give each a label file without boxes, "
            f"or move them into a folder called backgrounds within the split.{draft.notes.as_lines()}"
        )


def _background_names(path: str) -> set[str]:
    """Returns the folders along the path that speak of background, and such words in the file's name."""
    *folders, name = PurePath(path.lower()).parts
    return {*(f"{folder}/" for folder in folders if _BACKGROUND_WORD.search(folder)), *_BACKGROUND_WORD.findall(name)}


def _match_labels(draft: Draft, classes: tuple[str, ...]) -> NDArray[np.int32]:
    matches = match_names(draft.names, classes)
    labels = np.array(matches, dtype=np.int32)[draft.labels]
    if (labels < 0).any():
        row = int((labels < 0).argmax())
        name = draft.names[draft.labels[row]]
        raise UserError(
            f"{draft.where(row)}: the label {name!r} is not in the class list. Correct it, add it to the "
            f"list, or drop, merge or rename it with the setting class_map, as in {{{name!r}: None}}. "
            f"{suggestion(name, classes)}"
        )
    respelled = np.array([classes[match] != name for name, match in zip(draft.names, matches, strict=True)])
    _note_rows(draft, "labels matched to a class in another letter case", respelled[draft.labels])
    return labels


def _fit_boxes(
    draft: Draft, labels: NDArray[np.int32], frames: NDArray[np.int32]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Returns the boxes in pixels, clipped to their image, and which of them to keep."""
    present = draft.found[draft.images]
    edges = frames[draft.images][:, [1, 0, 1, 0]]
    boxes = draft.boxes * edges if draft.fractional else draft.boxes.copy()
    if not draft.fractional and np.abs(boxes).max() < 2 and (boxes % 1).any():
        raise UserError(
            f"{draft.where(0)}: every box lies within the first two pixels, so the coordinates seem to be "
            "fractions of the image. Multiply them by its width and height."
        )
    check_box_order(draft, edges)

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

    columns = labels, draft.crowd, draft.difficult, np.nan_to_num(draft.areas)  # two masks may share a box
    repeated = present & ~outside & repeated_rows(draft.images, draft.boxes, *columns)
    kept = present & ~outside & ~repeated
    _note_rows(draft, "duplicate rows, identical to an earlier one of their image, read once", repeated)
    _note_rows(draft, "boxes wholly outside their image, skipped", outside)
    _note_rows(draft, "boxes partly outside their image, clipped", kept & overhanging)
    _note_rows(draft, "boxes with swapped corners, put in order", kept & backwards)
    _note_rows(draft, "boxes with no area, scored but not trained on", kept & flat)
    _note_rows(draft, CROWD_NOTE, kept & draft.crowd & ~draft.difficult)
    _note_rows(draft, "difficult boxes, trained on but not scored", kept & draft.difficult & ~draft.crowd)
    _note_rows(
        draft, "regions marked ignore, not trained on and neither hit nor miss", kept & draft.crowd & draft.difficult
    )
    return boxes, kept


@np.errstate(over="ignore", invalid="ignore")
def _credible_areas(draft: Draft) -> NDArray[np.bool_]:
    """Returns which rows give an area that their object can have. Converters write 1, a fraction or the image's own."""
    given = draft.areas > 0
    if not given.any():
        return given
    sides = np.abs(draft.boxes[:, 2:] - draft.boxes[:, :2])
    own = sides.prod(axis=1)
    # A mask lies within its box, give or take the rounding of both, and is more than a dot in a sizeable one.
    wrong = given & ((draft.areas > 1.5 * (sides + 2).prod(axis=1)) | ((draft.areas <= 1) & (own >= _SIZEABLE)))
    values, counts = np.unique(draft.areas[given], return_counts=True)
    common = draft.areas == values[counts.argmax()]
    if 2 * counts.max() > given.sum() and own[common].max() > 1.5 * own[common].min():
        wrong |= common & ~np.isclose(draft.areas, own)
    thinner_than_a_line = given & (draft.areas < sides.max(axis=1) / 2)
    if 2 * (wrong | thinner_than_a_line).sum() > given.sum():
        wrong = given
    _note_rows(draft, "areas that are not those of their objects, taken from the box", wrong)
    return given & ~wrong


def _note_rows(draft: Draft, what: str, rows: NDArray[np.bool_]) -> None:
    if rows.any():
        draft.notes.add(what, draft.where(int(rows.argmax())), int(rows.sum()))


def _settle_frames(draft: Draft) -> NDArray[np.int32]:
    """Returns the height and width that each image's boxes refer to, from its declared size and its file."""
    found = np.flatnonzero(draft.found)
    declared = draft.found & (draft.sizes >= 1).all(axis=1)
    too_large = declared & (draft.sizes.clip(0, MAX_PIXELS + 1).prod(axis=1) > MAX_PIXELS)
    if too_large.any():
        raise UserError(
            f"{draft.origin} gives {draft.paths[too_large.argmax()]} more than {MAX_PIXELS:,} pixels. "
            "Correct its size, or cut the image into tiles."
        )
    frames = np.where(declared[:, None], draft.sizes, 0).round().astype(np.int32)
    reach = np.zeros((len(frames), 2))  # how far down and right an image's boxes go
    np.maximum.at(reach[:, 0], draft.images, draft.boxes[:, 3])
    np.maximum.at(reach[:, 1], draft.images, draft.boxes[:, 2])

    first = draft.found & ~declared
    first[found[:: -(-len(found) // SPOT_CHECKS)]] = True
    if not _compare_with_files(draft, np.flatnonzero(first), frames, reach):
        _compare_with_files(draft, np.flatnonzero(draft.found & ~first), frames, reach)
    return frames


def _compare_with_files(
    draft: Draft, images: NDArray[np.intp], frames: NDArray[np.int32], reach: NDArray[np.float64]
) -> bool:
    """Corrects `frames` for these images, and says whether every declared size was the file's."""
    agreed = True
    failures, deep = [], []
    for image in images:
        path, declared = draft.paths[image], (int(frames[image, 0]), int(frames[image, 1]))
        try:
            header = read_header(path)
        except (OversizedImage, InaccessibleImage):
            raise
        except UnreadableImage as error:
            failures.append(str(error))
            draft.notes.add("unreadable images, replaced in training and an error in scoring", error)
            if not all(declared):
                frames[image] = reach[image].clip(_NOMINAL_SIDE, MAX_PIXELS**0.5)
            continue
        deep += [path] if header.is_16_bit else []
        frames[image], remark = _choose_frame(declared, header, reach[image])
        agreed &= not all(declared) or declared in (header.upright, header.stored)
        if remark and not draft.fractional:
            draft.notes.add(remark, path)
    if 2 * len(failures) > len(images):
        raise UserError(f"Most images of {draft.origin} are unreadable. {failures[0]}")
    if too_many_lost(len(failures), len(images)):
        raise UserError(f"At least {len(failures):,} images of {draft.origin} are unreadable. {failures[0]}")
    refuse_unscaled(deep)
    return agreed


def _choose_frame(declared: Size, header: Header, reach: NDArray[np.float64]) -> tuple[Size, str | None]:
    if not all(declared):
        return header.upright, "images with no declared size, measured from the file"
    if declared == header.upright:
        return declared, None
    if declared == header.stored:
        return declared, "images labelled without their EXIF rotation, read unrotated"
    height, width = header.upright
    if declared == (width, height):
        return header.upright, "images whose declared sides are swapped, measured from the file"
    same_shape = abs(declared[0] * width - declared[1] * height) <= max(*declared, height, width)
    if reach.any() and _holds(declared, reach) and (same_shape or not _holds(header.upright, reach)):
        return declared, "images resized since they were labelled, scaled to fit their boxes"
    return header.upright, "images with a wrong declared size, measured from the file"


def _holds(size: Size, reach: NDArray[np.float64]) -> bool:
    return bool(reach[0] <= size[0] + 1 and reach[1] <= size[1] + 1)
