"""Writing a file so that there is no moment in which it is broken."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yolox_distill.errors import UserError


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
