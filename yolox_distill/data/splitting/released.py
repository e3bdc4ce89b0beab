"""The splits that releases without image histories made, which are needed to resume and to score their runs."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath

import numpy as np

from yolox_distill.data.splitting.hold_out import photo_of
from yolox_distill.data.table import Annotations


def released_train_and_val(tables: Mapping[str, Annotations]) -> tuple[Annotations, Annotations]:
    """Returns all of train, with val or else test; or without either, train parted by the hashes of its names."""
    if scored := tables.get("val") or tables.get("test"):
        return tables["train"], scored
    table = tables["train"]
    groups, held = _photos_in_drawn_order(table), list[int]()
    labels = [np.concatenate([table.labels[table.rows(image)] for image in group]) for group in groups]
    labelled = [index for index, own in enumerate(labels) if len(own)]
    left = np.bincount(table.labels, minlength=len(table.classes))
    for index in dict.fromkeys([*labelled[:1], *range(len(groups))]):
        if len(held) >= min(0.15 * len(table), 5000) and left.sum() < len(table.labels):
            break
        taken = np.bincount(labels[index], minlength=len(left))
        if (taken < left)[labels[index]].all():
            held += groups[index]
            left -= taken
    return _parted(table, groups[labelled[0]] if left.sum() == len(table.labels) else held)


def released_unlabeled_and_val(table: Annotations) -> tuple[Annotations, Annotations]:
    """Returns a table without boxes parted likewise."""
    held = list[int]()
    for group in _photos_in_drawn_order(table)[:-1]:
        if len(held) < min(0.15 * len(table), 500):
            held += group
    return _parted(table, held)


def released_unlabeled(table: Annotations, scored: Iterable[Annotations]) -> Annotations:
    """Returns the table without the very files that are scored. Copies of them stayed."""

    def identity(path: Path) -> object:
        status = path.stat()
        return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()

    taken = {identity(path) for other in scored for path in map(Path, other.paths) if path.is_file()}
    return table.select([row for row, path in enumerate(table.paths) if identity(Path(path)) not in taken])


def _photos_in_drawn_order(table: Annotations) -> list[list[int]]:
    def draw(photo: str) -> tuple[bytes, str]:
        return hashlib.sha256(PurePath(photo).name.encode("utf-8", "surrogatepass")).digest(), photo

    photos = defaultdict(list)
    for row, path in enumerate(table.paths):
        photos[photo_of(path)].append(row)
    return [photos[photo] for photo in sorted(photos, key=draw)]


def _parted(table: Annotations, held: list[int]) -> tuple[Annotations, Annotations]:
    return table.select(sorted(set(range(len(table))).difference(held))), table.select(sorted(held))
