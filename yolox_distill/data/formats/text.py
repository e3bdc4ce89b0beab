"""Text and numbers, however an editor or a locale has saved them."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from yolox_distill.data.limits import MAX_SMALL_FILE_BYTES
from yolox_distill.errors import UserError

_XML_ENCODING = re.compile(rb"\s*<\?xml[^>]{0,100}encoding\s*=\s*[\"']([\w.-]+)")
_EAST_ASIAN = re.compile(r"gb|big5|euc|shift|sjis|cp9", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_text(path: Path, *, any_size: bool = False) -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with or without a BOM, or in the encoding that its XML declares."""
    data = _read_bytes(path, any_size)
    encodings: list[str] = [json.detect_encoding(data)]
    if declared := _XML_ENCODING.match(data):
        # Editors save as UTF-8 and leave the declaration. But East Asian text can pass for UTF-8 by chance.
        name = declared[1].decode()
        encodings.insert(0 if _EAST_ASIAN.match(name) else 1, name)
    for encoding in encodings:
        with suppress(ValueError, LookupError):
            if "\0" not in (text := data.decode(encoding)):
                return text
    line = re.split("[\0\ufffd]", data.decode("utf-8", "replace"), maxsplit=1)[0].count("\n") + 1
    raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def skim_text(path: Path) -> str:
    """Enough of a file's text to tell what it is. One that is not ours must not stop the search."""
    data = _read_bytes(path, any_size=True)
    return data.decode(json.detect_encoding(data), "replace")


def read_lines(path: Path, *, any_size: bool = False) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped and with their numbers."""
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, any_size=any_size)), start=1):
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


def _read_bytes(path: Path, any_size: bool) -> bytes:
    try:
        if not any_size and path.stat().st_size > MAX_SMALL_FILE_BYTES:
            limit = MAX_SMALL_FILE_BYTES // 2**20
            raise UserError(f"{path} is over {limit} MB, the limit for its kind. Is it the right file?")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
