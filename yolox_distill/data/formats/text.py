"""Reading text, numbers and flags from annotation files, however an editor or a locale has saved them."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from yolox_distill.data.draft import MARKS, require_few_boxes
from yolox_distill.errors import UserError

MAX_POINTS = 100_000  # in one polygon
MAX_LINES = 1_000_000  # in a label or class file, blank ones included
MAX_TEXT_BYTES = 16 * 2**20  # a label or class file
_TRUE = {"1", "1.0", "true", "yes"}
_FALSE = {"0", "0.0", "false", "no", "", "none", "null", "unspecified"}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_LONGEST_LINE = 20 * MAX_POINTS


def read_bytes(path: Path, *, at_most: float = math.inf, limit: int = -1) -> bytes:
    """Returns the first `limit` bytes of a file, or all. One of more than `at_most` bytes is refused."""
    try:
        if path.stat().st_size > at_most:
            raise over_limit(path, f"{at_most // 2**20:.0f} MB")
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def over_limit(where: object, amount: str) -> UserError:
    return UserError(f"{where} has over {amount}, the limit for its kind. Is it the right file?")


def read_text(path: Path, *, at_most: float = math.inf) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    data = read_bytes(path, at_most=at_most)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def skim_text(path: Path, limit: int = -1) -> str:
    """Returns a file's text, or that of its first `limit` bytes, to tell what it is. Undecodable bytes are no error."""
    data = read_bytes(path, limit=limit)
    return data.decode(json.detect_encoding(data), "replace")


def skim_lines(path: Path, limit: int = 4096) -> list[str]:
    """Returns the first lines of a file that are neither blank nor comments. The last may be cut short."""
    lines = (line.strip("\ufeff\x1a").strip() for line in split_lines(skim_text(path, limit)))
    return [line for line in lines if line and not line.startswith("#")]


def split_lines(text: str) -> list[str]:
    """Returns the lines of a text. Unlike `str.splitlines`, it does not split at form feeds and the like."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def read_lines(path: Path, *, any_size: bool = False) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, stripped and with their numbers."""
    content = read_text(path, at_most=math.inf if any_size else MAX_TEXT_BYTES)
    if not any_size and max(content.count("\n"), content.count("\r")) > MAX_LINES:
        raise over_limit(path, f"{MAX_LINES:,} lines")
    for number, line in enumerate(split_lines(content), start=1):
        if len(line) > _LONGEST_LINE:
            raise over_limit(f"{path}, line {number}", f"{_LONGEST_LINE:,} characters")
        if "\0" in line:
            raise UserError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
        # Joining files leaves BOMs inside, and DOS tools end a file with Ctrl-Z.
        if text := line.strip("\ufeff\x1a").strip():
            yield number, text


def read_rows(path: Path) -> list[tuple[int, str]]:
    """Returns the lines of one image's label file, without comments."""
    rows = [(number, line) for number, line in read_lines(path) if not line.startswith("#")]
    require_few_boxes(len(rows), path)
    return rows


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def parse_number(text: str, where: str) -> float:
    """Returns a finite number, with a decimal point or a decimal comma."""
    if "," in text and _THOUSANDS.fullmatch(text.strip()):
        raise UserError(f"{where}: the comma in {text!r} could mark decimals or thousands. Use a point or none.")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{where}: {text[:40]!r} is not a number. Correct it.")
    return number


def parse_marks(fields: Mapping[Any, Any], where: str, *attributes: Mapping[Any, Any]) -> list[str]:
    """Returns those of `MARKS` that a box has set, in the format's own `fields` or in one of its `attributes`.

    Users define attributes themselves, so only a field can have a wrong value.
    """
    marks = []
    for mark in MARKS:
        field, *others = (str(values.get(mark) or 0).strip().lower() for values in (fields, *attributes))
        if field not in _TRUE | _FALSE:
            raise UserError(f"{where}: {field[:40]!r} is neither 0 nor 1. Correct its {mark}.")
        if _TRUE & {field, *others}:
            marks.append(mark)
    return marks


def parse_json(text: str, path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Returns the value that a file's text holds."""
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
    """Returns the degrees in a `rotation` attribute, or 0 where a user has given that name to something else."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return 0
