"""Finding each annotation's file, so that none takes an image, or labels, that belong to another.

A file at its written path is certain. One that is found by name is taken only where nothing speaks against it.
"""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolox_distill.data.draft import Claim, Draft, Notes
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

# The first part of a rank, from the weakest claim to the strongest.
_IN_ANOTHER_SPLIT, _BY_NAME, _NEARLY_AS_WRITTEN, _AS_WRITTEN = range(4)
_FEW = 8  # namesakes, which are quicker to go through than to index


class Namesakes(NamedTuple):
    """The files of one name that lie closest to a written path."""

    paths: list[str]
    last_folders: int  # how many of the written folders they share, counted from the file
    first_folders: int  # and counted from the dataset's root


class Finder:
    """Finds the files that a written path may mean, among those of one kind: images, annotation or label files."""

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
        """Returns the file at this path from the first base that has it, in any letter case or with any suffix."""
        parent, slash, name = as_path(written).rpartition("/")
        for folder in (folder for base in bases for folder in self._folders(base, parent + slash)):
            if name in self.tree.file_names(folder) and self._is_our_kind(name):
                return f"{folder}{os.sep}{name}"
            if matches := self._by_stem(folder).get(stem_key(name)):
                return self.choose(written, matches)
        return None

    def closest(self, written: str, split: str | None) -> Namesakes:
        """Returns the files of this name that share most of the written folders, outside those of other splits.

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
        """Returns the one of these namesakes that is spelled most like the written name. A tie stops the run."""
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
        """Returns whether any file of the dataset has this name, with any suffix."""
        return stem_key(name) in self._everywhere

    def _is_our_kind(self, name: str) -> bool:
        """Returns whether a file of this name will do. An image that is named in full may have any suffix, or none."""
        suffix = suffix_of(name)
        return suffix in self._suffixes or (self._suffixes is IMAGE_SUFFIXES and suffix not in LABEL_SUFFIXES)

    def _split_into_folders(self, folder: str) -> list[str]:
        """Returns the folded names along a folder's path, from the dataset's root if it lies inside."""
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


class Wanted(NamedTuple):
    """A file that an annotation refers to, and what was found at its written path."""

    owner: str  # the annotation's file or entry
    written: str  # the path that it gives or implies
    found: str | None  # what lies there, or in a folder that is paired with its own
    exact: bool  # whether `found` took no forgiveness, such as of a suffix or a stale prefix
    any_split: bool = False  # whether the folder of another split may hold it


class Pairing(NamedTuple):
    """The file that each annotation gets, if any, and the claims on those found by name."""

    paths: list[str | None]
    by_name: dict[str, Claim]

    def applied_to(self, draft: Draft) -> Draft:
        """Returns the draft with these images. Its own paths stay to name those that are missing."""
        paths = [path or shown for path, shown in zip(self.paths, draft.paths, strict=True)]
        found = np.array([path is not None for path in self.paths], dtype=bool)
        return replace(draft, paths=paths, found=found, by_name=self.by_name)


class _Offer(NamedTuple):
    rank: tuple[int, ...]
    paths: list[str]
    closeness: tuple[float, ...]  # by folders alone


def wanted_at(finder: Finder, written: str, bases: Sequence[Path]) -> Wanted:
    """Returns the file at a path that an annotation spells out, from the first of `bases` that has it."""
    found = finder.find(written, bases)
    exact = found is not None and found.endswith(file_name(written))
    if found is None:  # The path may have a stale prefix, but has to keep the file's own folder.
        parts = as_path(written).split("/")
        tails = ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
        found = next(filter(None, (finder.find(tail, bases) for tail in tails)), None)
    return Wanted(written, written, found, exact)


def pair_written(finder: Finder, wanted: Sequence[Wanted], split: str, notes: Notes) -> Pairing:
    """Returns the pairing of a split's images. If most are not in its own folders, other splits' are searched."""
    if 2 * sum(not (want.found or finder.closest(want.written, split).paths) for want in wanted) > len(wanted):
        wanted = [want._replace(any_split=True) for want in wanted]
    return pair(finder, wanted, split, notes)


def pair(finder: Finder, wanted: Sequence[Wanted], split: str, notes: Notes, kind: str = "images") -> Pairing:
    """Gives each file to the strongest claim on it. A weaker one gets none, and two equal ones stop the run."""
    if all(want.exact for want in wanted):
        return Pairing([want.found for want in wanted], {})
    offers = {index: offer for index, want in enumerate(wanted) if (offer := _offer(finder, want, split))}
    strays = _strays(finder, wanted, offers)
    pairing = Pairing([None] * len(wanted), {})
    taken: set[str] = set()
    ranked = sorted(offers.keys() - strays, key=lambda index: (offers[index].rank, -index), reverse=True)
    for rank, indices in groupby(ranked, lambda index: offers[index].rank):
        owners: dict[str, str] = {}
        for index in (index for index in indices if not taken.issuperset(offers[index].paths)):
            want = wanted[index]
            path = finder.choose(want.written, offers[index].paths, split)
            if path in taken:
                continue
            if owners.setdefault(path, want.owner) != want.owner and rank[0] != _AS_WRITTEN:
                raise contested(path, owners[path], want.owner)
            pairing.paths[index] = path
            if rank[0] <= _BY_NAME:
                pairing.by_name[path] = Claim(want.owner, rank)
                place = " in the folder of another split" if rank[0] == _IN_ANOTHER_SPLIT else ""
                notes.add(f"{kind} not at their expected path, found by name{place}", f"{path} for {want.owner}")
        taken.update(owners)
    for index in (index for index in offers if pairing.paths[index] is None):
        example = f"{offers[index].paths[0]} for {wanted[index].owner}"
        notes.add(f"{kind} of the right name that belong elsewhere, not used", example)
    return pairing


def refuse_shared_files(draft: Draft, others: Iterable[Draft]) -> None:
    """Stops where a split has found by name a file to which another split has as good a claim."""
    for other in others:
        for path in sorted(draft.by_name.keys() & {*other.paths, *other.label_files}):
            ours, theirs = draft.by_name[path], other.by_name.get(path)
            if ours != theirs and (theirs is None or theirs.rank >= ours.rank):
                raise contested(path, f"{ours.owner} of {draft.origin}", other.origin)


def contested(path: str, one: str, other: str) -> UserError:
    return UserError(
        f"Both {one} and {other} lead to {path}, which can belong to only one of them. Restore the file that is "
        "missing, rename one of the two, or write the path in full where it is listed."
    )


def _offer(finder: Finder, want: Wanted, split: str) -> _Offer | None:
    if want.found:
        return _Offer((_AS_WRITTEN if want.exact else _NEARLY_AS_WRITTEN,), [want.found], (math.inf,))
    kind, namesakes = _BY_NAME, finder.closest(want.written, split)
    if want.any_split:
        anywhere = finder.closest(want.written, None)
        if not namesakes.paths or anywhere[1:] > namesakes[1:]:
            kind, namesakes = _IN_ANOTHER_SPLIT, anywhere
    if not namesakes.paths:
        return None
    same_suffix = fold(file_name(namesakes.paths[0])) == fold(file_name(want.written))
    return _Offer((kind, *namesakes[1:], same_suffix), namesakes.paths, namesakes[1:])


def _strays(finder: Finder, wanted: Sequence[Wanted], offers: dict[int, _Offer]) -> set[int]:
    """Returns the entries that have lost their file, and must not take another of the same name.

    A namesake is another picture if most entries of the same folder have theirs closer by, or if it lies in a folder
    that serves another one better and the entry's own folder is there.
    """
    groups = defaultdict(list)
    served: dict[str, tuple[float, ...]] = {}
    for index, offer in offers.items():
        groups[folder_of(wanted[index].written)].append(index)
        home = folder_of(offer.paths[0])
        served[home] = max(served.get(home, ()), offer.closeness)
    existing = {fold(folder.name) for folder in finder.tree.folders()}
    strays = set()
    for folder, members in groups.items():
        names = finder.folders_of(folder)
        usual = sorted(offers[index].closeness for index in members)[len(members) // 2]
        for index in members:
            _, paths, closeness = offers[index]
            if wanted[index].found or closeness[1] == len(names):  # in the written folder, or below it
                continue
            if closeness < usual or (names[-1] in existing and closeness < served[folder_of(paths[0])]):
                strays.add(index)
    return strays
