"""The record of what reading a dataset skipped, clipped or repaired."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Note:
    what: str
    count: int
    example: str

    def __str__(self) -> str:
        return f"{self.what}: {self.count:,} (first: {self.example})"


class Notes:
    """A count and the first example for each kind of finding."""

    def __init__(self) -> None:
        self._notes: dict[str, Note] = {}

    def add(self, what: str, example: object, count: int = 1) -> None:
        if count:
            self._notes.setdefault(what, Note(what, 0, str(example))).count += count

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes.values())
