"""Plain text for consoles and log files. Users' names stay text: nothing here is read as markup."""

import re
from collections.abc import Sequence

from rich.cells import cell_len

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey, or that no encoding can write."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_passwords(text: str) -> str:
    """Returns the text with whatever looks like a URL's credentials blotted out, for quoting a mistyped word."""
    text = re.sub(r"[^\s/:]*:(?!/)\S*@", "***@", text)
    return re.sub(r"(?i)(pass\w*|pwd|token|key|auth\w*)=\S*", r"\1=***", text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def one_line(line: str) -> str:
    """Spells out line breaks too, so that a file's name cannot forge a line of the log."""
    return printable(line).replace("\n", "\\n")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns columns of text: the first flush left, the others flush right."""
    lines = [[one_line(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def aligned(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column else cell + padding

    return "\n".join("  ".join(aligned(*cell) for cell in enumerate(line)) for line in lines)


def listed(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def duration(seconds: float) -> str:
    """Returns a time as people say it, such as "45 s", "12 min" or "3 h 5 min"."""
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{hours} h {minutes} min" if hours else f"{minutes} min"
