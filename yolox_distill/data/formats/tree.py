"""A dataset's folders, each listed once: where its files lie, their splits, and their names as systems spell them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from yolox_distill.data.draft import split_called, split_mentioned, without_split
from yolox_distill.data.images import DECODED_SUFFIXES, IMAGE_SUFFIXES
from yolox_distill.errors import UserError

LABEL_SUFFIXES = (".xml", ".txt", ".json")
EVERYTHING = "trainval"  # in place of a split, for a list of train and val together
IMAGE_NAME = re.compile(rf".+?({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})(?=$|[\s,;])", re.IGNORECASE)
_MAX_DEPTH = 32
_SYSTEM_FOLDERS = ("__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN")
_MASK_FOLDERS = ("segmentationclass", "segmentationobject", "masks")
_DERIVED_WORD = re.compile(
    r"mask|segment|panoptic|thumb|overlay|visuali[sz]|ground.?truth|(?<![a-z])(segs?|gt|depth|labels?)(?![a-z])"
)
_ADDRESS = re.compile(r".*\?d=(?P<local>.+)|[a-z][a-z0-9]+://(?P<remote>[^?]+).*")


def fold(name: str) -> str:
    """Returns a file name without letter case, the encoding of its accents, or the %20 of a URL."""
    return unicodedata.normalize("NFC", unquote(name, errors="surrogateescape")).casefold()


def as_path(written: str) -> str:
    """Returns a path with forward slashes, from a Windows path, a URL or Label Studio's address of a local file."""
    if ("?d=" in written or "://" in written) and (address := _ADDRESS.fullmatch(written)):
        written = re.sub("(?i)%2F|%5C", "/", address["local"] or address["remote"])
    return written.replace("\\", "/")


def file_name(written: str) -> str:
    return as_path(written).rpartition("/")[2]


def folder_of(written: str) -> str:
    return as_path(written).rpartition("/")[0]


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def stem_key(name: str) -> str:
    """Returns a file's folded name without its suffix, which an image and its annotation file have in common."""
    known = suffix_of(name) in IMAGE_SUFFIXES or suffix_of(name) in LABEL_SUFFIXES
    return fold(name.rpartition(".")[0] if known else name)


def exported_split(folder: Path) -> str | None:
    """Returns the split, if the folder is one of an export's and does not merely happen to be called "test"."""
    split = split_called(folder.name)
    return split if split and any(folder.parent.glob("[Tt]rain*/")) else None


class Listing(NamedTuple):
    folders: list[str]
    files: dict[str, None]  # in order, and quick to look up
    fault: str | None = None  # why the folder could not be listed


