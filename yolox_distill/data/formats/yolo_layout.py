"""The splits and classes of a YOLO dataset, from its YAML file or its folders."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from yolox_distill.data.classes import distinct_names, merged_names
from yolox_distill.data.draft import Layout, Notes
from yolox_distill.data.formats.finder import IMAGE_SUFFIXES, Finder, Tree, file_name, suffix_of
from yolox_distill.data.formats.text import read_lines, read_text, skim_text
from yolox_distill.data.formats.yolo import CLASS_FILES, YoloSplit, is_label_name, read_yolo
from yolox_distill.data.limits import MAX_CLASSES
from yolox_distill.data.splits import SPLITS, split_called, split_mentioned
from yolox_distill.errors import UserError

_DATASET_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:names|nc)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_SPLIT_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:train|val|valid|names)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_INDEX = re.compile(r"\d{1,9}")
_NULL = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Description:
    file: Path = field(compare=False)
    path: str  # where the entries of the splits start
    splits: dict[str, list[str]]  # folders and list files, as written
    names: dict[int, str] | None
    count: int | None  # "nc"
    keypoints: bool


def is_description(file: Path) -> bool:
    """Tells a dataset's YAML file, even a damaged one, from those of models and runs."""
    text = skim_text(file)
    return bool(_DATASET_KEY.search(text) and _SPLIT_KEY.search(text))


def read_description(file: Path) -> Description:
    settings = _load(file)
    splits = {}
    for key, value in settings.items():
        entries = value if isinstance(value, list) else [value]
        if split := split_called(key):
            if not all(isinstance(entry, str) for entry in entries):
                raise UserError(f"{file}: {key!r} has to be a folder, a list file or a list of those. Correct it.")
            if entries := [entry.strip() for entry in entries if entry not in _NULL]:
                splits[split] = entries
    path = settings.get("path", "")
    if not isinstance(path, str):
        raise UserError(f"{file}: 'path' has to be one folder. Correct it.")
    count = _count(settings, file)
    names = _names(settings, count, file)
    return Description(file, "" if path in _NULL else path, splits, names, count, "kpt_shape" in settings)


def read_names(file: Path) -> dict[int, str]:
    """A class file with a name on each line."""
    names = distinct_names(line for _, line in read_lines(file))
    if not names:
        raise UserError(f"{file} is empty. Write the class names into it, one on each line.")
    return dict(enumerate(names))


class _Loader(yaml.BaseLoader):
    """Builds only strings, lists and maps: no tag runs code, no alias is copied, and the class "no" stays text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def _load(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(read_text(file), Loader=_Loader)
    except RecursionError as error:
        raise UserError(f"{file} nests too deeply. Write the names and paths out plainly.") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else str(file)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(f"{where}: this is not valid YAML ({problem}). Correct it.") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} does not describe a dataset. It needs the keys 'train', 'val' and 'names'.")
    return {key.lower(): value for key, value in settings.items()}


def _count(settings: dict[str, Any], file: Path) -> int | None:
    count = settings.get("nc", "")
    if count in _NULL:
        return None
    if not _INDEX.fullmatch(str(count)) or int(count) > MAX_CLASSES:
        raise UserError(f"{file}: 'nc' has to be the number of classes, at most {MAX_CLASSES:,}. Correct it.")
    return int(count)


def _names(settings: dict[str, Any], count: int | None, file: Path) -> dict[int, str] | None:
    names = settings.get("names", "")
    if names in _NULL:
        return None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        _INDEX.fullmatch(key) and isinstance(name, str) and name.strip() for key, name in names.items()
    ):
        raise UserError(f"{file}: 'names' has to be a list of names, or a map from numbers to names. Correct it.")
    if count not in (None, len(names)):
        raise UserError(f"{file}: 'nc' is {count}, but 'names' has {len(names)} classes. Correct one of them.")
    keys = sorted(names, key=int)
    return dict(zip(map(int, keys), distinct_names(names[key] for key in keys), strict=True))


def has_yolo_labels(tree: Tree) -> bool:
    images = Finder(tree)
    return any(is_label_name(file.name) and images.exists(file.name) for file in tree.files({".txt"}))


def find_description(tree: Tree) -> Path | None:
    """The dataset's YAML file, of any name, in the highest folder that has one."""
    for depth in range(3):
        files = [file for file in tree.files({".yaml", ".yml"}, depth=depth) if is_description(file)]
        for file in files[1:]:
            if file.parent != files[0].parent or read_description(file) != read_description(files[0]):
                raise UserError(f"Both {files[0]} and {file} describe a dataset. Give the one you mean.")
        if files:
            return files[0]
    return None


def yolo_file(file: Path, classes: Sequence[str] | None) -> Layout:
    description = read_description(file)
    tree = Tree(file.parent)
    if description.path:
        written = description.path.rstrip("/\\")
        # A path from another machine, or from Ultralytics' own datasets folder, often ends in the right name.
        roots = tree.locate_folders(file.parent, written, ".", file_name(written), f"../{file_name(written)}")
        entries = [entry for entries in description.splits.values() for entry in entries]
        tree = Tree(next((root for root in roots if any(tree.locate(root, e) for e in entries)), roots[0]))
    return yolo_folder(tree, classes, description)


