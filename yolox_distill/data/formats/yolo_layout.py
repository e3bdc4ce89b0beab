"""Which images of a YOLO dataset belong to which split, and what its classes are called."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yolox_distill.data.classes import merged_names
from yolox_distill.data.draft import Layout
from yolox_distill.data.formats.finder import IMAGE_SUFFIXES, Finder, file_name
from yolox_distill.data.formats.text import read_lines
from yolox_distill.data.formats.tree import Tree, suffix_of
from yolox_distill.data.formats.yolo import CLASS_FILES, YoloSplit, is_label_name, read_yolo
from yolox_distill.data.formats.yolo_yaml import Description, is_description, read_description, read_names
from yolox_distill.data.notes import Notes
from yolox_distill.data.splits import SPLITS, split_called, split_mentioned
from yolox_distill.errors import UserError


def has_yolo_labels(tree: Tree) -> bool:
    images = Finder(tree)
    return any(is_label_name(file.name) and images.exists(file.name) for file in tree.files({".txt"}))


def find_description(tree: Tree) -> Path | None:
    """The dataset's YAML file, of any name, in the highest folder that has one."""
    for depth in range(3):
        files = [file for file in tree.files({".yaml", ".yml"}, depth=depth) if is_description(file)]
        if len(files) > 1:
            first, *others = (replace(read_description(file), file=file.parent) for file in files)
            for file, other in zip(files[1:], others, strict=True):
                if other != first:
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
        lists = [path for path in sources[split] if suffix_of(path.name) == ".txt"]
        images = [str(path) for path in sources[split] if suffix_of(path.name) != ".txt"]
        keypoints = bool(description and description.keypoints)
        layout.readers[split] = partial(read_yolo, tree, YoloSplit(split, images, lists, own, keypoints))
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
    images: dict[str | None, list[Path]] = defaultdict(list)
    for folder in tree.folders():
        images[tree.split_of(folder)] += tree.files(IMAGE_SUFFIXES, folder, depth=0)
    if not images["train"]:
        images["train"] = images.pop(None, [])
    for image in images[None]:
        notes.add("images that belong to no split, skipped", image)
    return {split: images[split] for split in SPLITS if images[split]}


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