class Tree:
    """The folders below `root`. Links are followed but not resolved, so a linked `images/` keeps its `labels/`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.listing = cache(_list_folder)
        self.split_of = cache(self._split_of)
        self._walk = cache(lambda top, depth: list(self._descend(top, depth, ())))
        self._by_folded_name = cache(self._fold_names)
        self._own_split = exported_split(root)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Tree, (self.root,)  # without the caches, which cannot be pickled for a spawned worker

    def file_names(self, folder: Path) -> dict[str, None]:
        """Returns the files of a folder that data is read from, which therefore has to be listable."""
        listing = self.listing(folder)
        if listing.fault:
            raise UserError(f"Cannot list the folder {folder}: {listing.fault}. Make it readable, or move it away.")
        return listing.files

    def folders(self, top: Path | None = None, depth: int = _MAX_DEPTH) -> list[Path]:
        """Returns `top`, which is the root unless given, and the folders below it."""
        return self._walk(top or self.root, depth)

    def files(self, suffixes: Collection[str], top: Path | None = None, depth: int = _MAX_DEPTH) -> list[Path]:
        endings = tuple(suffixes)
        return [
            folder / name
            for folder in self.folders(top, depth)
            for name in self.file_names(folder)
            if name.lower().endswith(endings)
        ]

    def images(self, top: Path | None = None) -> list[Path]:
        """Returns the image files, without a raw or HEIC original that has a converted copy beside it."""
        files = self.files(IMAGE_SUFFIXES, top)
        others = {file for file in files if suffix_of(file.name) not in DECODED_SUFFIXES}
        decoded = {(file.parent, stem_key(file.name)) for file in files if file not in others} if others else set()
        return [file for file in files if file not in others or (file.parent, stem_key(file.name)) not in decoded]

    @cached_property
    def derived_folders(self) -> set[Path]:
        """The folders of masks, thumbnails and the like, whose files have the names of the photos.

        The name of the folder is not enough, since `with_mask/` holds photos: most of its files must have namesakes
        in a folder that is less named so.
        """
        hints = {f: len(_DERIVED_WORD.findall(str(f.relative_to(self.root)).lower())) for f in self.folders()}
        derived = {folder for folder in hints if folder != self.root and folder.name.lower() in _MASK_FOLDERS}
        if not any(count and self._image_stems(folder) for folder, count in hints.items()):
            return derived
        fewest: dict[str, int] = {}
        for folder in sorted(hints, key=hints.__getitem__):
            stems = self._image_stems(folder)
            if 2 * sum(fewest.setdefault(stem, hints[folder]) < hints[folder] for stem in stems) > len(stems):
                derived.add(folder)
        return derived

    def locate(self, base: Path, written: str) -> Path | None:
        """Returns the file or folder at a path written on any system, in any letter case."""
        written = as_path(written)
        path = Path(os.path.normpath(base / written))
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            return path
        path = base
        for part in Path(os.path.normpath(written)).parts:
            if not path.is_dir():
                return None
            matches = self._by_folded_name(path).get(fold(part), [])
            if part != ".." and len(matches) != 1:
                return None
            path = path.parent if part == ".." else path / matches[0]
        return path

    def locate_folders(self, base: Path, *written: str) -> list[Path]:
        """Returns those of these folders that exist."""
        return [path for name in written if (path := self.locate(base, name)) and path.is_dir()]

    def _split_of(self, folder: Path) -> str | None:
        """Returns the split that a folder, or the nearest one above it in the dataset, is named after."""
        parts = folder.relative_to(self.root).parts if folder.is_relative_to(self.root) else ()
        for naming in (split_called, split_mentioned):
            if split := next(filter(None, map(naming, reversed(parts))), None):
                return split
        return self._own_split

    def by_split(self, files: Iterable[Path]) -> dict[str | None, list[Path]]:
        """Returns the files by the split of their folder. Those of no split are train, unless others are."""
        groups = defaultdict(list)
        for file in files:
            groups[self.split_of(file.parent)].append(file)
        return {split or (None if "train" in groups else "train"): group for split, group in groups.items()}

    def twins(self, folder: Path, ours: tuple[str, ...], theirs: tuple[str, ...]) -> list[Path]:
        """Returns the folders whose path has one of `theirs` for one of `ours`: labels/train for images/train."""
        above = [above for above in (folder, *folder.parents) if above.name.lower() in ours]
        places = [(top.parent, f"{name}/{folder.relative_to(top)}") for top in above for name in theirs]
        return [twin for base, written in places for twin in self.locate_folders(base, written)]

    def _image_stems(self, folder: Path) -> list[str]:
        return [stem_key(name) for name in self.listing(folder).files if suffix_of(name) in IMAGE_SUFFIXES]

    def _fold_names(self, folder: Path) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in (*self.listing(folder).folders, *self.listing(folder).files):
            names[fold(name)].append(name)
        return names

    def _descend(self, folder: Path, depth: int, above: tuple[Path, ...]) -> Iterator[Path]:
        real = folder.resolve()
        if any(ancestor.is_relative_to(real) for ancestor in above):  # a link back up the tree
            return
        yield folder
        if depth:
            for name in self.listing(folder).folders:
                yield from self._descend(folder / name, depth - 1, (*above, real))


def export_of(file: Path) -> tuple[Tree, dict[str, Path]]:
    """Returns an annotation file's dataset, and its files by split: this one, and if it is train, those named alike."""
    root = file.parent
    while root.name.lower() == "annotations" or exported_split(root):
        root = root.parent
    tree = Tree(root)
    split = split_of_file(tree, file)
    files = {split or "train": file}
    if split == "train":
        place = file.relative_to(root)
        for other in tree.files({file.suffix.lower()}, depth=len(place.parts) - 1):
            if without_split(str(other.relative_to(root))) == without_split(str(place)):
                files.setdefault(split_of_file(tree, other) or "train", other)
    return tree, files


def image_folders(tree: Tree, file: Path, split: str) -> list[Path]:
    """Returns the folders at which the image paths of an annotation file may start, the likeliest first."""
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


def split_of_file(tree: Tree, file: Path) -> str | None:
    """Returns the split that an annotation file, or its folder, is named after."""
    folder = split_called(file.parent.name) if file.parent != tree.root else None
    return folder or split_mentioned(file.stem) or tree.split_of(file.parent)


def split_lists(tree: Tree, top: Path, depth: int) -> dict[str, list[Path]]:
    """Returns the text files that are named as a split's list, by split or under `EVERYTHING`."""
    lists = defaultdict(list)
    for file in tree.files({".txt"}, top, depth):
        # By whole name: train_val.txt is VOC's list for the class "train".
        stem = re.sub(r"[_-]?(list|set|files|images)$", "", file.stem.lower())
        if split := EVERYTHING if stem in ("trainval", "default") else split_called(stem):
            lists[split].append(file)
    return lists


def _list_folder(folder: Path) -> Listing:
    """Returns a folder's entries in order, without hidden files and those that operating systems add."""
    listing = Listing([], {})
    try:
        entries = [entry for entry in os.scandir(folder) if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        return listing._replace(fault=error.strerror)
    for entry in sorted(entries, key=lambda entry: entry.name):
        with suppress(OSError):  # a link that leads to itself is as absent as one that leads nowhere
            if entry.is_file():
                listing.files[entry.name] = None
            elif entry.is_dir():
                listing.folders.append(entry.name)
    return listing
