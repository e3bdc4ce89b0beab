"""Lists with an image and its boxes on each line, as Keras YOLO and RetinaNet take them: `a.jpg x1,y1,x2,y2,class`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from yolox_distill.data.draft import Layout, require_few_boxes
from yolox_distill.data.formats.box_table import CORNERS, Row, layout_of_rows
from yolox_distill.data.formats.class_files import Names, class_of, find_class_files, names_of_split, settle_classes
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.data.formats.text import is_number, parse_number, read_lines, skim_lines
from yolox_distill.data.formats.tree import IMAGE_NAME, Tree, export_of, split_of_file
from yolox_distill.errors import UserError

_SUFFIXES = (".txt", ".csv", ".lst")
_ROBOFLOW_FILE = "_annotations.txt"
_SKIMMED_BYTES = 2**16
_FORM = "an image, then 'x1,y1,x2,y2,class' for each of its boxes"
# The space before a box, and not that within a class's name.
_NEXT_BOX = re.compile(r" (?=-?[\d.]+,)|(?<=\d) (?=[^,\d]{1,99},)")
_STARTS_WITH_A_BOX = re.compile(r"([^\d,][^,]{0,99}[ ,])?(-?[\d.][\d.eE+-]*[ ,]){3}-?[\d.]")


class _Box(NamedTuple):
    line: int
    image: str
    corners: list[str]  # empty, as the label is, for a background image
    label: str  # a number or a name


def find_box_lists(images: Finder) -> list[Path]:
    """The lists of boxes in the dataset of these images."""
    return [file for file in images.tree.files(_SUFFIXES) if not images.exists(file.name) and is_box_list(file)]


def is_box_list(file: Path) -> bool:
    """Whether the file starts with an image's name, and a box follows such a name in one of its first lines."""
    if file.name == _ROBOFLOW_FILE:  # even a damaged one, which has to be reported and not passed over
        return True
    lines = [_parted(line) for line in skim_lines(file, _SKIMMED_BYTES)] if file.suffix.lower() in _SUFFIXES else []
    boxes = (rest for image, rest in lines if image and _STARTS_WITH_A_BOX.match(rest))
    return bool(lines and lines[0][0] and any(boxes))


def list_file(file: Path, classes: Sequence[str] | None) -> Layout:
    """The layout of one list. A train file brings the other splits of its export with it."""
    tree, files = export_of(file)
    return list_folder(tree, [path for paths in files.values() for path in paths], classes)


def list_folder(tree: Tree, files: list[Path], classes: Sequence[str] | None) -> Layout:
    """The layout of a dataset of these lists. `classes` names the numbers if no file does."""
    layout, lists = Layout("list", tree.root, {}), {file: list(_boxes(file)) for file in files}
    numbered = all(is_number(box.label) for boxes in lists.values() for box in boxes if box.label)
    names = find_class_files(tree, layout, tree.files({"_classes.txt"}))  # as in model_data/voc_classes.txt
    if not names and classes and numbered:
        names = {None: dict(enumerate(classes))}
    tables = {}
    for file, boxes in lists.items():
        own = names_of_split(names, split_of_file(tree, file) or "train")
        if numbered:
            _refuse_leading_classes(boxes, own, file)
        tables[file] = [_row(box, file, own, numbered) for box in boxes]
    layout_of_rows(layout, tree, tables)
    if names or numbered:
        settle_classes(layout, names)
    return layout


def _parted(line: str) -> tuple[str | None, str]:
    """A line's image, and the rest with single spaces, none of which is beside a comma."""
    line = line.replace('"', "")
    image = match[0] if (match := IMAGE_NAME.match(line)) else None
    rest = " ".join(line.removeprefix(image or "").replace(";", " ").split())
    return image, rest.replace(", ", ",").replace(" ,", ",").strip(", ")


def _boxes(file: Path) -> Iterator[_Box]:
    counts = Counter[str]()
    written = read_lines(file, any_size=True)
    lines = [(number, line) for number, line in written if line.strip(",; \t") and not line.startswith("#")]
    first = next((cells for _, line in lines for cells in _cells_of_boxes(_parted(line)[1])), [])
    classless = len(first) == 4  # a list of one class may leave it out
    for number, line in lines:
        where, (image, rest) = f"{file}, line {number}", _parted(line)
        if image is None:
            raise UserError(f"{where}: a line holds {_FORM}, but this one names no image. Correct it.")
        if not rest:
            yield _Box(number, image, [], "")
        for cells in _cells_of_boxes(rest):
            cells.extend(["0"] if classless else [])
            if len(cells) != 5 or not all(cells):
                raise UserError(f"{where}: a line holds {_FORM}, but {','.join(cells)[:60]!r} is no box. Correct it.")
            counts[image] += 1
            require_few_boxes(counts[image], f"{file}: by line {number}, one image")
            *corners, label = cells if is_number(cells[0]) else [*cells[1:], cells[0]]  # a name may come first
            yield _Box(number, image, corners, label)


def _cells_of_boxes(text: str) -> Iterator[list[str]]:
    """The cells of each box, which commas join or which simply follow each other."""
    if "," in text:
        groups = [group.split(",") for group in _NEXT_BOX.split(text)]
    else:
        runs = groupby(text.split(), is_number)
        groups = [[cell for numbers, run in runs for cell in (run if numbers else [" ".join(run)])]]
    for cells in groups:
        yield from (cells[start : start + 5] for start in range(0, len(cells), 5))


def _refuse_leading_classes(boxes: Sequence[_Box], names: Names | None, file: Path) -> None:
    """Stops where the first number of each box looks like its class, and the last like a coordinate."""
    if not (boxes := [box for box in boxes if box.corners]) or not all(box.corners[0].isdecimal() for box in boxes):
        return
    first = max(float(box.corners[0]) for box in boxes)
    last = max(parse_number(box.label, f"{file}, line {box.line}") for box in boxes)
    if first < last and last not in (names or ()) and (names is None or first in names):
        raise UserError(
            f"{file}, line {boxes[0].line}: the last number of a box reaches {last:g}, so the class seems to come "
            f"first. Write {_FORM}, and name all classes in classes.txt."
        )


def _row(box: _Box, file: Path, names: Names | None, numbered: bool) -> Row:
    name, where = box.label, f"{file}, line {box.line}"
    if name and numbered:
        name = class_of(parse_number(name, where), names, where)
    corners = dict(zip(CORNERS, box.corners or [""] * 4, strict=True))
    return Row(box.line, {"filename": box.image, "class": name, **corners})
