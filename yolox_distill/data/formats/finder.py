"""A dataset's folders, each listed once, and the file that a path in an annotation means, by rule and not by guess."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from yolox_distill.data.draft import Notes
from yolox_distill.data.splits import split_called, split_mentioned
from yolox_distill.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm"}
)
_LABEL_SUFFIXES = (".xml", ".txt")
# Their files have the names of the photos, and must not stand in for missing ones.
_MASK_FOLDERS = ("segmentationclass", "segmentationobject", "masks")
_MAX_DEPTH = 32


def fold(name: str) -> str:
    """A file name as Windows and macOS compare it: without letter case or the encoding of its accents."""
    return unicodedata.normalize("NFC", name).casefold()


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def file_name(written: str) -> str:
    return written.replace("\\", "/").rpartition("/")[2]


def stem_key(name: str) -> str:
    """What an image, its annotation file and its line in a list have in common."""
    known = suffix_of(name) in IMAGE_SUFFIXES or suffix_of(name) in _LABEL_SUFFIXES
    return fold(name.rpartition(".")[0] if known else name)


def exported_split(folder: Path) -> str | None:
    """The split, if the folder is one of an export's and does not merely happen to be called "test"."""
    split = split_called(folder.name)
    return split if split and any(folder.parent.glob("[Tt]rain*/")) else None


class Listing(NamedTuple):
    folders: list[str]
    files: dict[str, None]  # in order, and quick to look up


class Tree:
    """The folders below `root`. Links are followed but not resolved, so a linked `images/` keeps its `labels/`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, Listing] = {}
        self._own_split = exported_split(root)

    def listing(self, folder: Path) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = _list_folder(folder)
        return self._listings[folder]

    def folders(self, top: Path | None = None, depth: int = _MAX_DEPTH) -> Iterator[Path]:
        """`top`, which is the root unless given, and the folders below it."""
        return self._descend(top or self.root, depth, ())

    def files(self, suffixes: Collection[str], top: Path | None = None, depth: int = _MAX_DEPTH) -> list[Path]:
        endings = tuple(suffixes)
        return [
            folder / name
            for folder in self.folders(top, depth)
            for name in self.listing(folder).files
            if name.lower().endswith(endings)
        ]

    def locate(self, base: Path, written: str) -> Path | None:
        """The file or folder at a path written on any system, in any letter case."""
        written = written.replace("\\", "/")
        path = Path(os.path.normpath(base / written))
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            return path
        path = base
        for part in Path(os.path.normpath(written)).parts:
            if not path.is_dir():
                return None
            matches = [name for names in self.listing(path) for name in names if fold(name) == fold(part)]
            if part != ".." and len(matches) != 1:
                return None
            path = path.parent if part == ".." else path / matches[0]
        return path

    def locate_folders(self, base: Path, *written: str) -> list[Path]:
        """Those of these folders that exist."""
        return [path for name in written if (path := self.locate(base, name)) and path.is_dir()]

    def split_of(self, folder: Path) -> str | None:
        """The split that a folder, or the nearest one above it in the dataset, is named after."""
        parts = folder.relative_to(self.root).parts if folder.is_relative_to(self.root) else ()
        for naming in (split_called, split_mentioned):
            if split := next(filter(None, map(naming, reversed(parts))), None):
                return split
        return self._own_split

    def by_split(self, files: Iterable[Path]) -> dict[str | None, list[Path]]:
        """The files by the split of their folder. Those of no split are train, unless others are."""
        groups, split_of = defaultdict(list), cache(self.split_of)
        for file in files:
            groups[split_of(file.parent)].append(file)
        return {split or (None if "train" in groups else "train"): group for split, group in groups.items()}

    def twins(self, folder: Path, ours: tuple[str, ...], theirs: tuple[str, ...]) -> list[Path]:
        """The folders whose path has one of `theirs` for one of `ours`: labels/train for images/train."""
        above = [above for above in (folder, *folder.parents) if above.name.lower() in ours]
        places = [(top.parent, f"{name}/{folder.relative_to(top)}") for top in above for name in theirs]
        return [twin for base, written in places for twin in self.locate_folders(base, written)]

    def _descend(self, folder: Path, depth: int, above: tuple[Path, ...]) -> Iterator[Path]:
        real = folder.resolve()
        if any(ancestor.is_relative_to(real) for ancestor in above):  # a link back up the tree
            return
        yield folder
        if depth:
            for name in self.listing(folder).folders:
                yield from self._descend(folder / name, depth - 1, (*above, real))


def _list_folder(folder: Path) -> Listing:
    """A folder's entries in order, without hidden files and those that macOS adds."""
    listing = Listing([], {})
    try:
        entries = [entry for entry in os.scandir(folder) if entry.name[0] != "." and entry.name != "__MACOSX"]
    except OSError as error:
        logger.warning("Cannot list the folder {!r}: {}.", str(folder), error.strerror)
        return listing
    for entry in sorted(entries, key=lambda entry: entry.name):
        try:
            if entry.is_file():
                listing.files[entry.name] = None
            elif entry.is_dir():
                listing.folders.append(entry.name)
        except OSError as error:  # a link that leads to itself
            logger.warning("Cannot open {!r}: {}.", entry.path, error.strerror)
    return listing


