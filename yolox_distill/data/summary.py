"""A dataset's counts and findings as plain text."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from yolox_distill.data.table import Annotations


def boxes_per_class(table: Annotations) -> list[int]:
    return np.bincount(table.labels, minlength=len(table.classes)).tolist()


def count_lines(classes: Sequence[str], tables: Mapping[str, Annotations]) -> list[str]:
    """A table with a column for each split and a row for each class."""
    columns = [
        [len(table), int((np.diff(table.offsets) == 0).sum()), len(table.boxes), *boxes_per_class(table)]
        for table in tables.values()
    ]
    titles = ["images", "  without boxes", "boxes", *(f"  {_printable(name)}" for name in classes)]
    width = min(max(map(len, titles)), 40)
    lines = [" " * width + "".join(f"{split:>11}" for split in tables)]
    for title, *counts in zip(titles, *columns, strict=True):
        lines.append(title.ljust(width) + "".join(f"{count:>11,}" for count in counts))
    return lines


def plain_text(lines: Iterable[str]) -> str:
    return "\n".join(map(_printable, lines))


def _printable(text: str) -> str:
    """Spells out control characters, so that a name cannot steer a terminal or forge a line of the log."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
