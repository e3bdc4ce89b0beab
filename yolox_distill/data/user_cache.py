"""The user's cache folder, and a table in it for results that are slow to compute."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from loguru import logger

_AT_ONCE = 500  # Results are stored in such chunks, so that a stopped run, or another rank, need not repeat them.
_THREADS = 8  # Each may hold a decoded image.
_LOCK_SECONDS = 60


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "yolox_distill")
    return Path(os.environ.get("YOLOX_DISTILL_CACHE") or usual).expanduser().absolute()


def cached_results(name: str, keys: Sequence[bytes], compute: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yields `compute(index)` for each key, from the cache file of this name where it has that key."""
    with closing(_open(cache_folder() / f"{name}.sqlite")) as database, ThreadPoolExecutor(_threads()) as pool:
        for first in range(0, len(keys), _AT_ONCE):
            chunk, known = keys[first : first + _AT_ONCE], dict[bytes, bytes]()
            with suppress(sqlite3.Error):  # A damaged or full cache costs time, and changes no result.
                query = f"SELECT key, value FROM results WHERE key IN ({','.join('?' * len(chunk))})"
                known |= database.execute(query, chunk)
            missing = {key: index for index, key in enumerate(chunk, first) if key not in known}
            new = dict(zip(missing, pool.map(compute, missing.values()), strict=True))
            with suppress(sqlite3.Error), database:
                database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", new.items())
            yield from map((known | new).__getitem__, chunk)


def _threads() -> int:
    return min(_THREADS, os.cpu_count() or 1)


def _open(file: Path) -> sqlite3.Connection:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(file, timeout=_LOCK_SECONDS)
        database.execute("CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, value BLOB)")
    except (OSError, sqlite3.Error) as error:
        logger.info(f"{file} cannot be used ({error}), so nothing is cached. YOLOX_DISTILL_CACHE names another folder.")
        return sqlite3.connect(":memory:")
    return database
