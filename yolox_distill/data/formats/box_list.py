"""Lists with an image and its boxes on each line, as Keras YOLO and RetinaNet take them: `a.jpg x1,y1,x2,y2,class`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from yolox_distill.data.draft import Layout, require_few_boxes
from yolox_distill.data.formats.box_table import CORNERS, Row, layout_of_rows
from yolox_distill.data.formats.class_files import Names, class_of, find_class_files, names_of_split, settle_classes
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.data.formats.text import is_number, parse_number, read_lines, skim_lines
from yolox_distill.data.formats.tree import IMAGE_NAME, Tree, split_of_file
from yolox_distill.errors import UserError

_SUFFIXES = (".txt", ".csv", ".lst")
_ROBOFLOW_FILE = "_annotations.txt"
_SKIMMED_BYTES = 2**16
_CELLS = (*CORNERS, "class")
_FORM = "an image, then 'x1,y1,x2,y2,class' for each of its boxes"
# The space before a box, and not that within a class's name.
_NEXT_BOX = re.compile(r" (?=-?[\d.]+,)|(?<=\d) (?=[^,\d]{1,99},)")
_STARTS_WITH_A_BOX = re.compile(r"([^\d,][^,]{0,99}[ ,])?(-?[\d.][\d.eE+-]*[ ,]){3}-?[\d.]")


def find_box_lists(images: Finder) -> list[Path]:
    """Returns the lists of boxes in the dataset of these images."""
    return [file for file in images.tree.files(_SUFFIXES) if not images.exists(file.name) and is_box_list(file)]


def is_box_list(file: Path) -> bool:
    """Returns whether the file starts with an image's name, and a box follows such a name in one of its first lines."""
    if file.name == _ROBOFLOW_FILE:  # even a damaged one, which has to be reported and not passed over
        return True
    lines = [_parted(line) for line in skim_lines(file, _SKIMMED_BYTES)] if file.suffix.lower() in _SUFFIXES else []
    boxes = (rest for image, rest in lines if image and _STARTS_WITH_A_BOX.match(rest))
    return bool(lines and lines[0][0] and any(boxes))


def list_folder(tree: Tree, files: list[Path], classes: Sequence[str] | None) -> Layout:
    """Returns the layout of a dataset of these lists. `classes` names the numbers if no file does."""
    layout, tables = Layout("list", tree.root, {}), {file: list(_rows(file)) for file in files}
    boxes = {file: [row for row in rows if row.cells["class"]] for file, rows in tables.items()}
    numbered = all(is_number(row.cells["class"]) for rows in boxes.values() for row in rows)
    names = find_class_files(tree, layout, tree.files({"_classes.txt"}))  # as in model_data/voc_classes.txt
    if numbered:
        names = names or ({None: dict(enumerate(classes))} if classes else {})
        for file, rows in boxes.items():
            _name_classes(rows, names_of_split(names, split_of_file(tree, file) or "train"), file)
    layout_of_rows(layout, tree, tables)
    if names or numbered:
        settle_classes(layout, names)
    return layout


def _parted(line: str) -> tuple[str | None, str]:
    """Returns a line's image, and the rest with single spaces, none of which is beside a comma."""
    line = line.replace('"', "")
    image = match[0] if (match := IMAGE_NAME.match(line)) else None
    rest = " ".join(line.removeprefix(image or "").replace(";", " ").split())
    return image, rest.replace(", ", ",").replace(" ,", ",").strip(", ")


def _rows(file: Path) -> Iterator[Row]:
    counts = Counter[str]()
    written = read_lines(file, any_size=True)
    lines = [(number, line) for number, line in written if line.strip(",; \t") and not line.startswith("#")]
    first = next((cells for _, line in lines for cells in _cells_of_boxes(_parted(line)[1])), [])
    classless = len(first) == 4  # a list of one class may leave it out
    name_comes_first = bool(first) and not is_number(first[0])
    for number, line in lines:
        where, (image, rest) = f"{file}, line {number}", _parted(line)
        if image is None:
            raise UserError(f"{where}: a line holds {_FORM}, but this one names no image. Correct it.")
        if not rest:
            yield Row(number, dict.fromkeys(_CELLS, "") | {"filename": image})
        for cells in _cells_of_boxes(rest):
            cells.extend(["0"] if classless else [])
            if len(cells) != 5 or not all(cells):
                raise UserError(f"{where}: a line holds {_FORM}, but {','.join(cells)[:60]!r} is no box. Correct it.")
            counts[image] += 1
            require_few_boxes(counts[image], f"{file}: by line {number}, one image")
            ordered = [*cells[1:], cells[0]] if name_comes_first else cells
            yield Row(number, dict(zip(_CELLS, ordered, strict=True), filename=image))


def _cells_of_boxes(text: str) -> Iterator[list[str]]:
    """Yields the cells of each box, which commas join or which simply follow each other."""
    if "," in text:
        groups = [group.split(",") for group in _NEXT_BOX.split(text)]
    else:
        runs = groupby(text.split(), is_number)
        groups = [[cell for numbers, run in runs for cell in (run if numbers else [" ".join(run)])]]
    for cells in groups:
        yield from (cells[start : start + 5] for start in range(0, len(cells), 5))


def _name_classes(rows: Sequence[Row], names: Names | None, file: Path) -> None:
    """Replaces each row's class number by its name. It stops where that number looks like a coordinate."""
    numbers = [parse_number(row.cells["class"], f"{file}, line {row.line}") for row in rows]
    if rows and all(row.cells["xmin"].isdecimal() for row in rows):
        first, last = max(float(row.cells["xmin"]) for row in rows), max(numbers)
        if first < last and last not in (names or ()) and (names is None or first in names):
            raise UserError(
                f"{file}, line {rows[0].line}: the last number of a box reaches {last:g}, so the class seems to come "
                f"first. Write {_FORM}, and name all classes in classes.txt."
            )
    for row, number in zip(rows, numbers, strict=True):
        row.cells["class"] = class_of(number, names, f"{file}, line {row.line}")
