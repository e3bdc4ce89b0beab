"""The splits of a dataset: their names as people spell them, and a held-out share where validation is missing."""

import hashlib
import re
from collections import defaultdict
from pathlib import PurePath

import numpy as np

from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError

SPLITS = ("train", "val", "test")
_ALIASES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "minival", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# What is held out where there is no val split.
SHARE = 0.15
MAX_IMAGES = 5000
MAX_UNLABELED_IMAGES = 500


def split_called(name: str) -> str | None:
    """The split that this whole name stands for: `Valid` or `train2017`, but not `train_station`."""
    return _ALIASES.get(name.lower().rstrip("0123456789"))


def split_mentioned(name: str) -> str | None:
    """The split that the last such word of a name stands for, as in `instances_val2017`."""
    words = _WORD.findall(re.sub(r"(?i)trainval", "Train", name))
    return next((split for word in reversed(words) if (split := split_called(word))), None)


def without_split(name: str) -> str:
    """What the names of one export's splits have in common."""
    return _WORD.sub(lambda word: "" if split_called(word[0]) else word[0], name)


def photo_of(path: str) -> str:
    """The same text for the augmented copies that Roboflow makes of one photo, and else the path."""
    photo, marker, _ = PurePath(path).name.partition(".rf.")
    return photo if marker else path


def hold_out(table: Annotations) -> tuple[Annotations, Annotations]:
    """The table parted into train and val, by file names and labels: not by a seed or the dataset's location."""
    groups = _photos_in_drawn_order(table)
    labels = [np.concatenate([table.labels[table.rows(image)] for image in group]) for group in groups]
    labelled = [index for index, group_labels in enumerate(labels) if len(group_labels)]
    if len(labelled) < 2:
        raise UserError(
            f"There is no validation split, and {table.paths[0]} comes with too few labelled photos to hold "
            "some out. Label more images, or add a val split."
        )

    wanted = min(SHARE * len(table), MAX_IMAGES)
    left = np.bincount(table.labels, minlength=len(table.classes))
    held: list[int] = []
    # A labelled photo goes first, so that there is something to score.
    for index in dict.fromkeys([*labelled[:1], *range(len(groups))]):
        if len(held) >= wanted and left.sum() < len(table.labels):
            break
        taken = np.bincount(labels[index], minlength=len(left))
        if (taken < left)[labels[index]].all():  # training keeps a box of every class
            held += groups[index]
            left -= taken
    if left.sum() == len(table.labels):
        held = groups[labelled[0]]
    return _parted(table, held)


def hold_out_unlabeled(table: Annotations) -> tuple[Annotations, Annotations]:
    """A table without boxes parted into train and val, chosen as by `hold_out`."""
    groups, held = _photos_in_drawn_order(table), list[int]()
    if len(groups) < 2:
        raise UserError(f"{table.paths[0]} is the only photo, and one must be held out for validation. Add more.")
    for group in groups[:-1]:
        if len(held) < min(SHARE * len(table), MAX_UNLABELED_IMAGES):
            held += group
    return _parted(table, held)


def _photos_in_drawn_order(table: Annotations) -> list[list[int]]:
    photos = defaultdict(list)
    for image in range(len(table)):
        photos[photo_of(table.paths[image])].append(image)
    return [photos[photo] for photo in sorted(photos, key=_draw)]


def _parted(table: Annotations, held: list[int]) -> tuple[Annotations, Annotations]:
    return table.select(sorted(set(range(len(table))).difference(held))), table.select(sorted(held))


def _draw(photo: str) -> tuple[bytes, str]:
    return hashlib.sha256(PurePath(photo).name.encode("utf-8", "surrogatepass")).digest(), photo
