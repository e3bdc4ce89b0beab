"""The frame that each image's boxes were drawn in, from the declared sizes and the files' headers."""

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.draft import Draft
from yolox_distill.data.images import Header, OversizedImage, UnreadableImage, read_header
from yolox_distill.data.limits import MAX_PIXELS
from yolox_distill.errors import UserError

# Opening every file of a large split takes longer than parsing it, so the rest are opened only if
# one of this many disagrees with its declared size.
SPOT_CHECKS = 1000
_NOMINAL_SIDE = 640

Size = tuple[int, int]


def settle_frames(draft: Draft) -> NDArray[np.int32]:
    """Height and width for each image that was found."""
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
    failures = []
    for image in images:
        path, declared = draft.paths[image], (int(frames[image, 0]), int(frames[image, 1]))
        try:
            header = read_header(path)
        except OversizedImage:
            raise
        except UnreadableImage as error:
            failures.append(str(error))
            draft.notes.add("unreadable images, replaced in training and missed in scoring", path)
            if not all(declared):
                frames[image] = reach[image].clip(_NOMINAL_SIDE, MAX_PIXELS**0.5)
            continue
        frames[image], remark = _choose_frame(declared, header, reach[image])
        agreed &= not all(declared) or declared in (header.upright, header.stored)
        if remark and not draft.fractional:
            draft.notes.add(remark, path)
    if 2 * len(failures) > len(images):
        raise UserError(f"Most images of {draft.origin} are unreadable. {failures[0]}")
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
