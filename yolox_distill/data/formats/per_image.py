"""What Pascal VOC, LabelMe and named rows share: a file for each image, and splits that come from lists or folders."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from yolox_distill.data.draft import Draft, DraftBuilder, Layout, Notes, split_mentioned
from yolox_distill.data.formats.class_files import class_list
from yolox_distill.data.formats.pairing import Finder, Wanted, pair
from yolox_distill.data.formats.text import read_lines
from yolox_distill.data.formats.tree import (
    EVERYTHING,
    IMAGE_NAME,
    Tree,
    as_path,
    file_name,
    folder_of,
    split_lists,
    stem_key,
)

_ANNOTATION_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls", "json", "jsons", "label_2")
_IMAGE_FOLDERS = ("JPEGImages", "images", "image_2")


class FileFormat(NamedTuple):
    """A format that has an annotation file for each image."""

    name: str
    suffix: str
    class_files: Collection[str]
    # Adds a file's image and boxes, and returns the image's path as the file gives it; or None if it adds nothing.
    parse: Callable[[Path, DraftBuilder], str | None]

    @property
    def kind(self) -> str:
        return self.suffix[1:].upper()


class Unlabelled(NamedTuple):
    """An image that a list names, though it has no annotation file."""

    name: str
    project: Path


class Paired(NamedTuple):
    """An annotation file, and the image that a list puts on the same line."""

    file: Path
    image: str


Entry = Path | Unlabelled | Paired


def per_image_layout(tree: Tree, form: FileFormat, files: list[Path]) -> Layout:
    """Returns the layout of a dataset of these files. Lists decide their splits, and else the names of folders."""
    layout = Layout(form.name, tree.root, {})
    layout.classes = class_list(tree, layout, form.class_files)
    splits: dict[str, list[Entry]] = {}
    for split, entries in _listed(Finder(tree, {form.suffix}), layout):
        splits.setdefault(split, []).extend(entries)
    listed = {entry.file if isinstance(entry, Paired) else entry for entries in splits.values() for entry in entries}
    for folder_split, unlisted in tree.by_split(file for file in files if file not in listed).items():
        if folder_split is None or folder_split in splits:
            layout.notes.add(f"{form.kind} files that belong to no split, not read", unlisted[0], len(unlisted))
        else:
            splits[folder_split] = [*unlisted]
    if not listed:
        _note_unlabelled_images(tree, form, files, layout.notes)
    layout.readers = {split: partial(read_entries, tree, form, split, entries) for split, entries in splits.items()}
    return layout


def read_entries(tree: Tree, form: FileFormat, split: str, entries: Sequence[Entry]) -> Draft:
    """Returns the draft of these annotation files and background images."""
    builder, images = DraftBuilder(f"the {split} split of {tree.root}"), _Images(tree, form.suffix)
    wanted, background = list[Wanted](), list[int]()
    for entry in entries:
        if isinstance(entry, Unlabelled):
            builder.add_image(entry.name, source=entry.name)
            background.append(len(wanted))
            wanted.append(images.of_listed(entry))
        elif isinstance(entry, Paired):
            if form.parse(entry.file, builder) is not None:
                wanted.append(Wanted(str(entry.file), entry.image, entry.image, exact=True))
        elif (written := form.parse(entry, builder)) is not None:
            wanted.append(images.of_file(entry, written))
    pairing = pair(images.finder, wanted, split, builder.notes)
    unlabelled = list(filter(None, (pairing.paths[index] for index in background)))
    for path in unlabelled:
        builder.notes.add(f"listed images with no {form.kind} file, used as background", path)
    return pairing.applied_to(replace(builder.finish(), unlabelled=unlabelled))


class _Images:
    """Finds the image of an annotation file: the one of its own name, since the name inside goes stale on renaming."""

    def __init__(self, tree: Tree, suffix: str) -> None:
        self.finder = Finder(tree)
        self._annotations = Finder(tree, {suffix})
        self._twins = cache(partial(tree.twins, ours=_ANNOTATION_FOLDERS, theirs=_IMAGE_FOLDERS))

    def of_file(self, file: Path, written: str) -> Wanted:
        folder, name = file.parent, file_name(written)
        bases = [folder, *self._twins(folder)]
        # A folder that is not named after a split may hold the annotations of them all.
        want = partial(Wanted, str(file), any_split=self.finder.tree.split_of(folder) is None)
        same_name = stem_key(name) == stem_key(file.name)
        own = name if same_name else file.name
        if found := self.finder.find(own, bases):
            return want(f"{folder}/{own}", found, True)
        if not same_name and (not name or self._annotations.find(name, [folder])):
            return want(f"{folder}/{own}", None, False)
        found = self.finder.find(name, bases) or self.finder.find(written, [folder])
        # Only a path that leads out of the folder, as LabelMe's do, is as certain as an image beside the file.
        exact = bool(found) and same_name and as_path(written).startswith("../")
        return want(f"{folder}/{own if self.finder.exists(own) else name}", found, exact)

    def of_listed(self, entry: Unlabelled) -> Wanted:
        found = self.finder.find(entry.name, self.finder.tree.locate_folders(entry.project, *_IMAGE_FOLDERS, "."))
        return Wanted(entry.name, f"{entry.project}/{as_path(entry.name)}", found, exact=bool(found))


def _listed(annotations: Finder, layout: Layout) -> Iterator[tuple[str, list[Entry]]]:
    """Yields the splits and entries of the lists under each ImageSets/, or else of those at the top of the dataset."""
    tree = annotations.tree
    projects = {
        folder.parent: lists
        for folder in tree.folders()
        if folder.name.lower() == "imagesets"
        if (lists := split_lists(tree, tree.locate_folders(folder, "Main", ".")[0], depth=0))
    }
    if not projects:
        found = split_lists(tree, tree.root, depth=1).items()
        projects[tree.root] = {split: [f for f in files if _lists_files(f, annotations)] for split, files in found}
    for project, lists in projects.items():
        layout.used_files.update(file for files in lists.values() for file in files)
        entries = {
            split: [entry for file in files for entry in _entries(file, project, annotations)]
            for split, files in lists.items()
        }
        everything, validation = entries.pop(EVERYTHING, []), set(entries.get("val", []))
        entries["train"] = entries.get("train") or [entry for entry in everything if entry not in validation]
        yield from ((split, list(dict.fromkeys(listed))) for split, listed in entries.items() if listed)


def _lines(file: Path) -> list[tuple[str | None, str]]:
    """Returns each line's image, where it has one with a suffix, and what stands for its annotation file."""
    lines: list[tuple[str | None, str]] = []
    for line in dict.fromkeys(line for _, line in read_lines(file, any_size=True)):
        image = match[0] if (match := IMAGE_NAME.match(line)) else None
        rest = line.removeprefix(image or "").lstrip(" \t,;")
        lines.append((image, rest if image is None or rest.lower().endswith((".xml", ".json")) else image))
    return lines


