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
FEWEST_IMAGES = 5
_PERIOD = 100  # Of every so many numbered frames, one block is held out.
_NUMBER = re.compile(r"(\d{1,18})")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio's
_FEWEST_FRAMES = 10  # A number with fewer values, such as a camera's, counts no frames.


def held_out(table: Annotations, images: Signatures, is_learnt: NDArray[np.bool_], root: PurePath) -> list[int]:
    """Returns the rows to hold out, never those that are `is_learnt` already. It is empty if none can be.

    An image's side follows from its name and its folder's, so it stays as images are added and wherever `root` lies.
    """
    is_labelled = bool(len(table.labels))
    draws = _draws(images.paths, root)
    fewest = max(min(math.ceil(SHARE * len(table)), FEWEST_IMAGES), SHARE / 3 * len(table))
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


def _draws(paths: Sequence[str], root: PurePath) -> NDArray[np.float64]:
    """Returns a number from 0 to 1 for each image: a hash of its name, which rises along numbered frames."""
    draws = np.zeros(len(paths))
    for (folder, pattern), numbers in _sequences(paths).items():
        name = pattern if folder == root else f"{folder.name}/{pattern}"
        start = int.from_bytes(hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()[:4], "big") / 2**32
        period = _PERIOD * _stride(list(numbers.values()))
        draws[list(numbers)] = [(start + number % period / period) % 1 for number in numbers.values()]
    return draws


def _sequences(paths: Sequence[str]) -> dict[tuple[PurePath, str], dict[int, int]]:
    """Returns each image's frame number, or 0, under its folder and the rest of its name."""
    alike: dict[tuple[PurePath, tuple[str, ...]], dict[int, list[str]]] = defaultdict(dict)
    for row, path in enumerate(map(PurePath, paths)):
        name = path.name.partition(".rf.")[0] if ".rf." in path.name else path.stem
        parts = _NUMBER.split(_UPLOAD_PREFIX.sub("", name))  # text and numbers in turn
        alike[path.parent, tuple(parts[::2])][row] = parts
    sequences: dict[tuple[PurePath, str], dict[int, int]] = defaultdict(dict)
    for (folder, texts), names in alike.items():
        places = range(1, 2 * len(texts) - 1, 2)
        counting = [at for at in places if len({parts[at] for parts in names.values()}) >= _FEWEST_FRAMES]
        at = max(counting or places, default=0)
        for row, parts in names.items():
            # Without the later numbers, so that all cameras' views of one moment stay together.
            pattern = f"{''.join(parts[:at])}#{'#'.join(parts[at + 1 :: 2])}" if at else parts[0]
            sequences[folder, pattern][row] = int(parts[at]) if at else 0
    return sequences


def _stride(numbers: Sequence[int]) -> int:
    """Returns about the step of frames that were taken at even intervals, and else 1.

    It is a power of 4, so that it seldom changes when frames are added in between.
    """
    gaps = np.diff(np.unique(numbers))
    if len(gaps) < FEWEST_IMAGES:
        return 1
    usual = int(np.median(gaps))
    return 4 ** ((usual.bit_length() - 1) // 2) if np.mean(np.abs(gaps - usual) <= usual / 5) > 0.5 else 1
