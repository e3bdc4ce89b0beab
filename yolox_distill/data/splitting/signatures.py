"""The cached signatures of images: a digest of each file, and a thumbnail that survives resizing and re-encoding."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.atomic import cache_folder
from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.distributed import usable_cores
from yolox_distill.errors import UserError
from yolox_distill.progress import task

Pixels = NDArray[np.uint8]
ReadPixels = Callable[[str], Pixels]
SIDE = 16
_DECODED_SIZE = (8 * SIDE, 8 * SIDE)
_BLANK_RANGE = 2  # of 255 levels
_ENTRY = np.dtype([("digest", "<u8"), ("thumbnail", "<f2", (SIDE, SIDE))])
_AT_ONCE = 500  # Results are stored in such chunks, so that a stopped run, or another rank, need not repeat them.
_THREADS = 8  # Each may hold a decoded image.
_LOCK_SECONDS = 60


@dataclass(frozen=True, eq=False)
class Signatures:
    """The digests and thumbnails of some images."""

    paths: Sequence[str]
    digests: NDArray[np.uint64]  # 0 for a file that is missing
    thumbnails: NDArray[np.float16]  # [images, SIDE, SIDE] in grey; NaN for an image that is unreadable or blank
    read_own: ReadPixels | None = None  # for the images that a user's code gives in place of files

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def has_picture(self) -> NDArray[np.bool_]:
        """Which images show something. Blank ones all look alike, and none gives another away."""
        return np.asarray(np.isfinite(self.thumbnails[:, 0, 0]))

    def select(self, rows: NDArray[np.int64]) -> "Signatures":
        return Signatures([self.paths[row] for row in rows], self.digests[rows], self.thumbnails[rows], self.read_own)

    def is_file(self, row: int) -> bool:
        return self.read_own is None or Path(self.paths[row]).is_file()

    def pixels(self, row: int, at_least: tuple[int, int]) -> Pixels:
        if self.read_own and not self.is_file(row):
            return self.read_own(self.paths[row])
        return read_image(self.paths[row], at_least=at_least)

    def spectra(self) -> NDArray[np.float32]:
        """Returns the cosine transform of each thumbnail, which is zero where there is none."""
        basis = cv2.dct(np.eye(SIDE, dtype=np.float32), flags=cv2.DCT_ROWS)
        return np.asarray(basis.T @ np.nan_to_num(self.thumbnails.astype(np.float32)) @ basis, np.float32)


def signatures_of(paths: Iterable[str], read_own: ReadPixels | None = None) -> Signatures:
    """Returns the signatures of these images. A file is decoded only if it has changed since it was last seen."""
    listed = list(paths)
    entries, keys = np.zeros(len(listed), _ENTRY), dict[int, bytes]()
    entries["thumbnail"] = np.nan
    for row, path in enumerate(listed):
        try:
            keys[row] = _file_state(path)
        except OSError:
            if read_own:
                entries[row] = _own_entry(path, read_own)
    rows = list(keys)
    results = cached_results("thumbnails-1", list(keys.values()), lambda index: _file_entry(listed[rows[index]]))
    entries[rows] = np.frombuffer(b"".join(results), _ENTRY)
    return Signatures(listed, entries["digest"], entries["thumbnail"], read_own)


def _file_state(path: str) -> bytes:
    status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time of a cached check)
    state = (os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)  # noqa: PTH100
    return hashlib.sha256(ascii(state).encode()).digest()[:16]


def _file_entry(path: str) -> bytes:
    try:
        contents = Path(path).read_bytes()
    except OSError as error:  # Not stored as unreadable, since a failing drive may recover with the file unchanged.
        raise UserError(f"Cannot read the image {path}: {error.strerror}. Restore it, or your access to it.") from error
    digest, thumbnail = _digest(contents), np.nan
    with suppress(UnreadableImage):  # Whoever needs its pixels reports it.
        thumbnail = _thumbnail(read_image(path, at_least=_DECODED_SIZE))
    return np.array((digest, thumbnail), _ENTRY).tobytes()


def _own_entry(path: str, read: ReadPixels) -> tuple[int, Any]:
    try:
        pixels = read(path)
    except UnreadableImage:
        return 0, np.nan
    return _digest(pixels.tobytes()), _thumbnail(pixels)


def _digest(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little")


def _thumbnail(pixels: Pixels) -> Any:
    grey = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    if np.ptp(grey) <= _BLANK_RANGE:
        return np.nan
    return cv2.resize(grey.astype(np.float32), (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def cached_results(name: str, keys: Sequence[bytes], compute: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yields `compute(index)` for each key, from the cache file of this name where it has that key."""
    threads = min(_THREADS, usable_cores())
    with (
        closing(_open(cache_folder() / f"{name}.sqlite")) as database,
        ThreadPoolExecutor(threads) as pool,
        task("Looking for copies among the images", len(keys)) as looking,
    ):
        for first in range(0, len(keys), _AT_ONCE):
            chunk, known = keys[first : first + _AT_ONCE], dict[bytes, bytes]()
            with suppress(sqlite3.Error):  # A damaged or full cache costs time, and changes no result.
                query = f"SELECT key, value FROM results WHERE key IN ({','.join('?' * len(chunk))})"
                known |= database.execute(query, chunk)
            missing = {key: index for index, key in enumerate(chunk, first) if key not in known}
            new = {}
            for key, value in zip(missing, pool.map(compute, missing.values()), strict=True):
                new[key] = value
                looking.advance()
            looking.advance(len(chunk) - len(new))
            with suppress(sqlite3.Error), database:
                database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", new.items())
            yield from map((known | new).__getitem__, chunk)


def _open(file: Path) -> sqlite3.Connection:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(file, timeout=_LOCK_SECONDS)
        database.execute("CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, value BLOB)")
    except (OSError, sqlite3.Error) as error:
        logger.info(f"{file} cannot be used ({error}), so nothing is cached. YOLOX_DISTILL_CACHE names another folder.")
        return sqlite3.connect(":memory:")
    return database
