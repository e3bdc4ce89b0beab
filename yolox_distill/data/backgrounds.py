"""Telling background images from images whose labels are lost, where neither has an annotation file."""

import re
from pathlib import PurePath

import numpy as np

from yolox_distill.data.draft import Draft
from yolox_distill.errors import UserError

ORPHAN_NOTE = "label files with no image, skipped"
_BACKGROUND_WORD = re.compile(r"background|negative|(?<![a-z])(?:bg|neg|empty|null|no.?objects?)(?![a-z])")
_FEW = 3


def require_labels(draft: Draft) -> None:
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
    renamed = orphans and min(orphans.count, len(doubtful)) > max(_FEW, total / 4)
    if 2 * len(doubtful) > total or renamed:
        raise UserError(
            f"{len(doubtful):,} of the {int(draft.found.sum()):,} images of {draft.origin} have no label file, the "
            f"first being {doubtful[0]}, so their objects would count as background. Add the labels under the names "
            "of the images, or remove the images. If they do show no objects, give each a label file without boxes, "
            f"or move them into a folder called backgrounds within the split.{draft.notes.as_lines()}"
        )


def _background_names(path: str) -> set[str]:
    """The folders along the path that speak of background, and such words in the file's name."""
    *folders, name = PurePath(path.lower()).parts
    return {*(f"{folder}/" for folder in folders if _BACKGROUND_WORD.search(folder)), *_BACKGROUND_WORD.findall(name)}
