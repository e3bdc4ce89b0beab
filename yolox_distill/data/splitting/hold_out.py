"""Choosing the images to validate on where a dataset has no val split."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.splitting.copies import find_copies
from yolox_distill.data.splitting.signatures import Signatures
from yolox_distill.data.table import Annotations

SHARE = 0.15
MAX_IMAGES = 5000
MAX_UNLABELED_IMAGES = 500
_FEWEST_IMAGES = 5
_PERIOD = 100  # Of every so many numbered frames, one block is held out.
_LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)


def held_out(table: Annotations, images: Signatures, is_learnt: NDArray[np.bool_]) -> list[int]:
    """Returns the rows to hold out, never those that are `is_learnt` already. It is empty if none can be.

    An image's side follows from its own file name, so it stays as images are added and wherever the dataset lies.
    """
    is_labelled = bool(len(table.labels))
    draws = _draws(images.paths)
    fewest = min(math.ceil(SHARE * len(table)), _FEWEST_IMAGES)
    most = min(math.ceil(2 * SHARE * len(table)), MAX_IMAGES if is_labelled else MAX_UNLABELED_IMAGES)
    groups = sorted(_groups(images, most), key=lambda group: (draws[group[0]], PurePath(images.paths[group[0]]).name))
    wanted = np.clip(sum(len(group) for group in groups if draws[group[0]] < SHARE), fewest, most)
    free = [group for group in groups if not is_learnt[group].any()]
    labels = [np.concatenate([table.labels[table.rows(image)] for image in group]) for group in free]

    everything = np.bincount(table.labels, minlength=len(table.classes))
    left, held = everything.copy(), list[int]()
    for group, own in zip(free, labels, strict=True):
        is_full, can_be_scored = len(held) >= wanted, not is_labelled or left.sum() < everything.sum()
        if is_full and can_be_scored:
            break
        taken = np.bincount(own, minlength=len(left))
        keeps_every_class = (taken < left)[own].all()
        if keeps_every_class and len(held) + len(group) < len(table) and (len(own) or not is_full):
            held += group
            left -= taken
    if is_labelled and left.sum() == everything.sum():  # Each class has one photo, so training must spare a class.
        held = next((group for group, own in zip(free, labels, strict=True) if 0 < len(own) < left.sum()), [])
    return sorted(held)


def photo_of(path: str) -> str:
    """Returns one text for the augmented versions that Roboflow makes of a photo, and else the path."""
    photo, marker, _ = PurePath(path).name.partition(".rf.")
    return photo if marker else path


def _groups(images: Signatures, largest: int) -> list[list[int]]:
    """Returns the rows that must stay on one side, each group's shortest name first.

    They are copies of one picture, or Roboflow's crops and rotations of a photo, which only their names give away.
    A group that is too large to hold out, such as a slow video or photos that were all called `image`, is broken up.
    """
    first_of: dict[str, int] = {}
    by_name = [(row, first_of.setdefault(photo_of(path), row)) for row, path in enumerate(images.paths)]
    leaders = np.arange(len(images))
    for pairs in (find_copies(images), by_name):
        joined = _joined(leaders, pairs)
        leaders = np.where(np.bincount(joined)[joined] <= largest, joined, leaders)
    names, groups = [PurePath(path).name for path in images.paths], defaultdict(list)
    for row in sorted(range(len(images)), key=lambda row: (len(names[row]), names[row])):
        groups[leaders[row]].append(row)
    return list(groups.values())


def _joined(leaders: NDArray[np.int64], pairs: Sequence[tuple[int, int]]) -> NDArray[np.int64]:
    """Returns each row's leader once the groups of each pair are merged."""
    parents = leaders.tolist()

    def leader(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for first, second in pairs:
        parents[leader(first)] = leader(second)
    return np.array([leader(row) for row in range(len(parents))], dtype=np.int64)


def _draws(paths: Sequence[str]) -> NDArray[np.float64]:
    """Returns a number from 0 to 1 for each image: a hash of its name, which rises along numbered frames."""
    sequences: dict[object, dict[int, int]] = defaultdict(dict)
    for row, path in enumerate(map(PurePath, paths)):
        name = path.name.partition(".rf.")[0] if ".rf." in path.name else path.stem
        numbered = _LAST_NUMBER.fullmatch(name)
        pattern, number = (f"{numbered[1]}#{numbered[3]}", int(numbered[2])) if numbered else (name, 0)
        sequences[path.parent, pattern][row] = number
    draws = np.zeros(len(paths))
    for (_, pattern), numbers in sequences.items():
        start = int.from_bytes(hashlib.sha256(pattern.encode("utf-8", "surrogatepass")).digest()[:4], "big") / 2**32
        period = _PERIOD * _stride(list(numbers.values()))
        draws[list(numbers)] = [(start + number % period / period) % 1 for number in numbers.values()]
    return draws


def _stride(numbers: Sequence[int]) -> int:
    """Returns about the step of frames that were taken at even intervals, and else 1.

    It is a power of 4, so that it seldom changes when frames are added in between.
    """
    gaps = np.diff(np.unique(numbers))
    if len(gaps) < _FEWEST_IMAGES:
        return 1
    usual = int(np.median(gaps))
    return 4 ** ((usual.bit_length() - 1) // 2) if np.mean(np.abs(gaps - usual) <= usual / 5) > 0.5 else 1
