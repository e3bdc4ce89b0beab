"""YOLO label files, which hold a row for each box of one image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from yolox_distill.data.draft import Draft, DraftBuilder, Notes
from yolox_distill.data.formats.finder import Finder, Tree
from yolox_distill.data.formats.text import parse_number, read_lines
from yolox_distill.data.limits import MAX_CLASSES
from yolox_distill.errors import UserError

CLASS_FILES = ("classes.txt", "classes.names", "obj.names", "labels.txt", "_darknet.labels")
_LIST_FILES = ("train.txt", "val.txt", "valid.txt", "test.txt")
_LARGEST_FRACTION = 2  # a box may overhang its image, but past this the numbers are pixels


@dataclass(frozen=True)
class YoloSplit:
    name: str
    sources: Sequence[Path]  # images, and text files that list further ones
    names: Mapping[int, str] | None  # without them, a class is called by its number
    keypoints: bool = False


def read_yolo(tree: Tree, split: YoloSplit) -> Draft:
    builder = DraftBuilder(f"the {split.name} split of {tree.root}", fractional=True)
    lists = [path for path in split.sources if path.suffix.lower() == ".txt"]
    listed = [image for file in lists for image in _listed_images(tree, file, split.name, builder)]
    images = list(dict.fromkeys([*(str(path) for path in split.sources if path not in lists), *listed]))
    labels = _label_files(tree, images, split.name)
    for image, file in zip(images, labels, strict=True):
        builder.add_image(image, found=True, source=f"{file}, line")
        if file is None:
            builder.notes.add("images with no label file, used as background", image)
            continue
        for number, line in read_lines(Path(file)):
            if not line.startswith("#"):
                name, corners = _parse_row(line, split, f"{file}, line {number}", builder.notes)
                builder.add_box(corners, name, number)
    if not lists:  # a list may well choose among a folder's labels
        _note_unused_labels(tree, labels, builder.notes)
    return builder.finish()


def is_label_name(name: str) -> bool:
    """Whether a file of this name may hold labels, and is not another of a dataset's text files."""
    name = name.lower()
    other = name in CLASS_FILES or name in _LIST_FILES or name.startswith(("readme", "license"))
    return name.endswith(".txt") and not other


def _listed_images(tree: Tree, file: Path, split: str, builder: DraftBuilder) -> list[str]:
    """The images of a list file that exist. The others are entered as missing."""
    written = [line for _, line in read_lines(file, any_size=True) if not line.startswith("#")]
    paths = Finder(tree).find_all(written, [file.parent, tree.root], split, builder.notes)
    for name, path in zip(written, paths, strict=True):
        if path is None:
            builder.add_image(f"{name} in {file}", found=False, source=str(file))
    return [path for path in paths if path]


def _label_files(tree: Tree, images: list[str], split: str) -> list[str | None]:
    finder = Finder(tree, {".txt"})
    labels, folders_for = [], cache(partial(_label_folders, tree))
    for image in map(Path, images):
        folders = folders_for(image.parent)
        labels.append(finder.find(f"{image.stem}.txt", folders) or finder.find(f"{image.name}.txt", folders))
    if any(labels):
        return labels
    return [finder.search(str(Path(image).with_suffix(".txt")), split) for image in images]


def _label_folders(tree: Tree, folder: Path) -> list[Path]:
    twins = tree.twins(folder, ("images", "jpegimages"), ("labels",))
    return [*twins[:1], *tree.locate_folders(folder, ".", "labels")]


def _note_unused_labels(tree: Tree, labels: list[str | None], notes: Notes) -> None:
    used = {Path(file) for file in labels if file}
    images = Finder(tree)
    unused = [
        file
        for folder in sorted({file.parent for file in used})
        for file in tree.files({".txt"}, folder, depth=0)
        if file not in used and is_label_name(file.name)
        # A folder that is not named after a split may hold the labels of them all.
        if tree.split_of(folder) or not images.exists(file.name)
    ]
    if len(unused) > len(labels):
        raise UserError(f"Most label files have no image, the first being {unused[0]}. Add the images.")
    if unused:
        notes.add("label files with no image, skipped", unused[0], len(unused))


def _parse_row(line: str, split: YoloSplit, where: str, notes: Notes) -> tuple[str, list[float]]:
    fields = [field.strip(",") for field in re.split(r"[\s;]+", line) if field.strip(",")]
    if len(fields) < 5 and "," in line and ("." in line or len(fields) < 2):
        # Its commas part the fields, and do not mark decimals.
        fields = re.split(r"\s*,\s*", line.rstrip(","))
    label, *values = (parse_number(field.replace(",", "."), where) for field in fields or [line])
    name = _class_of(label, split.names, where)

    if len(values) in (4, 5) or (len(values) > 5 and split.keypoints):
        if len(values) > 4:
            notes.add("rows with columns after the box, such as a confidence, read without them", where)
        x, y, width, height = values = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        notes.add("polygons read as their boxes", where)
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise UserError(
            f"{where}: a row is 'class x y width height', or a class and a polygon's points, but this one "
            f"has {len(fields)} fields. Correct it."
        )
    if max(map(abs, values)) > _LARGEST_FRACTION:
        raise UserError(
            f"{where}: YOLO coordinates run from 0 to 1, but {max(values, key=abs):g} is here. Divide "
            "pixels by the image's width and height."
        )
    return name, corners


def _class_of(label: float, names: Mapping[int, str] | None, where: str) -> str:
    if not label.is_integer() or not 0 <= label < MAX_CLASSES:
        raise UserError(f"{where}: a row starts with a class number from 0, not with {label:g}. Correct it.")
    if names is None:
        return str(int(label))
    if int(label) not in names:
        raise UserError(
            f"{where}: class {label:g} is not in the class list, which has {len(names)} names, numbered from "
            f"{min(names, default=0)}. Correct the row, or add the class."
        )
    return names[int(label)]
