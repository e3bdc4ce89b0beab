"""Pictures of boxes."""

import colorsys
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from loguru import logger
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, features

from yolox_distill.errors import UserError
from yolox_distill.text import printable

_BUNDLED = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
# These have a box or a blank for every character.
_PLACEHOLDER_FONTS = re.compile(r"last.?resort|blank", re.IGNORECASE)
_STYLES = re.compile(r"bold|italic|oblique|light|thin|black|medium|condensed|mono|serif", re.IGNORECASE)
_NO_FONT = "Install a font that has its letters (on Debian: apt install fonts-noto), or give predict one with --font."
_NO_SHAPING = "Pillow needs FriBiDi to order and join its letters (on Debian: apt install libfribidi0)."


class Run(NamedTuple):
    """A piece of a line, in one font."""

    text: str
    font: ImageFont.FreeTypeFont


class Fonts:
    """Tries `preferred`, then DejaVu Sans, then the system's fonts. Of text that none can draw, it warns once."""

    def __init__(self, preferred: Path | None = None) -> None:
        if preferred and _face(preferred) is None:
            raise UserError(f"{preferred} is not a font that can be scaled. Give --font a .ttf, .otf or .ttc file.")
        self._first = [preferred, _BUNDLED] if preferred else [_BUNDLED]
        self._chosen: dict[str, Path | None] = {}
        self._given_remedies: set[str] = set()

    def runs(self, text: str, size: int, stand_in: str) -> list[Run]:
        """One line of text, from left to right. `stand_in` takes the place of the words that cannot be drawn."""
        words = re.split(r"\s", printable(unicodedata.normalize("NFC", text)))
        pieces: list[tuple[str, Path]] = []
        for remedy, group in groupby(words, self._obstacle):
            phrase = " ".join(group)
            if remedy and remedy not in self._given_remedies:
                self._given_remedies.add(remedy)
                logger.warning(f"Pictures show {stand_in} for {phrase!r}, and likewise for such names. {remedy}")
            pieces += self._pieces(f"{' ' if pieces else ''}{stand_in if remedy else phrase}")
        return [Run(piece, _sized(file, size)) for piece, file in pieces]

    def _obstacle(self, word: str) -> str | None:
        if not all(map(self._font_for, word)):
            return _NO_FONT
        return _NO_SHAPING if any(map(_needs_shaping, word)) and not features.check("raqm") else None

    def _pieces(self, text: str) -> Iterator[tuple[str, Path]]:
        """As few as may be, since letters are joined and ordered only within a piece."""
        while text:
            end = len(text)
            while (file := self._font_for(text[:end])) is None:
                end -= 1
            yield text[:end], file
            text = text[end:]

    def _font_for(self, text: str) -> Path | None:
        # Joiners and direction marks need no glyph.
        letters = "".join(sorted({letter for letter in text if unicodedata.category(letter) != "Cf"}))
        if letters not in self._chosen:
            self._chosen[letters] = next((file for file in self._candidates() if _has(file, letters)), None)
        return self._chosen[letters]

    def _candidates(self) -> Iterator[Path]:
        yield from self._first
        yield from system_fonts()


@cache
def system_fonts() -> list[Path]:
    """Plain sans-serif faces first."""
    # Not at the top: importing it indexes every font of the system, which most pictures do not need.
    from matplotlib.font_manager import findSystemFonts

    files = [file for file in map(Path, findSystemFonts()) if not _PLACEHOLDER_FONTS.search(file.name)]
    return sorted(files, key=lambda file: (len(_STYLES.findall(file.name)), "sans" not in file.name.lower(), file))


def _needs_shaping(letter: str) -> bool:
    """Written from right to left, or a vowel sign that may have to move, as in Devanagari."""
    return unicodedata.bidirectional(letter) in ("R", "AL") or unicodedata.category(letter) == "Mc"


def _has(file: Path, letters: str) -> bool:
    # Letter by letter, so that the answers for a font are kept and its file need not stay open.
    return all(_has_letter(file, letter) for letter in letters)


@cache
def _has_letter(file: Path, letter: str) -> bool:
    face = _face(file)
    return face is not None and face.get_char_index(ord(letter)) != 0


@lru_cache(maxsize=8)
def _face(file: Path) -> FT2Font | None:
    try:
        face = FT2Font(str(file))
    except (OSError, RuntimeError):
        return None
    return face if face.scalable else None


@lru_cache(maxsize=64)
def _sized(file: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


_GAP = 4
_TITLE_HEIGHT, _TITLE_SIZE = 24, 15
_FONTS = Fonts()


def draw_boxes(
    bgr: NDArray[Any],
    boxes: NDArray[Any],
    labels: Sequence[int],
    captions: Sequence[str],
    side: int | None = None,
    fonts: Fonts = _FONTS,
) -> Image.Image:
    """The image with captioned boxes, coloured by label; scaled first so that its longer side is `side`."""
    picture = Image.fromarray(np.ascontiguousarray(bgr[..., ::-1]))
    scale = side / max(picture.size) if side else 1.0
    picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    pen, size = ImageDraw.Draw(picture), max(max(picture.size) // 50, 11)
    height = round(1.35 * size)  # room for the marks above and below the letters
    corners = (boxes.reshape(-1, 4) * scale).clip(0, [picture.width - 1, picture.height - 1] * 2).tolist()
    for box, label, caption in zip(corners, labels, captions, strict=True):
        colour, runs = _colour(label), fonts.runs(caption, size, stand_in=f"#{label + 1}")
        pen.rectangle(box, outline=colour, width=max(max(picture.size) // 400, 2))
        width = sum(run.font.getlength(run.text) for run in runs) + 2
        x, y = int(max(min(box[0], picture.width - width), 0)), int(max(box[1] - height, 0))
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        _write(pen, x + 1, y + size, runs)
    return picture


def draw_detections(
    bgr: NDArray[Any],
    boxes: NDArray[Any],
    scores: NDArray[Any],
    labels: NDArray[Any],
    classes: Sequence[str],
    side: int | None = None,
    fonts: Fonts = _FONTS,
) -> Image.Image:
    """As `draw_boxes`, captioned with class and score. The surest lie on top."""
    order = scores.argsort()
    shown = labels[order].astype(int).tolist()
    captions = [f"{classes[label]} {score:.2f}" for label, score in zip(shown, scores[order], strict=True)]
    return draw_boxes(bgr, boxes[order], shown, captions, side, fonts)


def sheet(rows: Sequence[Sequence[Image.Image]], titles: Sequence[str] = ()) -> Image.Image:
    """Pictures in a grid, under a title for each column."""
    width = max(picture.width for row in rows for picture in row) + _GAP
    height = max(picture.height for row in rows for picture in row) + _GAP
    top = _TITLE_HEIGHT if titles else 0
    page = Image.new("RGB", (width * max(map(len, rows)) - _GAP, top + height * len(rows) - _GAP), "white")
    for column, title in enumerate(titles):
        runs = _FONTS.runs(title, _TITLE_SIZE, stand_in=f"#{column + 1}")
        _write(ImageDraw.Draw(page), column * width + 2, _TITLE_SIZE + 2, runs)
    for row, pictures in enumerate(rows):
        for column, picture in enumerate(pictures):
            page.paste(picture, (column * width, top + row * height))
    return page


def _write(pen: ImageDraw.ImageDraw, x: float, baseline: float, runs: Sequence[Run]) -> None:
    for text, font in runs:
        pen.text((x, baseline), text, fill="black", font=font, anchor="ls")
        x += font.getlength(text)


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring labels far apart in hue.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.6, 1.0))
