"""train_log.txt, which starts with what was logged before the run had a folder."""

from pathlib import Path
from typing import TextIO

from loguru import logger

from yolox_distill.text import printable


class RunLog:
    """A run that is refused leaves no trace, so lines are held back until `open`."""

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
