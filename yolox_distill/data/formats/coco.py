"""COCO JSON: which files of a folder are its splits, and their categories, images and boxes."""

import gc
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.classes import class_name, distinct_names, merged_names
from yolox_distill.data.draft import (
    MARKS,
    NO_BOX_NOTE,
    SPLITS,
    Draft,
    Layout,
    Notes,
    crowd_and_difficult,
    rotated_hull,
    split_called,
    split_mentioned,
)
from yolox_distill.data.formats.pairing import Finder, pair_written, wanted_at
from yolox_distill.data.formats.text import (
    parse_angle,
    parse_json,
    parse_marks,
    parse_number,
    read_text,
    skim_text,
)
from yolox_distill.data.formats.tree import Tree, export_of, image_folders, split_of_file
from yolox_distill.errors import UserError, suggestion

Entry = dict[str, Any]
Id = int | str
_CATEGORIES = re.compile(r'"categories"\s*:\s*')
_USUAL_NAME = re.compile(r"instances_.*|.*\.coco", re.IGNORECASE)
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


def find_coco_files(tree: Tree) -> list[Path]:
    """Returns a dataset's COCO files, without the captions, keypoints and image lists that COCO keeps beside them."""
    files = tree.files({".json"})
    official = {file.parent for file in files if file.name.lower().startswith("instances_")}
    files = [file for file in files if not (file.parent in official and file.name.lower().startswith(_OTHER_TASKS))]
    return list(filter(_is_coco, files))


def coco_folder(tree: Tree, files: list[Path], named: Mapping[str, str]) -> Layout:
    """Returns the layout of a dataset of these COCO files. `named` gives those that the user chose, by split."""
    chosen = {split: _named_file(tree, split, name) for split, name in named.items()}
    by_split = defaultdict(list)
    for file in files:
        split = split_of_file(tree, file)
        if split or file not in chosen.values():
            by_split[split].append(file)
    by_split.update({split: [file] for split, file in chosen.items()})
    if not by_split["train"] and not (chosen and len(by_split[None]) > 1):
        by_split["train"] = by_split[None]
    layout = _layout(tree, {split: by_split[split] for split in SPLITS if by_split[split]})
    for file in files:
        if not any(file in by_split[split] for split in SPLITS):
            layout.notes.add("COCO files that belong to no split, not read", file)
    return layout


def coco_file(file: Path, named: Mapping[str, str]) -> Layout:
    """Returns the layout of one COCO file. A train file brings the other splits of its export with it."""
    tree, files = export_of(file)
    files.update({split: _named_file(tree, split, name) for split, name in named.items()})
    return _layout(tree, {split: [chosen] for split, chosen in files.items()})


def _layout(tree: Tree, files: Mapping[str, list[Path]]) -> Layout:
    classes = merged_names(read_categories(files[split][0]) for split in SPLITS if len(files.get(split, [])) == 1)
    readers = {split: partial(_read_split, tree, split, candidates) for split, candidates in files.items()}
    return Layout("coco", tree.root, dict(readers), classes, used_files={f for own in files.values() for f in own})


def _read_split(tree: Tree, split: str, files: list[Path]) -> Draft:
    if len(files) > 1:
        raise UserError(
            f"Both {files[0]} and {files[1]} could be the {split} split. Give one of them as the dataset, or "
            f"set {split}_ann."
        )
    return read_coco(files[0], Finder(tree), image_folders(tree, files[0], split), split)


def _named_file(tree: Tree, split: str, name: str) -> Path:
    own = [tree.root / folder for folder in tree.listing(tree.root).folders if split_called(folder) == split]
    for base in (*tree.locate_folders(tree.root, "annotations"), tree.root, *own, Path.cwd()):
        if (file := tree.locate(base, name)) and file.is_file():
            return file
    missing = f"{split}_ann is {name!r}, but {tree.root} has no such file."
    # Roboflow gives the files of all splits one name, so they are told apart by their folders.
    known = [file.relative_to(tree.root).as_posix().removeprefix("annotations/") for file in find_coco_files(tree)]
    remedy = "Remove train_ann, val_ann and test_ann, and the splits are found for you"
    if not known:
        raise UserError(f"{missing} It has no COCO files. {remedy}.")
    ours = [path for path in known if split_mentioned(path) == split]
    raise UserError(f"{missing} {suggestion(name, ours or known)} {remedy}; or set {split}_ann to the right file.")


def _is_coco(file: Path) -> bool:
    """Returns whether this is a COCO file, even a damaged one, which has to be reported and not passed over."""
    if _USUAL_NAME.fullmatch(file.stem):
        return True
    text = skim_text(file)
    marks = sum(f'"{key}"' in text for key in ("images", "annotations", "categories"))
    cut_short = not text.rstrip().endswith(("}", "]"))
    return marks >= 2 or (cut_short and (marks == 1 or split_called(file.stem) is not None))


