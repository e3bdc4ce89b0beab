"""The YAML file of a YOLO dataset, and the splits and classes that it or the dataset's folders give."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from yolox_distill.data.classes import MAX_CLASSES, distinct_names
from yolox_distill.data.draft import SPLITS, Layout, Notes, split_called, split_mentioned, without_split
from yolox_distill.data.formats.class_files import (
    NamesBySplit,
    find_class_files,
    names_of_split,
    refuse_other_numbering,
    settle_classes,
)
from yolox_distill.data.formats.pairing import Finder
from yolox_distill.data.formats.text import over_limit, read_lines, read_text, skim_text
from yolox_distill.data.formats.tree import EVERYTHING, Tree, file_name, split_lists, suffix_of
from yolox_distill.data.formats.yolo import is_label_file, read_yolo
from yolox_distill.data.images import IMAGE_SUFFIXES
from yolox_distill.errors import UserError, first_line

MAX_YAML_BYTES = 4 * 2**20
MAX_YAML_MARKS = 3 * MAX_CLASSES  # line ends, commas and the like, since the parser is slow for each entry
_DATASET_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:names|nc)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_SPLIT_KEY = re.compile(r"""(?:^|[{,\r])\s{0,8}["']?(?:train|val|valid|names)["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_INDEX = re.compile(r"\d{1,9}")
_NULL = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Description:
    """What a dataset's YAML file says."""

    file: Path = field(compare=False)
    path: str  # where the entries of the splits start
    splits: dict[str, list[str]]  # folders and list files, as written
    names: dict[int, str] | None
    count: int | None  # "nc"
    keypoints: bool | None  # None where it has neither "kpt_shape" nor a "task"
    overridden: list[str]  # the keys that name a split which another key names too


def _read_description(file: Path) -> Description:
    settings = _load(file)
    splits, keys = {}, defaultdict(list)
    # Of two keys for one split, the last holds, and the split's own name comes last.
    for key, value in sorted(settings.items(), key=lambda item: item[0] in SPLITS):
        entries = value if isinstance(value, list) else [value]
        if split := split_called(key):
            if not all(isinstance(entry, str) for entry in entries):
                raise UserError(f"{file}: {key!r} has to be a folder, a list file or a list of those. Correct it.")
            if entries := [entry.strip() for entry in entries if entry not in _NULL]:
                splits[split] = entries
                keys[split].append(key)
    path = settings.get("path", "")
    if not isinstance(path, str):
        raise UserError(f"{file}: 'path' has to be one folder. Correct it.")
    count = _count(settings, file)
    names = _names(settings, count, file)
    task = "pose" if "kpt_shape" in settings else settings.get("task")
    keypoints = task == "pose" if task in ("pose", "segment", "obb") else None
    overridden = [key for same in keys.values() for key in same[:-1]]
    return Description(file, "" if path in _NULL else path, splits, names, count, keypoints, overridden)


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
    text = read_text(file, at_most=MAX_YAML_BYTES)
    if sum(map(text.count, "\r\n,[{")) > MAX_YAML_MARKS:
        raise over_limit(file, f"{MAX_YAML_MARKS:,} lines and entries")
    try:
        settings = yaml.load(text, Loader=_Loader)
    except RecursionError as error:
        raise UserError(f"{file} nests too deeply. Write the names and paths out plainly.") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else str(file)
        problem = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{where}: this is not valid YAML ({problem}). Correct it.") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} does not describe a dataset. It needs the keys 'train', 'val' and 'names'.")
    return {key.lower(): value for key, value in settings.items()}


def _count(settings: dict[str, Any], file: Path) -> int | None:
    count = settings.get("nc", "")
    if count in _NULL:
        return None
    if not isinstance(count, str) or not _INDEX.fullmatch(count) or int(count) > MAX_CLASSES:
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


def has_yolo_labels(images: Finder) -> bool:
    return any(images.exists(file.name) and is_label_file(file) for file in images.tree.files({".txt"}))


def find_description(tree: Tree) -> Path | None:
    """Returns the dataset's YAML file, of any name, in the highest folder that has one."""
    for depth in range(3):
        files = [file for file in tree.files({".yaml", ".yml"}, depth=depth) if is_description(file)]
        for file in files[1:]:
            if file.parent != files[0].parent or _read_description(file) != _read_description(files[0]):
                raise UserError(f"Both {files[0]} and {file} describe a dataset. Give the one you mean.")
        if files:
            return files[0]
    return None


def yolo_file(file: Path, classes: Sequence[str] | None) -> Layout:
    """Returns the layout that a YAML file describes. `classes` names the numbers if nothing else does."""
    description, notes = _read_description(file), Notes()
    layout = yolo_folder(Tree(_root(description, notes)), classes, description)
    for note in notes:
        layout.notes.add(note.what, note.example)
    for key in description.overridden:
        layout.notes.add("keys that name a split which another key names too, not followed", f"{key!r} in {file}")
    return layout


def _root(description: Description, notes: Notes) -> Path:
    """Returns the folder at which the splits' entries start: `path`, from the file's folder or the working folder."""
    home, written = description.file.parent, description.path.rstrip("/\\") or "."
    tree, entries = Tree(home), [entry for entries in description.splits.values() for entry in entries]

    def holding(base: Path, *paths: str) -> list[Path]:
        return [root for root in tree.locate_folders(base, *paths) if any(tree.locate(root, e) for e in entries)]

    beside, working = holding(home, written), holding(Path.cwd(), written, f"datasets/{written}")
    if written == "." and any(_locate_entry(tree, entry) for entry in entries):
        return home
    if beside and working and not beside[0].samefile(working[0]):
        notes.add("folders that 'path' could mean from the working folder, not read", working[0])
    if working and not beside and not Path(written).is_absolute():
        notes.add("YAML files whose paths start at the working folder", description.file)
    # A path from another machine, or from Ultralytics' own datasets folder, often ends in the right name.
    renamed = holding(home, ".", file_name(written), f"../{file_name(written)}")
    return [*beside, *working, *renamed, *tree.locate_folders(home, written), home][0]


def yolo_folder(tree: Tree, classes: Sequence[str] | None, description: Description | None = None) -> Layout:
    """Returns the layout of a YOLO dataset, whose lists, folders and class files say what a YAML file does not."""
    layout = Layout("yolo", tree.root, {}, used_files={description.file} if description else set())
    if description and description.splits:
        sources = _declared_sources(tree, description, layout.notes)
    else:
        sources = _list_files(tree) or _images_by_folder(tree, layout.notes)
    layout.used_files.update(path for paths in sources.values() for path in paths if suffix_of(path.name) == ".txt")

    names: NamesBySplit
    if description and description.names:
        refuse_other_numbering(tree, description.names, description.file)
        names = {None: description.names}
    else:
        names = find_class_files(tree, layout) or ({None: dict(enumerate(classes))} if classes else {})
    keypoints = description.keypoints if description else None
    for split in (split for split in SPLITS if split in sources):
        layout.readers[split] = partial(read_yolo, tree, split, sources[split], names_of_split(names, split), keypoints)
    settle_classes(layout, names, description.count if description else None)
    return layout


def _declared_sources(tree: Tree, description: Description, notes: Notes) -> dict[str, list[Path]]:
    """Returns each split's images and list files."""
    sources: dict[str, list[Path]] = defaultdict(list)
    absent, places = {}, []
    for split, entries in _without_roboflow_prefix(tree, description.splits).items():
        for entry in entries:
            path = _locate_entry(tree, entry)
            found = [] if path is None else tree.images(path) if path.is_dir() else [path]
            sources[split] += found
            places += [path] if path and found else []
            if path is None:
                absent[split] = entry
            if not found:
                notes.add(f"declared {split} folders or lists that are absent or empty, skipped", entry)
    if not any(sources.values()):
        entry = next(iter(description.splits.values()))[0]
        raise UserError(
            f"{description.file}: no split has images; {entry!r}, for one, is not in {tree.root} or is "
            "empty. Correct the paths, which start at 'path', this file's folder or the working folder."
        )
    for split, entry in absent.items():
        # An export may declare a split that it does not have, but not half of one, nor one that lies elsewhere.
        twin = None if sources[split] else _undeclared_twin(tree, split, places)
        if sources[split] or twin:
            remedy = f"Did you mean {twin}? Correct the path." if twin else "Correct the path, or remove it."
            raise UserError(f"{description.file}: {entry!r}, named for {split}, is not in {tree.root}. {remedy}")
    return {split: paths for split, paths in sources.items() if paths}


def _undeclared_twin(tree: Tree, split: str, places: list[Path]) -> Path | None:
    """Returns a folder of this split's images that the YAML file does not name, beside those of the other splits."""
    patterns = {without_split(str(place)) for place in places}
    twins = (folder for folder in tree.folders(depth=3) if without_split(str(folder)) in patterns)
    return next((f for f in twins if f not in places and tree.split_of(f) == split and tree.images(f)), None)


def _without_roboflow_prefix(tree: Tree, splits: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns the entries without Roboflow's "../", which means the file's folder and never a neighbouring export."""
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
    """Returns the files that list each split's images, such as Darknet's train.txt."""
    lists = defaultdict(list)
    for split, files in split_lists(tree, tree.root, depth=1).items():
        for file in files if split != EVERYTHING else []:
            # By content, since test1.txt may as well hold the labels of test1.jpg.
            if any(suffix_of(line) in IMAGE_SUFFIXES for _, line in read_lines(file, any_size=True)):
                lists[split].append(file)
    return lists


def _images_by_folder(tree: Tree, notes: Notes) -> dict[str, list[Path]]:
    images = tree.by_split(tree.images())
    for image in images.get(None, []):
        notes.add("images that belong to no split, skipped", image)
    return {split: images[split] for split in SPLITS if split in images}


def is_description(file: Path) -> bool:
    """Returns whether this is a dataset's YAML file, even a damaged one, and not that of a model or a run."""
    text = skim_text(file, MAX_YAML_BYTES)
    return bool(_DATASET_KEY.search(text) and _SPLIT_KEY.search(text))
