"""TensorFlow's CSV, as Roboflow exports it: a row for each box, under a header that names the columns."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from yolox_distill.data.classes import class_name
from yolox_distill.data.draft import MARKS, Draft, DraftBuilder, Layout, require_few_boxes, rotated_hull, split_called
from yolox_distill.data.formats.pairing import Finder, pair_written, wanted_at
from yolox_distill.data.formats.text import parse_angle, parse_marks, parse_number, read_text, skim_text
from yolox_distill.data.formats.tree import Tree, as_path, image_folders, split_of_file
from yolox_distill.errors import UserError

COLUMNS = "filename, class, xmin, ymin, xmax, ymax"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED = ("filename", "class", *CORNERS)
# By column: its names in lower case and without separators, the likeliest first.
_NAMES = {
    "filename": ("filename", "imagepath", "imagename", "image", "file", "path"),
    "class": ("class", "classname", "label"),
    **{name: (name,) for name in (*CORNERS, "width", "height", "split", "rotation", *MARKS)},
}
_HEADER_ROWS = 20  # a spreadsheet may have a title above the header


class _Header(NamedTuple):
    delimiter: str
    row: int
    cells: list[str]
    columns: dict[str, int]


class Row(NamedTuple):
    """A box, or a background image, as its cells by column."""

    line: int
    cells: dict[str, str]


def is_box_table(file: Path) -> bool:
    return _header(skim_text(file, 2**16)) is not None


def table_folder(tree: Tree, files: list[Path]) -> Layout:
    """Returns the layout of a dataset of these CSV files."""
    tables = {file: list(_rows(file)) for file in files}
    for file, rows in tables.items():
        _refuse_thousands(rows, file)
    return layout_of_rows(Layout("csv", tree.root, {}), tree, tables)


def layout_of_rows(layout: Layout, tree: Tree, tables: Mapping[Path, Sequence[Row]]) -> Layout:
    """Gives the layout the splits of these files. A `split` column goes before the name of a file or its folder."""
    layout.used_files.update(tables)
    splits: dict[str | None, dict[Path, list[Row]]] = defaultdict(dict)
    for file, rows in tables.items():
        named = split_of_file(tree, file)
        if not rows:
            splits[named][file] = []
        for row in rows:
            split = _split_in(row, file) or named
            if named and split != named:
                layout.notes.add("rows whose split column overrides the name of their file", f"{file}, line {row.line}")
            splits[split].setdefault(file, []).append(row)
    if None in splits and "train" not in splits:
        splits["train"] = splits.pop(None)
    for file, rows in splits.pop(None, {}).items():
        layout.notes.add("rows that belong to no split, not read", file, len(rows))
    layout.readers = {split: partial(_read_split, tree, split, rows) for split, rows in splits.items() if split}
    return layout


def _read_split(tree: Tree, split: str, files: Mapping[Path, Sequence[Row]]) -> Draft:
    builder, finder, wanted = DraftBuilder(" and ".join(map(str, files))), Finder(tree), []
    for file, rows in files.items():
        bases, by_image = image_folders(tree, file, split), defaultdict(list)
        for row in rows:
            by_image[row.cells["filename"]].append(row)
        for name, own in by_image.items():
            want = wanted_at(finder, name, bases)
            # Two files in different folders mean different images by the same name.
            place = f"{file.parent}/{as_path(name)}" if len(files) > 1 else name
            wanted.append(want._replace(owner=place, written=place))
            where, first = f"{file}, line {own[0].line}", own[0].cells
            height, width = (parse_number(first.get(side) or "0", where) for side in ("height", "width"))
            builder.add_image(name, source=f"{file}, line", size=(height, width))
            for row in own:
                _add_box(row, file, builder)
    return pair_written(finder, wanted, split, builder.notes).applied_to(builder.finish())


def _add_box(row: Row, file: Path, builder: DraftBuilder) -> None:
    where, cells = f"{file}, line {row.line}", row.cells
    if not any(cells[column] for column in ("class", *CORNERS)):  # a background image
        return
    if not (name := class_name(cells["class"])):
        raise UserError(f"{where}: this box has no class. Add it.")
    corners = [parse_number(cells[corner], f"{where}, {corner}") for corner in CORNERS]
    hull = rotated_hull(corners, parse_angle(cells.get("rotation")), where, builder.notes)
    builder.add_box(hull, name, row.line, parse_marks(cells, where))


def _rows(file: Path) -> Iterator[Row]:
    text = read_text(file)
    if (header := _header(text)) is None:
        raise UserError(f"{file} has no header with the columns {COLUMNS}. Add it, or export as TensorFlow CSV.")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    counts = Counter[str]()
    try:
        for row in filter(None, islice(reader, header.row + 1, None)):
            cells = _cleaned(row)
            if not any(cells) or cells == header.cells:  # joining files repeats the header
                continue
            if any(cells[len(header.cells) :]):
                raise UserError(
                    f"{file}, line {reader.line_num}: this row has more cells than the header. Put a name or a number "
                    f"that holds {header.delimiter!r} in double quotes."
                )
            named = {column: cells[at] if at < len(cells) else "" for column, at in header.columns.items()}
            if not named["filename"]:
                raise UserError(f"{file}, line {reader.line_num}: this row has no filename. Add it, or remove the row.")
            counts[named["filename"]] += 1
            require_few_boxes(counts[named["filename"]], f"{file}: by line {reader.line_num}, one image")
            yield Row(reader.line_num, named)
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: this is not valid CSV ({error}). Correct it.") from error


def _refuse_thousands(rows: Sequence[Row], file: Path) -> None:
    """Stops where the only points in the numbers are those that a European spreadsheet puts after thousands."""
    cells = ((row.line, row.cells.get(column, "")) for row in rows for column in ("width", "height", *CORNERS))
    pointed = [(line, cell) for line, cell in cells if "." in cell]
    if pointed and all(re.fullmatch(r"[1-9]\.\d{3}", cell) for _, cell in pointed):
        line, cell = pointed[0]
        raise UserError(
            f"{file}, line {line}: the point in {cell!r} could mark decimals or thousands. Write it without."
        )


def _header(text: str) -> _Header | None:
    """Returns the first row that names the columns, under the delimiter with which it does."""
    start = text[: 2**16].replace("\0", " ")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter, skipinitialspace=True)
        for number, cells in enumerate(map(_cleaned, islice(reader, _HEADER_ROWS))):
            given = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            found = {column: [given.index(n) for n in names if n in given] for column, names in _NAMES.items()}
            if all(found[column] for column in _REQUIRED):
                return _Header(delimiter, number, cells, {column: at[0] for column, at in found.items() if at})
    return None


def _cleaned(row: list[str]) -> list[str]:
    return [cell.strip("\ufeff\x1a\u200b").strip() for cell in row]


def _split_in(row: Row, file: Path) -> str | None:
    written = row.cells.get("split")
    if written and not split_called(written):
        raise UserError(f"{file}, line {row.line}: {written[:40]!r} is not a split. Write train, val or test.")
    return split_called(written or "")
