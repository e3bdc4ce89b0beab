"""The settings `class_map` and `use_crowds`, which change a table's labels after it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from yolox_distill.data.classes import class_name, match_names
from yolox_distill.data.repair import NoBoxes
from yolox_distill.data.table import Annotations, repeated_rows
from yolox_distill.errors import UserError, suggestion

ClassMap = Mapping[str, str | None]


def mapped_names(names: Sequence[str], class_map: ClassMap) -> list[str | None]:
    """Returns each name as `class_map` renames it, or None where it drops the class. A key may match no name."""
    mapped: list[str | None] = list(names)
    for index, target in zip(match_names(list(map(class_name, class_map)), names), class_map.values(), strict=True):
        if index >= 0:
            mapped[index] = None if target is None else class_name(target)
    return mapped


def network_names(
    names: Sequence[str] | None, count: int, unmapped: Sequence[str], classes: Sequence[str], class_map: ClassMap
) -> list[str | None] | None:
    """Returns what a network's classes are called under `class_map`, or None if it has no names and gets none.

    Names that are the mapped `classes` already stay. A nameless network is taken for one of the `unmapped` classes
    where it has as many, and not as many as the mapped ones.
    """
    if not names:
        return mapped_names(unmapped, class_map) if len(classes) != count == len(unmapped) else None
    is_mapped = set(names) == set(classes) != set(unmapped)
    return list(names) if is_mapped else mapped_names(names, class_map)


class Relabelling:
    """Drops, merges and renames the classes `names`, alike in every table that it is applied to.

    `classes` orders the mapped classes; without it, each takes the position of the first class that maps to it.
    """

    def __init__(
        self, names: Sequence[str], class_map: ClassMap, classes: tuple[str, ...] | None, use_crowds: bool
    ) -> None:
        for key, target in class_map.items():
            if match_names([class_name(key)], names) == [-1]:
                advice = suggestion(class_name(key), names)
                raise UserError(f"class_map names {key!r}, which is not a class of the data. {advice}")
            if target is not None and (not isinstance(target, str | int) or not class_name(target)):
                raise UserError(f"class_map gives {key!r} the name {target!r}. Give it one name, or None to drop it.")
        self.use_crowds = use_crowds
        self._mapped = mapped_names(names, class_map)
        self.classes = classes or tuple(dict.fromkeys(name for name in self._mapped if name is not None))
        if not self.classes:
            raise UserError("class_map drops every class. Keep at least one.")

    def apply(self, table: Annotations, split: str) -> Annotations:
        """Returns the relabelled table. An image that loses its boxes stays, as background."""
        table = table.keeping(np.array([name is not None for name in self._mapped])[table.labels])
        if not len(table.labels):
            raise NoBoxes(f"class_map drops every box of the {split} split. Keep a class that it has.")
        labels = np.array(match_names([name or "" for name in self._mapped], self.classes), np.int32)[table.labels]
        if (labels < 0).any():
            name = str(self._mapped[table.labels[labels.argmin()]])
            raise UserError(
                f"The {split} split has boxes of {name!r} after class_map, and class_names lacks it. Add it there, or "
                f"drop, merge or rename it in class_map. {suggestion(name, self.classes)}"
            )
        crowd = table.ignore_regions if self.use_crowds else table.crowd
        table = replace(table, classes=self.classes, labels=labels, crowd=crowd)
        # An object that had a box in each of two merged classes now has the same one twice.
        return table.keeping(~repeated_rows(table.owners, table.boxes, labels, crowd, table.difficult))
