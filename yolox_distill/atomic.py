"""Where outputs go, which files they may replace, and writing them whole or not at all.

An output that the user does not name takes a new, numbered name. A named file is replaced only with --overwrite, or if
it carries the mark of the command that writes it.
"""

import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from yolox_distill.errors import UserError

MARK_KEY = "generator"  # where a JSON document carries its mark


def mark_of(command: str) -> str:
    """Returns the text by which a command knows its own files."""
    return f"yolox-distill {command}"


def cache_folder() -> Path:
    """Returns the folder for what can be made again, such as unpacked datasets."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "yolox_distill")
    return Path(os.environ.get("YOLOX_DISTILL_CACHE") or usual).expanduser().absolute()


def unused_file(path: Path) -> Path:
    """Returns `path` if nothing is there, and else the first free one of name-2.png, name-3.png and so on."""
    return next(file for file in _numbered(path, path.stem, path.suffix) if not os.path.lexists(file))


@contextmanager
def output_folder(named: Path | None, default: Path, overwrite: bool) -> Iterator[Path]:
    """Gives the named folder, or else makes a new one, `default` or default-2 and so on, for this command alone.

    With `overwrite`, `default` counts as named. A new folder that stays empty is removed.
    """
    if named or overwrite:
        check_writable(named or default)
        yield named or default
        return
    with explaining_failure(default, "Name another folder with --output."):
        default.parent.mkdir(parents=True, exist_ok=True)
        for folder in numbered_folders(default):
            with suppress(FileExistsError):
                folder.mkdir()
                break
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def numbered_folders(default: Path) -> Iterator[Path]:
    """Yields `default`, default-2, default-3 and so on."""
    return _numbered(default, default.name, "")


def _numbered(first: Path, stem: str, suffix: str) -> Iterator[Path]:
    yield first
    # Room for the number in a name of 255 bytes.
    stem = os.fsencode(stem)[:240].decode(errors="ignore")
    yield from (first.with_name(f"{stem}-{number}{suffix}") for number in count(2))


def check_writable(folder: Path) -> None:
    """Stops unless files can be written into the folder, once it is made. Only trying shows that on every disk."""
    with explaining_failure(folder, "Choose another folder, or check its permissions."):
        nearest = next(one for one in (folder, *folder.absolute().parents) if os.path.lexists(one))
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"0")


def check_output(path: Path, kind: str, is_earlier: Callable[[Path], bool], overwrite: bool) -> None:
    """Stops if `path` cannot be written, or has contents and `is_earlier` does not find the mark of this `kind`."""
    check_writable(path.parent)
    if path.is_dir():
        raise UserError(f"{path} is a folder, so no file can take that name. Move it, or choose another name.")
    if overwrite or not (path.is_file() and path.stat().st_size):
        return
    # The file may be anything, and each parser has its own exceptions for what is not its format.
    with suppress(Exception):
        if is_earlier(path):
            return
    raise UserError(
        f"{path} exists and is not {kind}, so it was left as it is. Choose another name, or pass --overwrite "
        "(in Python, overwrite=True)."
    )


def write_whole(path: Path, contents: bytes, *, sync: bool = True) -> None:
    """Replaces `path` with these contents, or leaves it as it was and says why."""
    with explaining_failure(path, "Make room, or choose another folder."), replacing(path, sync=sync) as draft:
        draft.write_bytes(contents)


@contextmanager
def replacing(path: Path, *, keep_suffix: bool = False, sync: bool = True) -> Iterator[Path]:
    """Gives a hidden file to write to, which takes the place of `path` in one step if all goes well.

    `keep_suffix` is for writers that choose the format by it. With `sync`, the contents reach the disk first.
    """
    # Short enough beside any name, yet its own. The same every time, so that killed processes leave one at most.
    name = f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}.partial"
    draft = path.with_name(name + path.suffix if keep_suffix else name)
    try:
        yield draft
        if sync:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then becomes `path` in one step, unless another process has made that first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.mkdir()
        yield draft
        try:
            draft.rename(path)
        except OSError:
            if not path.is_dir():
                raise


@contextmanager
def explaining_failure(path: Path, remedy: str) -> Iterator[None]:
    """Turns an OSError into a message that names `path`, and not its draft."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} could not be written: {error.strerror or error}. {remedy}") from error