def _lists_files(file: Path, annotations: Finder) -> bool:
    """Returns whether most lines of the file name annotation files, since test1.txt could be anything."""
    lines = _lines(file)
    return 2 * sum(annotations.exists(file_name(written)) for _, written in lines) > len(lines)


def _entries(file: Path, project: Path, annotations: Finder) -> Iterator[Entry]:
    tree, lines = annotations.tree, _lines(file)
    split = split_mentioned(file.stem) or "train"
    # KITTI keeps val in training/ too, and numbers its test images from 0 again.
    kitti = ("label_2",) if split == "test" else ("label_2", "training/label_2")
    bases, images = [*tree.locate_folders(project, "Annotations", *kitti, "."), file.parent], Finder(tree)
    found = [annotations.find(written, bases) for _, written in lines]
    # Where the list's paths hold, a line without its file is a background image, whatever other folders have.
    paths_hold = any(found)
    searched = [at for at, (_, written) in enumerate(lines) if found[at] or not (paths_hold and folder_of(written))]
    places = (os.path.normpath(f"{bases[0]}/{as_path(lines[at][1])}") for at in searched)
    wanted = [Wanted(place, place, found[at], bool(found[at])) for at, place in zip(searched, places, strict=True)]
    paths = dict(zip(searched, pair(annotations, wanted, split, Notes()).paths, strict=True))
    for at, (image, written) in enumerate(lines):
        if (path := paths.get(at)) is None:
            yield Unlabelled(image or written, project)
        elif image and (beside := images.find(image, [project, file.parent])):
            yield Paired(Path(path), beside)
        else:
            yield Path(path)


def _note_unlabelled_images(tree: Tree, form: FileFormat, files: list[Path], notes: Notes) -> None:
    folders = defaultdict(list)
    for file in files:
        folders[stem_key(file.name)].append(file.parent)
    images = defaultdict(list)
    for image in tree.images():
        if image.parent not in tree.derived_folders:
            images[stem_key(image.name)].append(image)
    for stem, namesakes in images.items():
        if len(namesakes) > len(labelled := folders[stem]):
            example = next((image for image in reversed(namesakes) if image.parent not in labelled), namesakes[-1])
            what = f"images with no {form.kind} file of their name, skipped unless one names them"
            notes.add(what, example, len(namesakes) - len(labelled))
