"""Parting a dataset's images into those to learn from and those to score, with no picture on both sides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.splitting.copies import find_copies
from yolox_distill.data.splitting.history import ImageHistory, learnt_by_any
from yolox_distill.data.splitting.hold_out import FEWEST_IMAGES, SHARE, held_out
from yolox_distill.data.splitting.signatures import ReadPixels, Signatures, signatures_of
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError


@dataclass(frozen=True, eq=False)
class Images:
    """A table together with the signatures of its images."""

    table: Annotations
    signatures: Signatures

    @classmethod
    def of(cls, table: Annotations, read_own: ReadPixels | None = None) -> "Images":
        return cls(table, signatures_of(table.paths, read_own))

    def __len__(self) -> int:
        return len(self.table)

    def where(self, kept: NDArray[np.bool_]) -> "Images":
        rows = np.flatnonzero(kept)
        return self if kept.all() else Images(self.table.select(rows.tolist()), self.signatures.select(rows))

    def marked(self, rows: Sequence[int]) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self)), rows)


class Partition(NamedTuple):
    """The images of a run: one part to learn from, one to choose checkpoints by, and one that chooses nothing."""

    train: Images
    val: Images
    test: Images | None = None


class Leak(NamedTuple):
    """An image to learn from that is also scored."""

    row: int
    split: str
    scored_path: str


def partition(splits: Mapping[str, Images], root: Path, histories: Sequence[ImageHistory] = ()) -> Partition:
    """Returns the parts of a run on these splits. Without a val split, a share of train is held out.

    Training loses its copies of scored images. Scoring loses what the networks with these `histories` have learnt.
    """
    scored = {split: images for split, images in splits.items() if split != "train"}
    train = without_leaks(splits["train"], scored, "training")
    if "val" in scored:
        val = without_learnt(scored["val"], histories, "val", "the teacher or the start")
    else:
        train, val = hold_out(train, root, histories)
        logger.info(
            f"The dataset has no val split, so {len(val)} of its {len(train) + len(val)} training images are held out "
            "for validation, the same ones in every run."
        )
        train = without_leaks(train, {"held-out": val}, "training")
    return Partition(train, val, _untouched(scored["test"], val, histories) if "test" in scored else None)


def hold_out(images: Images, root: Path, histories: Sequence[ImageHistory] = ()) -> tuple[Images, Images]:
    """Returns the images parted into train and val."""
    is_learnt = learnt_by_any(histories, images.signatures)
    is_held = images.marked(held_out(images.table, images.signatures, is_learnt, root))
    if is_learnt.any() and _are_too_few(int(is_held.sum()), SHARE * len(images)):
        raise UserError(
            "There is no val split, and too few images can be held out: the given weights were trained on "
            f"{is_learnt.sum()} of the {len(images)} images. Add a val split of other images, or train those weights "
            "again on this dataset."
        )
    if not is_held.any():
        raise UserError(
            f"There is no val split, and {images.table.paths[0]} comes with too few "
            f"{'labelled ' * bool(len(images.table.labels))}photos to hold some out. Add more, or a val split."
        )
    return images.where(~is_held), images.where(is_held)


def find_leaks(train: Images, scored: Mapping[str, Images]) -> list[Leak]:
    """Returns each image of `train` that is a scored image, or a copy of one, with the first such."""
    leaks: dict[int, Leak] = {}
    for split, images in scored.items():
        row_of = {path: row for row, path in enumerate(images.signatures.paths)}
        listed_twice = [(row, row_of[path]) for row, path in enumerate(train.signatures.paths) if path in row_of]
        for row, other in (*listed_twice, *find_copies(train.signatures, images.signatures)):
            leaks.setdefault(row, Leak(row, split, images.table.paths[other]))
    return sorted(leaks.values())


def without_leaks(train: Images, scored: Mapping[str, Images], kind: str) -> Images:
    """Returns `train` without the pictures that are also scored, and says how many those are."""
    leaks = find_leaks(train, scored)
    if not leaks:
        return train
    splits = " or ".join(dict.fromkeys(leak.split for leak in leaks))
    example = f"{train.table.paths[leaks[0].row]} is {leaks[0].scored_path}"
    kept = train.where(~train.marked([leak.row for leak in leaks]))
    if not len(kept) or (train.table.learnt.any() and not kept.table.learnt.any()):
        which = "labelled " * bool(len(kept))
        raise UserError(
            f"Every {which}{kind} image is also a {splits} image, so scores would mean nothing: {example}. Give each "
            "its own images. If a dataset names only its train split, a share of that is held out for validation."
        )
    logger.warning(
        f"{len(leaks)} of {len(train)} {kind} images are left out, being copies of {splits} images: {example}"
    )
    return kept


def without_learnt(scored: Images, histories: Sequence[ImageHistory], split: str, learner: str) -> Images:
    """Returns the images that no network with these histories has learnt from, and says how many are left out."""
    is_learnt = learnt_by_any(histories, scored.signatures)
    if not is_learnt.any():
        return scored
    kept, first = scored.where(~is_learnt), scored.table.paths[int(is_learnt.argmax())]
    if kept.table.crowd.all() or _are_too_few(len(kept), len(scored)):
        raise UserError(
            f"Too few {split} images are left to score: {learner} was trained on {is_learnt.sum()} of the "
            f"{len(scored)}, such as {first}. "
            f"Give the {split} split other images, or train those weights again without these."
        )
    logger.warning(
        f"{is_learnt.sum()} of {len(scored)} {split} images are left out of the scores, because {learner} was trained "
        f"on them. The first: {first}"
    )
    return kept


def _are_too_few(left: int, usual: float) -> bool:
    """Returns whether leaving images out has made a split so small that its score is chance."""
    return left < min(FEWEST_IMAGES, usual / 2)


def _untouched(test: Images, val: Images, histories: Sequence[ImageHistory]) -> Images | None:
    """Returns the test images that neither taught nor chose anything, or None if no box is left."""
    is_used = learnt_by_any(histories, test.signatures)
    is_used |= test.marked([leak.row for leak in find_leaks(test, {"val": val})])
    if is_used.any():
        logger.info(f"{is_used.sum()} of {len(test)} test images are val images, or known to the teacher or the start")
    kept = test.where(~is_used)
    return None if kept.table.crowd.all() else kept
