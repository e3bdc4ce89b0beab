"""Which JSON files of a folder are COCO splits, and where their images are."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from yolox_distill.data.classes import merged_names
from yolox_distill.data.draft import Draft, Layout
from yolox_distill.data.formats.coco import read_categories, read_coco
from yolox_distill.data.formats.finder import Finder
from yolox_distill.data.formats.text import skim_text
from yolox_distill.data.formats.tree import Tree, exported_split
from yolox_distill.data.splits import SPLITS, split_called, split_mentioned, without_split
from yolox_distill.errors import UserError, suggestion

_USUAL_NAME = re.compile(r"instances_.*|.*\.coco", re.IGNORECASE)
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


def find_coco_files(tree: Tree) -> list[Path]:
    """The COCO files of a dataset, without the captions, keypoints and image lists that COCO keeps beside them."""
    files = tree.files({".json"})
    official = {file.parent for file in files if file.name.lower().startswith("instances_")}
    files = [file for file in files if not (file.parent in official and file.name.lower().startswith(_OTHER_TASKS))]
    return list(filter(_is_coco, files))


def coco_folder(tree: Tree, files: list[Path], named: Mapping[str, str]) -> Layout:
    """The layout of a dataset of these COCO files. `named` gives those that the user chose, by split."""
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
    """The layout of one COCO file. A train file brings the other splits of its export with it."""
    tree, files = export_of(file)
    files.update({split: [_named_file(tree, split, name)] for split, name in named.items()})
    return _layout(tree, files)


def export_of(file: Path) -> tuple[Tree, dict[str, list[Path]]]:
    """The dataset that a file lies in, and by split the file and, if it is train, those that are named like it."""
    root = file.parent
    while root.name.lower() == "annotations" or exported_split(root):
        root = root.parent
    tree = Tree(root)
    split = split_of_file(tree, file)
    files = {split or "train": [file]}
    if split == "train":
        place = file.relative_to(root)
        for other in tree.files({file.suffix.lower()}, depth=len(place.parts) - 1):
            if without_split(str(other.relative_to(root))) == without_split(str(place)):
                files.setdefault(split_of_file(tree, other) or "train", [other])
    return tree, files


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


def image_folders(tree: Tree, file: Path, split: str) -> list[Path]:
    """Where a `file_name` may start, from the most particular folder to the dataset's root."""
    home = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    parents = [*tree.locate_folders(home, "images", "data"), home]
    subset = file.stem.removeprefix("instances_")
    named = [folder for parent in parents for folder in tree.locate_folders(parent, subset)]
    for wanted in (split_of_file(tree, file), split):
        for parent in parents:
            names = [name for name in tree.listing(parent).folders if wanted and split_called(name) == wanted]
            for name in names if len(names) == 1 else []:
                named += tree.locate_folders(parent / name, ".", "images")
    # A file that names no split only counts as train, and the images beside it are likelier to be its own.
    beside = [] if split_of_file(tree, file) else [file.parent]
    return list(dict.fromkeys([*beside, *named, file.parent, *parents, tree.root]))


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


def split_of_file(tree: Tree, file: Path) -> str | None:
    """The split that an annotation file, or its folder, is named after."""
    folder = split_called(file.parent.name) if file.parent != tree.root else None
    return folder or split_mentioned(file.stem) or tree.split_of(file.parent)


def _is_coco(file: Path) -> bool:
    """Whether this is a COCO file, even a damaged one, which has to be reported and not passed over."""
    if _USUAL_NAME.fullmatch(file.stem):
        return True
    text = skim_text(file)
    marks = sum(f'"{key}"' in text for key in ("images", "annotations", "categories"))
    cut_short = not text.rstrip().endswith(("}", "]"))
    return marks >= 2 or (cut_short and (marks == 1 or split_called(file.stem) is not None))