def read_categories(path: Path) -> tuple[str, ...]:
    """Returns the class names by category id, if possible without parsing the rest, which can be gigabytes."""
    text = read_text(path)
    starts = [match.end() for match in _CATEGORIES.finditer(text)]
    if len(starts) == 1:
        try:
            document = {"categories": json.JSONDecoder().raw_decode(text, starts[0])[0]}
            return tuple(names_by_id(document, path).values())
        except (ValueError, RecursionError):
            pass  # the whole parse says where
    return tuple(names_by_id(parse_document(text, path), path).values())


def parse_document(text: str, path: Path) -> Entry:
    document = parse_json(text, path, _without_mask)
    if not isinstance(document, dict):
        raise UserError(f"{path} is not COCO JSON, which has images, annotations and categories. Export as COCO.")
    return document


def _without_mask(entry: Entry) -> Entry:
    """Returns the entry without its mask. Masks are most of a real file, and would pile up in memory."""
    if "segmentation" in entry and entry.get("bbox"):
        del entry["segmentation"]
    return entry


def _entries_under(document: Entry, key: str, path: Path) -> list[Entry]:
    entries = document.get(key)
    if not isinstance(entries, list):
        raise UserError(f"{path} has no {key!r} list, so it is not COCO JSON. Export the dataset as COCO.")
    if set(map(type, entries)) - {dict}:
        position = next(at for at, entry in enumerate(entries) if not isinstance(entry, dict))
        raise UserError(f"{path}, {key}[{position}]: this has to be an object in braces. Correct it.")
    return entries


def _id_key(value: Any) -> Id:
    """Returns the same key for 7, 7.0 and "7"."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(text.partition(".")[0]) if re.fullmatch(r"-?(0|[1-9][0-9]{0,99})(\.0+)?", text) else text


def names_by_id(document: Entry, path: Path) -> dict[Id, str]:
    """Returns the names of a document's categories by id, in the order of the ids."""
    names: dict[Id, str] = {}
    for position, entry in enumerate(_entries_under(document, "categories", path)):
        if entry.get("id") is None or entry.get("name") is None or not class_name(entry["name"]):
            raise UserError(f"{path}, categories[{position}]: a category needs an 'id' and a 'name'. Add them.")
        key, name = _id_key(entry["id"]), class_name(entry["name"])
        if names.setdefault(key, name) != name:
            raise UserError(
                f"{path}, categories[{position}]: {name!r} has the id of {names[key]!r}. Give each its own."
            )
    ids = sorted(names, key=lambda key: (isinstance(key, str), key))
    return dict(zip(ids, distinct_names(names[key] for key in ids), strict=True))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose search of millions of objects for cycles would add a third to the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def read_coco(path: Path, finder: Finder, bases: Sequence[Path], split: str) -> Draft:
    """Returns the draft of a COCO file, whose `file_name`s start at one of `bases`."""
    notes = Notes()
    document = parse_document(read_text(path), path)
    if isinstance(info := document.get("info"), dict) and info.get("model_labelled") is True:
        notes.add("model-labelled files, on which AP only tells agreement with that model until corrected", path)
    categories = names_by_id(document, path)
    images, image_index = _images(document, path, notes)
    entries = _entries_under(document, "annotations", path) if document.get("annotations") is not None else []

    owners = np.array([image_index.get(_id_key(entry.get("image_id")), -1) for entry in entries], dtype=np.int64)
    positions = _usable(entries, owners, path, notes)
    if len(positions) < len(entries):
        entries = [entries[position] for position in positions]

    def where(row: int) -> str:
        return f"{path}, annotations[{positions[row]}]"

    written = [image["file_name"] for image in images]
    pairing = pair_written(finder, [wanted_at(finder, name, bases) for name in written], split, notes)
    sides = [
        _numbers([image.get(side) for image in images], lambda row: f"{path}, the size of {written[row]}")
        for side in ("height", "width")
    ]
    boxes = _corners([entry["bbox"] for entry in entries], where)
    crowd, difficult = _apply_attributes(entries, boxes, where, notes).T
    draft = Draft(
        origin=str(path),
        paths=written,
        found=np.zeros(len(written), dtype=bool),
        sizes=np.nan_to_num(np.stack(sides, axis=1)),
        images=owners[positions],
        boxes=boxes,
        names=list(categories.values()),
        labels=_labels(entries, list(categories), where),
        areas=_numbers([entry.get("area") for entry in entries], where),
        crowd=crowd,
        difficult=difficult,
        where=where,
        notes=notes,
        order="size",
    )
    return pairing.applied_to(draft)


