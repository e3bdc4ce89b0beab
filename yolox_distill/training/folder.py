"""The run folder, its log, and the lock that keeps two live runs out of one folder."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TextIO

from loguru import logger

from yolox_distill.errors import UserError
from yolox_distill.text import printable

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
else:

    def _lock(descriptor: int) -> None:
        # Unlike flock, lockf is not inherited, so the loader workers of a killed run do not hold it.
        os.lockf(descriptor, os.F_TLOCK, 0)


_held: set[Path] = set()  # lockf lets a process take its own lock twice


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, and the paths of the files in it."""

    path: Path

    @property
    def latest(self) -> Path:
        return self.path / "latest_ckpt.pth"

    @property
    def best(self) -> Path:
        return self.path / "best_ckpt.pth"

    @property
    def log(self) -> Path:
        return self.path / "train_log.txt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def pictures(self) -> Path:
        return self.path / "pictures"

    def history(self, epoch: int) -> Path:
        return self.path / f"epoch_{epoch}_ckpt.pth"

    def trim_history(self, keep: int) -> None:
        matches = (re.fullmatch(r"epoch_(\d+)_ckpt\.pth", file.name) for file in self.path.iterdir())
        for epoch in sorted(int(match[1]) for match in matches if match)[:-keep]:
            self.history(epoch).unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out of the folder. The lock file lies beside it, since the folder may be moved."""
        lock = self.path.absolute().with_name(f".{self.path.name}.lock")
        busy = UserError(f"Another run is writing to {self.path}. Stop it, or name this one with -expn.")
        if lock in _held:
            raise busy
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = lock.open("a")
        except OSError as error:
            raise UserError(
                f"Cannot write to {lock.parent}: {error.strerror}. Set output_dir to another folder."
            ) from error
        with file:
            try:
                _lock(file.fileno())
            except (BlockingIOError, PermissionError) as error:
                raise busy from error
            except OSError as error:
                logger.warning(
                    f"{lock.parent} has no file locks ({error.strerror}): keep other runs out of {self.path}"
                )
            _held.add(lock)
            try:
                yield
            finally:
                _held.remove(lock)

    def moved_aside(self) -> list[Path]:
        """Returns the folders of the earlier runs of this name, the latest first."""
        numbered = (
            re.fullmatch(rf"{re.escape(self.path.name)}\.old(\d+)", one.name) for one in self.path.parent.iterdir()
        )
        return [
            self.path.with_name(match[0]) for match in sorted(filter(None, numbered), key=lambda match: -int(match[1]))
        ]

    def check_replaceable(self) -> None:
        """Refuses a path that holds anything but an earlier run."""
        is_empty = not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir()))
        if not (is_empty or self.log.exists() or self.latest.exists()):
            raise UserError(f"{self.path} exists and is not a run folder. Name the run with -expn, or set output_dir.")

    def open(self, resume: bool) -> None:
        """Makes the folder. A new run moves an old one of the same name aside."""
        if not resume and (self.log.exists() or self.latest.exists()):
            names = (self.path.with_name(f"{self.path.name}.old{number}") for number in count(1))
            aside = next(name for name in names if not name.exists())
            self.path.rename(aside)
            logger.info(f"Moved the earlier run to {aside}")
        self.path.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            self.report.unlink()  # It would describe a best checkpoint that this run may replace.


class RunLog:
    """Copies the log into the run folder. Lines are held back until `open`, so a refused run leaves no trace."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._file: TextIO | None = None

    def __enter__(self) -> "RunLog":
        layout = "{time:YYYY-MM-DD HH:mm:ss} {level: <7} {message}"
        self._sink = logger.add(self._write, level="INFO", format=layout, catch=False, backtrace=False, diagnose=False)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        try:
            if error and self._file:
                logger.bind(file_only=True).error(f"{type(error).__name__}: {error}")
        except OSError:
            pass  # The disk is full, and the error being raised says so.
        finally:
            logger.remove(self._sink)
            if self._file:
                self._file.close()

    def open(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._file.writelines(self._held)

    def _write(self, line: str) -> None:
        (self._file.write if self._file else self._held.append)(printable(line))
