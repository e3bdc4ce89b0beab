"""From a path as an annotation writes it to the file it means, by rule and never by a guess."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from yolox_distill.data.formats.tree import Tree, fold, suffix_of
from yolox_distill.data.notes import Notes
from yolox_distill.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".webp",
        ".tif",
        ".tiff",
        ".gif",
        ".avif",
        ".ppm",
        ".pgm",
    }
)
_LABEL_SUFFIXES = (".xml", ".txt")
# Their files have the names of the photos, and must not stand in for missing ones.
_MASK_FOLDERS = ("segmentationclass", "segmentationobject", "masks")


def file_name(written: str) -> str:
    return written.replace("\\", "/").rpartition("/")[2]


def stem_key(name: str) -> str:
    """What an image, its annotation file and its line in a list have in common."""
    known = suffix_of(name) in IMAGE_SUFFIXES or suffix_of(name) in _LABEL_SUFFIXES
    return fold(name.rpartition(".")[0] if known else name)


class Finder:
    """Finds files of one kind: images, XML files or label files."""

    def __init__(self, tree: Tree, suffixes: Collection[str] = IMAGE_SUFFIXES) -> None:
        self._tree = tree
        self._suffixes = suffixes
        self._folders: dict[tuple[Path, str], _Folder | None] = {}

    def find(self, written: str, bases: Iterable[Path]) -> str | None:
        """The file at this path from the first base that has it, in any letter case or with any suffix."""
        parent, slash, name = written.replace("\\", "/").rpartition("/")
        for base in bases:
            folder = self._folder(base, parent + slash)
            if folder is None:
                continue
            if name in folder.names and self._is_our_kind(name):
                return folder.prefix + name
            if matches := folder.by_stem.get(stem_key(name)):
                return _only(written, _same_name(name, [folder.prefix + match for match in matches]))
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
        """An image that is named in full may have any suffix, or none."""
        suffix = suffix_of(name)
        return suffix in self._suffixes or (self._suffixes is IMAGE_SUFFIXES and suffix not in _LABEL_SUFFIXES)

    def _find_tail(self, written: str, bases: Sequence[Path]) -> str | None:
        """The file at this path without a stale prefix, but still with its own folder."""
        parts = written.replace("\\", "/").split("/")
        tails = ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
        return next(filter(None, (self.find(tail, bases) for tail in tails)), None)

    def _folder(self, base: Path, written: str) -> "_Folder | None":
        key = base, written
        if key not in self._folders:
            found = self._tree.locate_folders(base, written)
            self._folders[key] = _Folder(self._tree, found[0], self._suffixes) if found else None
        return self._folders[key]

    @cached_property
    def _everywhere(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for folder in self._tree.folders():
            if folder.name.lower() in _MASK_FOLDERS:
                continue
            for name in self._tree.listing(folder).files:
                if suffix_of(name) in self._suffixes:
                    by_stem[stem_key(name)].append(f"{folder}{os.sep}{name}")
        return by_stem


class _Folder:
    def __init__(self, tree: Tree, path: Path, suffixes: Collection[str]) -> None:
        self.prefix = f"{path}{os.sep}"
        self.names = frozenset(tree.listing(path).files)
        self._suffixes = suffixes

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for name in self.names:
            if suffix_of(name) in self._suffixes:
                by_stem[stem_key(name)].append(name)
        return by_stem


def _same_name(name: str, paths: list[str]) -> list[str]:
    """Those that agree in the suffix too, if any do."""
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
