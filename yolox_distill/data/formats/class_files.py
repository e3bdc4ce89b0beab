"""The files that list a dataset's classes, and so give names to labels that hold only numbers."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from yolox_distill.data.classes import MAX_CLASSES, class_name, distinct_names, merged_names
from yolox_distill.data.draft import SPLITS, Layout
from yolox_distill.data.formats.coco import names_by_id, parse_document
from yolox_distill.data.formats.text import MAX_TEXT_BYTES, over_limit, read_lines, read_text, skim_text, split_lines
from yolox_distill.data.formats.tree import Tree
from yolox_distill.errors import UserError

CLASS_FILES = ("classes.txt", "_classes.txt", "classes.names", "obj.names", "labels.txt", "_darknet.labels")
_NO_CLASSES = ("background", "_background_", "__background__", "__ignore__")
_YOLO_ROW = re.compile(r"\s*\d[\d.]*([\s,;]+-?[\d.][\d.e+-]*){4}")
_LABEL_STUDIO_FILE = "notes.json"

Names = dict[int, str]  # by the number that the labels give
NamesBySplit = Mapping[str | None, Names]  # under None, those of every other split


class _UnclearList(UserError):
    """A class file that is empty, or whose lines do not tell the numbers."""


def find_class_files(tree: Tree, layout: Layout, others: Iterable[Path] = ()) -> NamesBySplit:
    """Returns the class names by split, as labelImg writes a file into every folder. `others` are fallback files."""
    files = [
        file
        for file in tree.files({".txt", ".names", ".labels"})
        if file.name.lower() in CLASS_FILES or file.suffix.lower() == ".names"
        if not holds_yolo_rows(file)
    ]
    files = files or list(filter(None, [tree.locate(tree.root, "label_list.txt") or _id_file(tree.root), *others]))
    layout.used_files.update(files)
    chosen: dict[str | None, tuple[Path, Names]] = {}
    for file in files:
        names = _read_names(file)
        other, theirs = chosen.setdefault(tree.split_of(file.parent), (file, names))
        if theirs != names:
            raise UserError(f"{other} and {file} list different classes. Remove the one that is wrong.")
    return {split: names for split, (_, names) in chosen.items()}


def class_list(tree: Tree, layout: Layout, file_names: Collection[str]) -> tuple[str, ...] | None:
    """Returns the classes in the first of these files that the dataset's root has, without a background class."""
    file = next(filter(None, (tree.locate(tree.root, name) for name in file_names)), None)
    if file is None:
        return None
    layout.used_files.add(file)
    names = [line for _, line in _class_lines(file) if not line.startswith("#")]
    if file.name.lower() == "labelmap.txt":  # CVAT's, whose rows are name:colour:parts:actions
        names = [name.rsplit(":", 3)[0] for name in names]
    return distinct_names(name for name in names if name.strip().lower() not in _NO_CLASSES)


def _class_lines(file: Path) -> list[tuple[int, str]]:
    """Returns the lines of a class file that are not blank, with their numbers."""
    lines = list(read_lines(file))
    if len(lines) > MAX_CLASSES:
        raise over_limit(file, f"{MAX_CLASSES:,} classes")
    return lines


def holds_yolo_rows(file: Path) -> bool:
    """Returns whether a text file starts with a YOLO label, whatever it is called."""
    return bool(_YOLO_ROW.match(skim_text(file, 4096)))


def names_of_split(names: NamesBySplit, split: str) -> Names | None:
    """Returns the split's own class names, else the common ones, else those of any other split."""
    return names.get(split) or names.get(None) or next(iter(names.values()), None)


def settle_classes(layout: Layout, names: NamesBySplit, count: int | None = None) -> None:
    """Gives the layout these classes; without any, `count` numbers, or as many as its labels use."""
    if names:
        layout.classes = merged_names(names[key].values() for key in (None, *SPLITS) if key in names)
        return
    count = count or 1 + max((int(name) for read in layout.readers.values() for name in read().names), default=-1)
    layout.classes = tuple(map(str, range(count)))
    layout.notes.add("classes called by their number, as no file names them", 0, count)


