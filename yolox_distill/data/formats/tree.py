"""A dataset's folders, each listed once."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from yolox_distill.data.splits import split_called, split_mentioned

_MAX_DEPTH = 32


def fold(name: str) -> str:
    """A file name as Windows and macOS compare it: without letter case or the encoding of its accents."""
    return unicodedata.normalize("NFC", name).casefold()


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def exported_split(folder: Path) -> str | None:
    """The split, if the folder is one of an export's and does not merely happen to be called "test"."""
    split = split_called(folder.name)
    return split if split and any(folder.parent.glob("[Tt]rain*/")) else None


class Listing(NamedTuple):
    folders: list[str]
    files: list[str]


class Tree:
    """Links are followed but never resolved, so that a linked `images/` keeps its `labels/` beside it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, Listing] = {}
        self._own_split = exported_split(root)

    def listing(self, folder: Path) -> Listing:
        """A folder's entries in order, without hidden files and those that macOS adds."""
        if folder not in self._listings:
            listing = self._listings[folder] = Listing([], [])
            try:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        _enter(entry, listing)
            except OSError as error:
                logger.warning("Cannot list the folder {!r}: {}.", str(folder), error.strerror)
            listing.folders.sort()
            listing.files.sort()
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

    def _descend(self, folder: Path, depth: int, above: tuple[Path, ...]) -> Iterator[Path]:
        real = folder.resolve()
        if any(ancestor.is_relative_to(real) for ancestor in above):  # a link back up the tree
            return
        yield folder
        if depth:
            for name in self.listing(folder).folders:
                yield from self._descend(folder / name, depth - 1, (*above, real))


def _enter(entry: os.DirEntry[str], listing: Listing) -> None:
    if entry.name.startswith(".") or entry.name == "__MACOSX":
        return
    try:
        if entry.is_file():
            listing.files.append(entry.name)
        elif entry.is_dir():
            listing.folders.append(entry.name)
    except OSError as error:  # a link that leads to itself
        logger.warning("Cannot open {!r}: {}.", entry.path, error.strerror)
