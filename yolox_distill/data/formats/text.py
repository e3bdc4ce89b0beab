"""Text and numbers, however an editor or a locale has saved them."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from yolox_distill.data.limits import MAX_SMALL_FILE_BYTES
from yolox_distill.errors import UserError

_TRUE = ("1", "1.0", "true", "yes")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def read_bytes(path: Path, *, any_size: bool = False, limit: int = -1) -> bytes:
    try:
        if not any_size and path.stat().st_size > MAX_SMALL_FILE_BYTES:
            megabytes = MAX_SMALL_FILE_BYTES // 2**20
            raise UserError(f"{path} is over {megabytes} MB, the limit for its kind. Is it the right file?")
        with path.open("rb") as file:
            return file.read(limit)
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


def skim_text(path: Path, limit: int = -1) -> str:
    """A file's text, or that of its first bytes, to tell what it is. One that is not ours must not stop the search."""
    data = read_bytes(path, any_size=True, limit=limit)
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
    """A flag that the format defines, in any of its spellings."""
    text = str(value).strip().lower()
    if text in _TRUE:
        return True
    if text in ("0", "0.0", "false", "no", "", "none", "null", "unspecified"):
        return False
    raise UserError(f"{where}: {text[:40]!r} is neither 0 nor 1. Correct it.")


def is_set(value: object) -> bool:
    """Whether an attribute says yes. Users define attributes themselves, so no other value is an error."""
    return str(value).strip().lower() in _TRUE


def parse_json(text: str, path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """The value that a file's text holds."""
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
            "Correct it, or export the file again."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} nests too deeply or holds an endless number. Export it again.") from error


def parse_angle(value: object) -> float:
    """The degrees in a `rotation` attribute, or 0 where a user has given that name to something else."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return 0