class Finder:
    """Finds files of one kind: images, XML files or label files."""

    def __init__(self, tree: Tree, suffixes: Collection[str] = IMAGE_SUFFIXES) -> None:
        self._tree = tree
        self._suffixes = suffixes
        self._folders = cache(tree.locate_folders)
        self._by_stem = cache(self._index)

    def find(self, written: str, bases: Iterable[Path]) -> str | None:
        """The file at this path from the first base that has it, in any letter case or with any suffix."""
        parent, slash, name = written.replace("\\", "/").rpartition("/")
        for folder in (folder for base in bases for folder in self._folders(base, parent + slash)):
            if name in self._tree.listing(folder).files and self._is_our_kind(name):
                return f"{folder}{os.sep}{name}"
            if matches := self._by_stem(folder).get(stem_key(name)):
                return _only(written, _same_name(name, matches))
        return None

    def search(self, written: str, split: str, *, in_other_splits: bool = False) -> str | None:
        """The one file of this name in the dataset. Of several, the folders written or the split decide."""
        name = file_name(written)
        candidates = self._everywhere.get(stem_key(name), [])
        splits = {path: self._tree.split_of(Path(path).parent) for path in candidates}
        own = [path for path in candidates if splits[path] in (split, None)]
        candidates = _same_name(name, own or (candidates if in_other_splits else []))
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        ranks = {path: (_shared_folders(written, path), splits[path] == split) for path in candidates}
        best = max(ranks.values())
        return _only(written, [path for path in candidates if ranks[path] == best])

    def find_all(self, written: Sequence[str], bases: Sequence[Path], split: str, notes: Notes) -> list[str | None]:
        """A split's files: from the bases where they are there, and else by name."""
        paths = [self.find(path, bases) for path in written]
        lost = [index for index, path in enumerate(paths) if path is None]
        for index in lost:
            paths[index] = self._find_tail(written[index], bases) or self.search(written[index], split)
        # When a split's images are in its own folder, a namesake in another's is a different picture.
        if 2 * paths.count(None) > len(paths):
            for index in lost:
                paths[index] = paths[index] or self.search(written[index], split, in_other_splits=True)
        for index in lost:
            if paths[index]:
                notes.add("images not at their written path, found by name", f"{written[index]} is {paths[index]}")
        return paths

    def exists(self, name: str) -> bool:
        """Whether any file of the dataset has this name, with any suffix."""
        return stem_key(name) in self._everywhere

    def _is_our_kind(self, name: str) -> bool:
        """Whether a file of this name will do. An image that is named in full may have any suffix, or none."""
        suffix = suffix_of(name)
        return suffix in self._suffixes or (self._suffixes is IMAGE_SUFFIXES and suffix not in _LABEL_SUFFIXES)

    def _find_tail(self, written: str, bases: Sequence[Path]) -> str | None:
        """The file at this path without a stale prefix, but still with its own folder."""
        parts = written.replace("\\", "/").split("/")
        tails = ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
        return next(filter(None, (self.find(tail, bases) for tail in tails)), None)

    def _index(self, *folders: Path) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for folder in folders:
            for name in self._tree.listing(folder).files:
                if suffix_of(name) in self._suffixes:
                    by_stem[stem_key(name)].append(f"{folder}{os.sep}{name}")
        return by_stem

    @cached_property
    def _everywhere(self) -> dict[str, list[str]]:
        return self._index(*(folder for folder in self._tree.folders() if folder.name.lower() not in _MASK_FOLDERS))


def _same_name(name: str, paths: list[str]) -> list[str]:
    """The paths that agree in the suffix too, if any do."""
    return [path for path in paths if fold(file_name(path)) == fold(name)] or paths


def _shared_folders(written: str, path: str) -> int:
    ours, theirs = (fold(text).replace("\\", "/").split("/")[-2::-1] for text in (written, path))
    return next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))


def _only(written: str, paths: list[str]) -> str:
    first, *others = sorted(paths)
    for other in others:
        if not Path(first).samefile(other):
            raise UserError(
                f"{written!r} could be {first} or {other}. Remove or rename one of them, or write the path "
                "in full where it is listed."
            )
    return first
