"""Losing nothing: an output replaces only an earlier one of its kind, and is written whole or not at all."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yolox_distill.errors import UserError


def check_output(path: Path, kind: str, is_earlier: Callable[[Path], bool], overwrite: bool) -> None:
    """Refuses to replace a file that has contents, unless `is_earlier` knows it as an output of this `kind`."""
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
    """A hidden file to write to, which takes the place of `path` in one step if all goes well.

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
def explaining_failure(path: Path, remedy: str) -> Iterator[None]:
    """Turns an OSError into a message that names `path`, and not its draft."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} could not be written: {error.strerror or error}. {remedy}") from error
