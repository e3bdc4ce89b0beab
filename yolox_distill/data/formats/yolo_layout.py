"""The splits and classes of a YOLO dataset, from its YAML file or its folders."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from yolox_distill.data.draft import Layout, Notes
from yolox_distill.data.formats.class_files import (
    NamesBySplit,
    find_class_files,
    names_of_split,
    refuse_other_numbering,
    settle_classes,
)
from yolox_distill.data.formats.finder import Finder
from yolox_distill.data.formats.lists import EVERYTHING, is_description, split_lists
from yolox_distill.data.formats.text import read_lines
from yolox_distill.data.formats.tree import Tree, file_name, suffix_of
from yolox_distill.data.formats.yolo import YoloSplit, is_label_file, read_yolo
from yolox_distill.data.formats.yolo_yaml import Description, read_description
from yolox_distill.data.images import IMAGE_SUFFIXES
from yolox_distill.data.splits import SPLITS, split_mentioned, without_split
from yolox_distill.errors import UserError


def has_yolo_labels(images: Finder) -> bool:
    return any(images.exists(file.name) and is_label_file(file) for file in images.tree.files({".txt"}))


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
    """The layout that a YAML file describes. `classes` names the numbers if nothing else does."""
    description, notes = read_description(file), Notes()
    layout = yolo_folder(Tree(_root(description, notes)), classes, description)
    for note in notes:
        layout.notes.add(note.what, note.example)
    for key in description.overridden:
        layout.notes.add("keys that name a split which another key names too, not followed", f"{key!r} in {file}")
    return layout


def _root(description: Description, notes: Notes) -> Path:
    """Where the entries of the splits start: at `path` from the file's folder, or else from the working folder."""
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
    """The layout of a YOLO dataset, whose lists, folders and class files say what a YAML file does not."""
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
    for split in (split for split in SPLITS if split in sources):
        own = names_of_split(names, split)
        keypoints = description.keypoints if description else None
        layout.readers[split] = partial(read_yolo, tree, YoloSplit(split, sources[split], own, keypoints))
    settle_classes(layout, names, description.count if description else None)
    return layout


def _declared_sources(tree: Tree, description: Description, notes: Notes) -> dict[str, list[Path]]:
    """Each split's images and list files."""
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
    """A folder with images of this split that lies as those of the other splits do."""
    patterns = {without_split(str(place)) for place in places}
    twins = (folder for folder in tree.folders(depth=3) if without_split(str(folder)) in patterns)
    return next((f for f in twins if f not in places and tree.split_of(f) == split and tree.images(f)), None)


def _without_roboflow_prefix(tree: Tree, splits: dict[str, list[str]]) -> dict[str, list[str]]:
    """The entries without Roboflow's "../", which means the folder of the file and never a neighbouring export."""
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
    """Darknet's train.txt and its like, by split."""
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
