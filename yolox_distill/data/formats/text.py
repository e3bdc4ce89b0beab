"""Text and numbers, however an editor or a locale has saved them."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

from yolox_distill.data.limits import MAX_SMALL_FILE_BYTES
from yolox_distill.errors import UserError

_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_bytes(path: Path, *, any_size: bool = False) -> bytes:
    try:
        if not any_size and path.stat().st_size > MAX_SMALL_FILE_BYTES:
            limit = MAX_SMALL_FILE_BYTES // 2**20
            raise UserError(f"{path} is over {limit} MB, the limit for its kind. Is it the right file?")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, *, any_size: bool = False) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    data = read_bytes(path, any_size=any_size)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def skim_text(path: Path) -> str:
    """A file's text, well enough to tell what it is. A file that is not ours must not stop the search."""
    data = read_bytes(path, any_size=True)
    return data.decode(json.detect_encoding(data), "replace")


def read_lines(path: Path, *, any_size: bool = False) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped and with their numbers."""
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, any_size=any_size)), start=1):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
        # Joining files leaves BOMs inside, and DOS tools end a file with Ctrl-Z.
        if text := line.strip("\ufeff\x1a").strip():
            yield number, text


def parse_number(text: str, where: str) -> float:
    """A finite number, with a decimal point or a decimal comma."""
    if "," in text and _THOUSANDS.fullmatch(text.strip()):
        raise UserError(f"{where}: the comma in {text!r} could mark decimals or thousands. Use a point or none.")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{where}: {text[:40]!r} is not a number. Correct it.")
    return number


def parse_flag(value: object, where: str) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "1.0", "true", "yes"):
        return True
    if text in ("0", "0.0", "false", "no", "", "none", "null", "unspecified"):
        return False
    raise UserError(f"{where}: {text[:40]!r} is neither 0 nor 1. Correct it.")