def yolo_folder(tree: Tree, classes: Sequence[str] | None, description: Description | None = None) -> Layout:
    layout = Layout("yolo", tree.root, {})
    if description and description.splits:
        sources = _declared_sources(tree, description, layout.notes)
    else:
        sources = _list_files(tree) or _images_by_folder(tree, layout.notes)

    names: Mapping[str | None, dict[int, str]]
    names = {None: description.names} if description and description.names else _class_files(tree)
    if not names and classes:
        names = {None: dict(enumerate(classes))}
    for split in (split for split in SPLITS if split in sources):
        own = names.get(split) or names.get(None) or next(iter(names.values()), None)
        keypoints = bool(description and description.keypoints)
        layout.readers[split] = partial(read_yolo, tree, YoloSplit(split, sources[split], own, keypoints))
    if names:
        layout.classes = merged_names(names[key].values() for key in (None, *SPLITS) if key in names)
    else:
        layout.classes = _numbered_classes(layout, description.count if description else None)
        layout.notes.add("classes called by their number, as no file names them", 0, len(layout.classes))
    return layout


def _declared_sources(tree: Tree, description: Description, notes: Notes) -> dict[str, list[Path]]:
    """Each split's images and list files."""
    sources: dict[str, list[Path]] = defaultdict(list)
    for split, entries in _without_roboflow_prefix(tree, description.splits).items():
        for entry in entries:
            path = _locate_entry(tree, entry)
            found = [] if path is None else tree.files(IMAGE_SUFFIXES, path) if path.is_dir() else [path]
            sources[split] += found
            if not found:
                notes.add(f"declared {split} folders or lists that are absent or empty, skipped", entry)
    if not any(sources.values()):
        entry = next(iter(description.splits.values()))[0]
        raise UserError(
            f"{description.file}: no split has images; {entry!r}, for one, is not in {tree.root} or is "
            "empty. Correct the paths, which start at 'path' or at this file's folder."
        )
    return {split: paths for split, paths in sources.items() if paths}


def _without_roboflow_prefix(tree: Tree, splits: dict[str, list[str]]) -> dict[str, list[str]]:
    """Roboflow's ../train/images means the train/images beside the file, never a neighbouring export's."""
    entries = [entry for entries in splits.values() for entry in entries]
    if not any(entry.startswith("../") and tree.locate(tree.root, entry[3:]) for entry in entries):
        return splits
    return {split: [entry.removeprefix("../") for entry in entries] for split, entries in splits.items()}


def _locate_entry(tree: Tree, entry: str) -> Path | None:
    parts = entry.replace("\\", "/").rstrip("/").split("/")
    tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
    # A stale prefix may go, but not the part that tells the splits apart.
    tails = [tail for tail in tails if split_mentioned(tail) == split_mentioned("/".join(parts[-2:]))]
    return next(filter(None, (tree.locate(tree.root, tail) for tail in [entry, *tails])), None)


def _list_files(tree: Tree) -> dict[str, list[Path]]:
    """Darknet's train.txt and its like."""
    lists = defaultdict(list)
    for file in tree.files({".txt"}, depth=1):
        split = split_called(file.stem)
        if not split or file.stem.lower() == "trainval":
            continue
        # By content, since test1.txt may as well hold the labels of test1.jpg.
        if any(suffix_of(line) in IMAGE_SUFFIXES for _, line in read_lines(file, any_size=True)):
            lists[split].append(file)
    return lists


def _images_by_folder(tree: Tree, notes: Notes) -> dict[str, list[Path]]:
    images = tree.by_split(tree.files(IMAGE_SUFFIXES))
    for image in images.get(None, []):
        notes.add("images that belong to no split, skipped", image)
    return {split: images[split] for split in SPLITS if split in images}


def _class_files(tree: Tree) -> Mapping[str | None, dict[int, str]]:
    """The class lists by split, since labelImg writes one into every folder of labels."""
    files = [
        file
        for file in tree.files({".txt", ".names", ".labels"})
        if file.name.lower() in CLASS_FILES or file.suffix.lower() == ".names"
    ]
    chosen: dict[str | None, Path] = {}
    for file in files:
        other = chosen.setdefault(tree.split_of(file.parent), file)
        if read_names(other) != read_names(file):
            raise UserError(f"{other} and {file} list different classes. Remove the one that is wrong.")
    return {split: read_names(file) for split, file in chosen.items()}


def _numbered_classes(layout: Layout, count: int | None) -> tuple[str, ...]:
    if count:
        return tuple(map(str, range(count)))
    numbers = [int(name) for read in layout.readers.values() for name in read().names]
    return tuple(map(str, range(max(numbers, default=-1) + 1)))
