"""Which VOC XML files belong to which split."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from yolox_distill.data.classes import distinct_names
from yolox_distill.data.draft import Layout
from yolox_distill.data.formats.finder import IMAGE_SUFFIXES, Finder, stem_key
from yolox_distill.data.formats.text import read_lines
from yolox_distill.data.formats.tree import Tree
from yolox_distill.data.formats.voc import Unlabelled, read_voc
from yolox_distill.data.splits import split_called


def voc_folder(tree: Tree, files: list[Path]) -> Layout:
    layout = Layout("voc", tree.root, {}, _label_map(tree))
    splits = _listed(tree)
    listed = {entry for entries in splits.values() for entry in entries}
    by_folder = defaultdict(list)
    for file in files:
        if file not in listed:
            by_folder[file.parent].append(file)

    settled = set(splits)
    named = {folder: tree.split_of(folder) for folder in by_folder}
    spare = None if "train" in named.values() else "train"
    for folder, unlisted in by_folder.items():
        split = named[folder] or spare
        if split is None or split in settled:
            layout.notes.add("XML files that belong to no split, not read", unlisted[0], len(unlisted))
        else:
            splits.setdefault(split, []).extend(unlisted)

    if not listed:
        _note_unlabelled_images(tree, files, layout)
    for split, entries in splits.items():
        layout.readers[split] = partial(read_voc, tree, split, entries)
    return layout


def _listed(tree: Tree) -> dict[str, list[Path | Unlabelled]]:
    """The entries of the lists under ImageSets/. A VOCdevkit's years are joined."""
    finder = Finder(tree, {".xml"})
    splits: dict[str, list[Path | Unlabelled]] = {}
    for folder in tree.folders():
        if folder.name.lower() != "imagesets":
            continue
        bases = tree.locate_folders(folder.parent, "Annotations", ".")
        for split, names in _lists(tree, tree.locate_folders(folder, "Main", ".")[0]).items():
            for name in names:
                file = finder.find(name, bases) or finder.search(name, split)
                splits.setdefault(split, []).append(Path(file) if file else Unlabelled(name, folder.parent))
    return splits


def _lists(tree: Tree, folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = defaultdict(list)
    for file in tree.files({".txt"}, folder, depth=0):
        # By whole name: train_val.txt is VOC's list for the class "train".
        split = "all" if file.stem.lower() in ("trainval", "default") else split_called(file.stem)
        if split:
            names[split] += (line for _, line in read_lines(file, any_size=True))
    everything = names.pop("all", [])
    if not names["train"]:
        validation = set(names["val"])
        names["train"] = [name for name in everything if name not in validation]
    return {split: list(dict.fromkeys(listed)) for split, listed in names.items() if listed}


def _label_map(tree: Tree) -> tuple[str, ...] | None:
    """CVAT's class list, whose rows are name:colour:parts:actions."""
    file = tree.locate(tree.root, "labelmap.txt")
    if file is None:
        return None
    names = [line.rsplit(":", 3)[0] for _, line in read_lines(file) if not line.startswith("#")]
    return distinct_names(name for name in names if name.strip().lower() != "background")


def _note_unlabelled_images(tree: Tree, files: list[Path], layout: Layout) -> None:
    labelled = {stem_key(file.name) for file in files}
    for image in tree.files(IMAGE_SUFFIXES):
        if stem_key(image.name) not in labelled:
            layout.notes.add("images with no XML file of their name, skipped unless one names them", image)