def refuse_other_numbering(tree: Tree, names: Names, source: Path) -> None:
    """Stops where a labelling tool's own file gives one of these classes another number than `source` does."""
    homes = [tree.root, *(f for f in tree.folders(depth=2) if "labels" in f.relative_to(tree.root).parts)]
    for home in homes:
        file = _id_file(home) or home / "classes.txt"
        if file.name in tree.listing(home).files and not holds_yolo_rows(file):
            with suppress(_UnclearList):  # which then proves nothing
                _refuse_conflict(names, source, _read_names(file), file)


def class_of(label: float, names: Mapping[int, str] | None, where: str) -> str:
    """Returns the name of the class with this number; without `names`, the number itself."""
    if not label.is_integer() or not 0 <= label < MAX_CLASSES:
        raise UserError(f"{where}: a class is a whole number from 0, not {label:g}. Correct it.")
    if names is None:
        return str(int(label))
    if int(label) not in names:
        raise UserError(
            f"{where}: class {label:g} is not in the class list, which has {len(names)} names, numbered from "
            f"{min(names, default=0)}. Correct the row, or add the class."
        )
    return names[int(label)]


def _read_names(file: Path) -> Names:
    """Returns a class file's names by their line, or by the ids that Label Studio has recorded beside it."""
    if file.name == _LABEL_STUDIO_FILE:
        return _read_ids(file)[0]
    lines = [(number, name) for number, line in _class_lines(file) if (name := class_name(line))]
    if not lines:
        raise _UnclearList(f"{file} is empty. Write the class names into it, one on each line.")
    _refuse_gaps(file, [number for number, _ in lines])
    names = dict(enumerate(distinct_names(name for _, name in lines)))
    if (id_file := _id_file(file.parent)) is None:
        return names
    by_id, as_listed = _read_ids(id_file)
    if list(names.values()) in (as_listed, list(by_id.values())):
        return by_id
    # The list was edited since the export. Its lines can stand for the ids only if they did so then.
    if dict(enumerate(as_listed)) != by_id:
        raise UserError(
            f"{file} lists other classes than {id_file}, whose ids are not its line numbers. Remove the one that does "
            "not describe the labels."
        )
    _refuse_conflict(names, file, by_id, id_file)
    return names


def _refuse_gaps(file: Path, numbers: Sequence[int]) -> None:
    """Stops at a blank line before a name, which some tools count as a class, unless every line end is doubled."""
    gap = next((line for line, number in enumerate(numbers, start=1) if number != line), None)
    if gap is None:
        return
    every_other = len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[-1] + 1, 2))
    if not (every_other and len(split_lines(read_text(file))) >= numbers[-1] + 2):
        raise _UnclearList(
            f"{file}, line {gap}: this line is blank, so the numbers of the classes below it are unclear. Remove it, "
            f"or if the labels count it as class {gap - 1}, write a name there."
        )


def _refuse_conflict(names: Names, file: Path, others: Names, other_file: Path) -> None:
    theirs = {name: number for number, name in others.items()}
    for number, name in names.items():
        if theirs.get(name, number) != number:
            raise UserError(
                f"{name!r} is class {number} in {file}, but {theirs[name]} in {other_file}. Correct or remove the one "
                "that does not describe the labels."
            )


def _id_file(folder: Path) -> Path | None:
    """Returns Label Studio's file of class ids in this folder, if any. They may differ from the order of its list."""
    file = folder / _LABEL_STUDIO_FILE
    return file if file.is_file() and '"categories"' in skim_text(file, MAX_TEXT_BYTES) else None


def _read_ids(file: Path) -> tuple[Names, list[str]]:
    """Returns the classes by id, and their names in the order of the file."""
    document = parse_document(read_text(file, at_most=MAX_TEXT_BYTES), file)
    by_id = names_by_id(document, file)
    names = {key: name for key, name in by_id.items() if isinstance(key, int)}
    if not names or len(names) < len(by_id):
        raise UserError(f"{file}: its categories need whole numbers as ids. Correct them, or remove the file.")
    return names, [class_name(entry["name"]) for entry in document["categories"]]