def _apply_attributes(
    entries: list[Entry], boxes: NDArray[np.float64], where: Callable[[int], str], notes: Notes
) -> NDArray[np.bool_]:
    """Turns `boxes` by CVAT's `rotation`, and returns each row's crowd and difficult flags."""
    flags = np.zeros((len(entries), 2), dtype=bool)
    for row in sorted({at for key in (*MARKS, "attributes") for at, entry in enumerate(entries) if entry.get(key)}):
        entry = entries[row]
        attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
        flags[row] = crowd_and_difficult(parse_marks(entry, where(row), attributes))
        if degrees := parse_angle(attributes.get("rotation", 0)):
            boxes[row] = rotated_hull(boxes[row].tolist(), degrees, where(row), notes)
    return flags


def _images(document: Entry, path: Path, notes: Notes) -> tuple[list[Entry], dict[Id, int]]:
    """Returns the images, each file once, and their positions by id."""
    images: list[Entry] = []
    by_id: dict[Id, int] = {}
    by_name: dict[str, int] = {}
    for position, entry in enumerate(_entries_under(document, "images", path)):
        name = entry.get("file_name")
        if entry.get("id") is None or not isinstance(name, str):
            raise UserError(f"{path}, images[{position}]: an image needs an 'id' and a 'file_name'. Add them.")
        index = by_name.setdefault(name, len(images))
        if index == len(images):
            images.append(entry)
        else:
            notes.add("images listed more than once, merged", f"{path}, images[{position}]")
        if by_id.setdefault(_id_key(entry["id"]), index) != index:
            raise UserError(
                f"{path}, images[{position}]: {name!r} has the id of an earlier image, so their boxes cannot "
                "be told apart. Give each image its own id."
            )
    return images, by_id


def _usable(entries: list[Entry], owners: NDArray[np.int64], path: Path, notes: Notes) -> NDArray[np.intp]:
    """Returns the positions of the annotations that have an image and a box. A polygon gains its box."""
    usable = owners >= 0
    if not usable.all():
        first = f"{path}, annotations[{usable.argmin()}]"
        if 2 * usable.sum() < len(usable):
            raise UserError(f"{first}: this 'image_id', like most, is not among the images. Correct the ids.")
        notes.add("annotations of images that are not listed, skipped", first, int((~usable).sum()))
    for position in [at for at, entry in enumerate(entries) if not entry.get("bbox")]:
        entry, where = entries[position], f"{path}, annotations[{position}]"
        entry["bbox"] = _polygon_box(entry.get("segmentation"), where)
        usable[position] &= bool(entry["bbox"])
        # Some converters give each background image an annotation that holds nothing.
        skipped = NO_BOX_NOTE if entry.get("segmentation") else "empty annotations with no box, skipped"
        notes.add("polygons read as their boxes" if entry["bbox"] else skipped, where)
    return np.flatnonzero(usable)


def _polygon_box(polygons: Any, where: str) -> list[float] | None:
    if not isinstance(polygons, list):
        return None
    values = [value for part in polygons for value in (part if isinstance(part, list) else [part])]
    if not values or len(values) % 2:
        return None
    points = _numbers(values, lambda _: where).reshape(-1, 2)
    return [*points.min(axis=0), *np.ptp(points, axis=0)]


def _labels(entries: list[Entry], ids: list[Id], where: Callable[[int], str]) -> NDArray[np.int64]:
    index = {key: position for position, key in enumerate(ids)}
    labels = np.array([index.get(_id_key(entry.get("category_id")), -1) for entry in entries], dtype=np.int64)
    if (labels < 0).any():
        row = int((labels < 0).argmax())
        raise UserError(
            f"{where(row)}: the category_id {entries[row].get('category_id')!r} is not among the file's "
            "categories. Correct it, or add the category."
        )
    return labels


def _corners(boxes: list[Any], where: Callable[[int], str]) -> NDArray[np.float64]:
    for row, box in enumerate(boxes):
        if type(box) is not list or len(box) != 4:
            raise UserError(f"{where(row)}: 'bbox' has to be [x, y, width, height]. Correct it.")
    corners = _numbers([value for box in boxes for value in box], lambda at: where(at // 4)).reshape(-1, 4)
    with np.errstate(over="ignore", invalid="ignore"):  # what is not finite is refused later, by its row
        corners[:, 2:] += corners[:, :2]
    return corners


def _numbers(values: list[Any], where: Callable[[int], str]) -> NDArray[np.float64]:
    """Returns the values, which may be strings, as an array with NaN for null."""
    try:
        return np.fromiter(values, dtype=np.float64, count=len(values))
    except (TypeError, ValueError, OverflowError):
        return np.array(
            [np.nan if value in (None, "") else parse_number(str(value), where(at)) for at, value in enumerate(values)]
        )
