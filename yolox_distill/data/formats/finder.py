"""The files that a path in an annotation may mean: the one at that path, or the closest of that name."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from yolox_distill.data.formats.tree import (
    LABEL_SUFFIXES,
    Tree,
    as_path,
    file_name,
    fold,
    folder_of,
    stem_key,
    suffix_of,
)
from yolox_distill.data.images import DECODED_SUFFIXES, IMAGE_SUFFIXES
from yolox_distill.errors import UserError

_FEW = 8  # namesakes, which are quicker to go through than to index


class Namesakes(NamedTuple):
    """The files of one name that lie closest to a written path."""

    paths: list[str]
    last_folders: int  # how many of the written folders they share, counted from the file
    first_folders: int  # and counted from the dataset's root


class Finder:
    """Finds files of one kind: images, annotation files or label files."""

    def __init__(self, tree: Tree, suffixes: Collection[str] = IMAGE_SUFFIXES) -> None:
        self.tree = tree
        self.folders_of = cache(self._split_into_folders)
        self._suffixes = suffixes
        self._folders = cache(tree.locate_folders)
        self._by_stem = cache(self._index)
        self._split_of = cache(lambda folder: tree.split_of(Path(folder)))
        self._of_split = cache(self._namesakes_of_split)
        self._branches: dict[tuple[object, ...], dict[str, list[str]]] = {}

    def find(self, written: str, bases: Iterable[Path]) -> str | None:
        """The file at this path from the first base that has it, in any letter case or with any suffix."""
        parent, slash, name = as_path(written).rpartition("/")
        for folder in (folder for base in bases for folder in self._folders(base, parent + slash)):
            if name in self.tree.file_names(folder) and self._is_our_kind(name):
                return f"{folder}{os.sep}{name}"
            if matches := self._by_stem(folder).get(stem_key(name)):
                return self.choose(written, matches)
        return None

    def find_tail(self, written: str, bases: Sequence[Path]) -> str | None:
        """The file at this path without a stale prefix, but still with its own folder."""
        parts = as_path(written).split("/")
        tails = ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
        return next(filter(None, (self.find(tail, bases) for tail in tails)), None)

    def closest(self, written: str, split: str | None) -> Namesakes:
        """The files of this name that share most of the written folders, but none in the folder of another split.

        They are narrowed down folder by folder through an index, since the frames of a thousand clips may share a name.
        """
        folder, _, name = as_path(written).rpartition("/")
        key: tuple[object, ...] = (stem_key(name), split)
        paths, folders, shared = self._of_split(*key), self.folders_of(folder), []
        for positions in (range(-1, -len(folders) - 1, -1), range(len(folders))):
            shared.append(0)
            for position in positions:
                if not (branch := self._by_folder((*key, position), paths, position).get(folders[position])):
                    break
                paths, key = branch, (*key, position, folders[position])
                shared[-1] += 1
        return Namesakes(paths, *shared)

    def choose(self, written: str, paths: list[str], split: str | None = None) -> str:
        """The one of these namesakes that is spelled most like the written name. A tie stops the run."""
        name = file_name(written)

        def likeness(path: str) -> tuple[bool, ...]:
            folder, own = os.path.split(path)
            same_stem = own.rpartition(".")[0] == name.rpartition(".")[0]
            in_split = split is not None and self._split_of(folder) == split
            return fold(own) == fold(name), in_split, suffix_of(own) in DECODED_SUFFIXES, same_stem

        if len(paths) > 1:
            best = max(map(likeness, paths))
            paths = sorted(path for path in paths if likeness(path) == best)
        for other in paths[1:]:
            if not Path(paths[0]).samefile(other):
                raise UserError(
                    f"{written!r} could be {paths[0]} or {other}. Remove or rename one of them, or write the path "
                    "in full where it is listed."
                )
        return paths[0]

    def exists(self, name: str) -> bool:
        """Whether any file of the dataset has this name, with any suffix."""
        return stem_key(name) in self._everywhere

    def _is_our_kind(self, name: str) -> bool:
        """Whether a file of this name will do. An image that is named in full may have any suffix, or none."""
        suffix = suffix_of(name)
        return suffix in self._suffixes or (self._suffixes is IMAGE_SUFFIXES and suffix not in LABEL_SUFFIXES)

    def _split_into_folders(self, folder: str) -> list[str]:
        """The folded names along a folder's path, from the dataset's root if it lies inside."""
        inside = f"{as_path(folder)}/".removeprefix(f"{self.tree.root.as_posix().rstrip('/')}/")
        return [fold(name) for name in inside.split("/") if name not in ("", ".")]

    def _namesakes_of_split(self, stem: str, split: str | None) -> list[str]:
        paths = self._everywhere.get(stem, [])
        return [path for path in paths if split is None or self._split_of(folder_of(path)) in (split, None)]

    def _by_folder(self, key: tuple[object, ...], paths: list[str], position: int) -> dict[str, list[str]]:
        if key in self._branches:
            return self._branches[key]
        branches = defaultdict(list)
        for path in paths:
            folders = self.folders_of(folder_of(path))
            if -len(folders) <= position < len(folders):
                branches[folders[position]].append(path)
        if len(paths) > _FEW:
            self._branches[key] = branches
        return branches

    def _index(self, *folders: Path) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for folder in folders:
            for name in self.tree.listing(folder).files:
                if suffix_of(name) in self._suffixes:
                    by_stem[stem_key(name)].append(f"{folder}{os.sep}{name}")
        return by_stem

    @cached_property
    def _everywhere(self) -> dict[str, list[str]]:
        skipped = self.tree.derived_folders if self._suffixes is IMAGE_SUFFIXES else ()
        return self._index(*(folder for folder in self.tree.folders() if folder not in skipped))
