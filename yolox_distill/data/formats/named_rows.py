"""Text files, one for each image, whose rows are a class's name and corners in pixels: KITTI's and their like."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from yolox_distill.data.classes import class_name
from yolox_distill.data.draft import Draft, DraftBuilder, Layout
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.data.formats.per_image import FileFormat, per_image_layout
from yolox_distill.data.formats.text import is_number, parse_number, read_rows, skim_lines
from yolox_distill.data.formats.tree import Tree
from yolox_distill.data.formats.yolo import is_label_file
from yolox_distill.errors import UserError

# By how many numbers follow the name: where the corners start. KITTI has 14, and a score may follow.
_CORNERS_AT = {4: 0, 14: 3, 15: 3}
_UNLABELLED_REGION = "DontCare"


def find_named_rows(images: Finder) -> list[Path]:
    """Returns the label files of the folders whose first row starts with a name, or none if any holds YOLO rows."""
    found, empty = list[Path](), list[Path]()
    for _, group in groupby(images.tree.files({".txt"}), lambda file: file.parent):
        files = list(filter(is_label_file, group))
        own = [file for file in files if images.exists(file.name)]
        first = next((line for file in own for line in skim_lines(file)), None)
        if first is None:
            empty += own
            continue
        name, numbers, _ = _parted(first)
        if not name and len(numbers) >= 5:
            return []
        if name and len(numbers) >= 4 and not name.endswith(":"):  # KITTI's calib/ has rows such as "P0: 7.2e+02 ..."
            found += [file for file in files if images.exists(file.name) or _starts_with_a_box(file)]
    return found + empty if found else []


def named_rows_layout(tree: Tree, files: list[Path]) -> Layout:
    """Returns the layout of a dataset of these label files."""
    layout = per_image_layout(tree, _FORMAT, files)
    layout.readers = {split: partial(_with_regions_for_each_class, read) for split, read in layout.readers.items()}
    return layout


def _starts_with_a_box(file: Path) -> bool:
    return any(len(_parted(line)[1]) in _CORNERS_AT for line in skim_lines(file)[:1])


def _parted(row: str) -> tuple[str, list[str], list[str]]:
    """Returns a row's name, which may have spaces, the numbers after it, and its marks."""
    fields = [field.strip(",") for field in re.split(r"[\s;]+", row) if field.strip(",")]
    if len(fields) < 5 or not is_number(fields[-2]):  # its commas part the fields, and do not mark decimals
        fields = row.replace(",", " ").split()
    marks = [fields.pop()] if fields[-1:] == ["difficult"] else []
    start = len(fields)
    while start and is_number(fields[start - 1]):
        start -= 1
    return class_name(" ".join(fields[:start]).strip('"')), fields[start:], marks


def _parse(file: Path, builder: DraftBuilder) -> str:
    builder.add_image(f"the image of {file}", source=f"{file}, line")
    for number, row in read_rows(file):
        where, (name, numbers, marks) = f"{file}, line {number}", _parted(row)
        if not name or len(numbers) not in _CORNERS_AT:
            raise UserError(
                f"{where}: a row is a class's name and 'x1 y1 x2 y2', or KITTI's 15 fields, but this one "
                f"{f'ends in {len(numbers)} numbers' if name else 'has no name'}. Correct it."
            )
        corners = [parse_number(text, where) for text in numbers[_CORNERS_AT[len(numbers)] :][:4]]
        builder.add_box(corners, name, number, ["ignore"] if name == _UNLABELLED_REGION else marks)
    return ""


def _with_regions_for_each_class(read: Callable[[], Draft]) -> Draft:
    """Returns the draft in which DontCare is no class, but a region to ignore for each of the others."""
    draft = read()
    if _UNLABELLED_REGION not in draft.names:
        return draft
    region, names = draft.names.index(_UNLABELLED_REGION), [n for n in draft.names if n != _UNLABELLED_REGION]
    regions, objects = np.flatnonzero(draft.labels == region), np.flatnonzero(draft.labels != region)
    rows = np.concatenate([objects, regions.repeat(len(names))])
    labels = draft.labels[objects] - (draft.labels[objects] > region)
    return replace(
        draft,
        names=names,
        labels=np.concatenate([labels, np.tile(np.arange(len(names)), len(regions))]),
        where=lambda row: draft.where(rows[row]),
        **{column: getattr(draft, column)[rows] for column in ("images", "boxes", "areas", "crowd", "difficult")},
    )


_FORMAT = FileFormat("named-rows", ".txt", ("classes.txt", "obj.names", "label_list.txt"), _parse)
