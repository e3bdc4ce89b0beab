"""Drawing named boxes on images, laying such pictures out on a sheet, and saving them."""

import colorsys
import io
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Protocol

import matplotlib
import numpy as np
from loguru import logger
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageDraw, ImageFont, features

from yolox_distill.atomic import check_output, mark_of, write_whole
from yolox_distill.errors import UserError
from yolox_distill.structures import Batch
from yolox_distill.text import printable

ClassNames = Sequence[str] | Mapping[int, str]  # by label
_BUNDLED = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
# Fonts of Linux, macOS and Windows that have Chinese, Japanese or Korean, which DejaVu Sans lacks.
_WIDE_FAMILIES = ["Noto Sans CJK JP", "WenQuanYi Zen Hei", "Arial Unicode MS", "Microsoft YaHei", "DejaVu Sans"]
_NO_FONT = "Give predict a font with its letters in --font, or install one (on Debian: apt install fonts-noto-cjk)."
_NO_SHAPING = "Pillow needs FriBiDi to order and join its letters (on Debian: apt install libfribidi0)."
_GAP = 4
_TAG_WIDTH = 1.6  # at most, in sides of its box
_COVERED_SHARE = 0.1  # the most of a box that tags may cover
_CROWD = 50  # boxes
_TITLE_HEIGHT, _TITLE_SIZE = 24, 15

_sized_font = cache(ImageFont.truetype)


class ScoredBoxes(Protocol):
    """Detections as arrays, such as `Detections` or a `DetectionTable`."""

    @property
    def boxes(self) -> NDArray[Any]: ...
    @property
    def scores(self) -> NDArray[Any]: ...
    @property
    def labels(self) -> NDArray[Any]: ...


class Fonts:
    """The fonts for class names: the user's and DejaVu Sans, or else DejaVu Sans and one of the system's."""

    def __init__(self, preferred: Path | None = None) -> None:
        if preferred and not _letters(preferred):
            raise UserError(f"{preferred} is not a font that can be scaled. Give --font a .ttf, .otf or .ttc file.")
        self._preferred, self._warned = preferred, False

    def drawable(self, name: str, index: int) -> tuple[str, Path]:
        """Returns the text and the font for a name. One that cannot be drawn becomes its number, with a warning."""
        text = printable(" ".join(unicodedata.normalize("NFC", name).split()))
        # Joiners and direction marks need no glyph.
        needed = {ord(letter) for letter in text if unicodedata.category(letter) != "Cf"}
        file = next((file for file in self._files() if needed <= _letters(file)), None)
        if file and (features.check("raqm") or not any(map(_needs_shaping, text))):
            return text, file
        if not self._warned:
            self._warned, remedy = True, _NO_SHAPING if file else _NO_FONT
            logger.warning(f"Pictures show #{index + 1} for {text!r}, and likewise for such names. {remedy}")
        return f"#{index + 1}", _BUNDLED

    def _files(self) -> Iterator[Path]:
        yield from filter(None, (self._preferred, _BUNDLED))
        # Not at the top: importing it indexes every font of the system, which most pictures do not need.
        from matplotlib.font_manager import FontProperties, findfont

        yield Path(findfont(FontProperties(family=_WIDE_FAMILIES)))


def _needs_shaping(letter: str) -> bool:
    """Returns whether the letter runs from right to left, or is a vowel sign that may move, as in Devanagari."""
    return unicodedata.bidirectional(letter) in ("R", "AL") or unicodedata.category(letter) == "Mc"


@cache
def _letters(file: Path) -> set[int]:
    try:
        face = FT2Font(str(file))
    except (OSError, RuntimeError):
        return set()
    return set(face.get_charmap()) if face.scalable else set()


_FONTS = Fonts()


def draw_boxes(
    bgr: NDArray[Any],
    boxes: NDArray[Any],
    labels: NDArray[Any],
    classes: ClassNames,
    side: int | None = None,
    fonts: Fonts = _FONTS,
    scores: Sequence[float] | None = None,
    tags: bool = True,
) -> Image.Image:
    """Returns the image with boxes that are coloured by label; scaled first so that its longer side is `side`.

    With `tags`, boxes are named where there is room. Later boxes are named first, and lie on top.
    """
    # Pillow reorders the colours as it copies, which spares a large photograph a second copy.
    picture = Image.frombytes("RGB", bgr.shape[1::-1], np.ascontiguousarray(bgr).data, "raw", "BGR")
    scale = side / max(picture.size) if side else 1.0
    if side:
        picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    corners = (boxes.reshape(-1, 4) * scale).clip(0, picture.size * 2)
    lines = ((corners[:, 2:] - corners[:, :2]).min(axis=1) / 30).round().clip(1, max(max(picture.size) // 400, 2))
    # Lines run around their boxes, where they cover nothing of a small object.
    outer = np.hstack([np.floor(corners[:, :2]) - lines[:, None], np.ceil(corners[:, 2:]) + lines[:, None]])
    outer = outer.clip(0, picture.size * 2).astype(int)
    pen = ImageDraw.Draw(picture)
    placed = list(_tags(_Room(outer, picture.size), labels.tolist(), classes, fonts, scores)) if tags else []
    # Lines go over the tags' backgrounds, and letters over the lines, so that both stay whole.
    for label, (x, y), parts in placed:
        pen.rectangle((x, y, x + sum(part.width for part in parts) - 1, y + parts[0].height - 1), fill=_colour(label))
    for (x1, y1, x2, y2), label, line in zip(outer.tolist(), labels.tolist(), lines.tolist(), strict=True):
        pen.rectangle((x1, y1, x2 - 1, y2 - 1), outline=_colour(label), width=int(line))
    for _, (x, y), parts in placed:
        for part, start in zip(parts, (0, parts[0].width), strict=False):
            pen.bitmap((x + start, y), part, fill="black")
    return picture


class _Room:
    """The places beside a picture's boxes where a tag hides neither a box nor another tag."""

    def __init__(self, boxes: NDArray[Any], size: tuple[int, int]) -> None:
        self.boxes, self.size = boxes, size
        self._taken = boxes  # and then the tags
        self.areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).clip(1)
        self._spare = _COVERED_SHARE * self.areas  # the pixels of each that tags may still cover

    def take(self, at: int, width: int, height: int) -> tuple[int, int] | None:
        """Returns the top left corner for a tag of box `at`, or None where there is no room."""
        x1, y1, x2, y2 = self.boxes[at].tolist()
        left, right = max(min(x1, self.size[0] - width), 0), x2 - width
        above, below = y1 - height, y2
        # The last lies inside, which suits only a large box.
        starts = np.array(
            [(left, above), (right, above), (left, below), (right, below), (x2, y1), (x1 - width, y1), (x1, y1)]
        )
        ends = starts + np.array([width, height])
        overlap = np.minimum(ends[:, None], self._taken[:, 2:]) - np.maximum(starts[:, None], self._taken[:, :2])
        covered = overlap.clip(0).prod(axis=2)
        fits = (starts >= 0).all(axis=1) & (ends <= self.size).all(axis=1) & (covered <= self._spare).all(axis=1)
        if not fits.any():
            return None
        # The first that covers nothing, or else the first that fits. A finer choice would jump about in a video.
        first = (fits * (2 - covered.any(axis=1))).argmax()
        self._taken = np.vstack([self._taken, [*starts[first], *ends[first]]])
        self._spare = np.append(self._spare - covered[first], 0)
        return int(starts[first, 0]), int(starts[first, 1])


def _tags(
    room: _Room, labels: Sequence[int], classes: ClassNames, fonts: Fonts, scores: Sequence[float] | None
) -> Iterator[tuple[int, tuple[int, int], list[Image.Image]]]:
    """Yields each tag's label, corner and lettering: the name and the score, or the name alone for a smaller box.

    One box of each class is named however small it is, which tells what the colour means. In a crowd, only that one is.
    """
    sides, named = np.sqrt(room.areas).tolist(), set()
    # Letters stay legible when a large picture is scaled to fit a screen.
    smallest, largest = max(max(room.size) // 150, 9), max(max(room.size) // 60, 12)
    tries: Counter[int] = Counter()
    for at, label in reversed(list(enumerate(labels))):
        tries[label] += 1
        if len(labels) > _CROWD and (label in named or tries[label] > _CROWD):
            continue
        size = min(max(int(sides[at] / 5), smallest), largest)
        text, file = fonts.drawable(classes[label], label)
        name = _lettering(text, file, size)
        # A font for one script may have no digits.
        for parts in [[name, _lettering(f"{scores[at]:.2f}", _BUNDLED, size)], [name]] if scores else [[name]]:
            width = sum(part.width for part in parts)
            is_wanted = width <= _TAG_WIDTH * sides[at] or (len(parts) == 1 and label not in named)
            if is_wanted and (corner := room.take(at, width, name.height)):
                named.add(label)
                yield label, corner, parts
                break


@lru_cache(maxsize=2048)
def _lettering(text: str, file: Path, size: int) -> Image.Image:
    """Returns the text as a mask. Setting it anew in every frame of a video would take longer than a small network."""
    font, margin = _sized_font(file, size), size // 5
    mask = Image.new("L", (math.ceil(font.getlength(text)) + 2 * margin, round(1.3 * size)))  # with room for marks
    ImageDraw.Draw(mask).text((margin, size), text, fill=255, font=font, anchor="ls")
    return mask


def draw_detections(
    bgr: NDArray[Any],
    found: ScoredBoxes,
    classes: ClassNames,
    side: int | None = None,
    fonts: Fonts = _FONTS,
    tags: bool = True,
) -> Image.Image:
    """Returns the image as from `draw_boxes`, with each detection's class and score. The surest lie on top."""
    order = found.scores.argsort()
    scores = found.scores[order].tolist()
    return draw_boxes(bgr, found.boxes[order], found.labels[order], classes, side, fonts, scores, tags)


def draw_batch(batch: Batch, classes: ClassNames, side: int, most: int | None = None) -> list[Image.Image]:
    """Returns the first images of a training batch, each with its boxes."""
    samples = zip(*(tensor[:most].cpu().numpy() for tensor in batch.tensors()[:4]), strict=True)
    return [draw_boxes(image, boxes[valid], labels[valid], classes, side) for image, boxes, labels, valid in samples]


def in_rows(pictures: list[Image.Image], columns: int) -> list[list[Image.Image]]:
    return [pictures[first : first + columns] for first in range(0, len(pictures), columns)]


def sheet(rows: Sequence[Sequence[Image.Image]], titles: Sequence[str] = ()) -> Image.Image:
    """Returns one picture of all these in a grid, under a title for each column."""
    width = max(picture.width for row in rows for picture in row) + _GAP
    height = max(picture.height for row in rows for picture in row) + _GAP
    top = _TITLE_HEIGHT if titles else 0
    page = Image.new("RGB", (width * max(map(len, rows)) - _GAP, top + height * len(rows) - _GAP), "white")
    for column, title in enumerate(titles):
        text, file = _FONTS.drawable(title, column)
        ImageDraw.Draw(page).text((column * width + 2, 3), text, fill="black", font=_sized_font(file, _TITLE_SIZE))
    for row, pictures in enumerate(rows):
        for column, picture in enumerate(pictures):
            page.paste(picture, (column * width, top + row * height))
    return page


def picture_mark(command: str) -> bytes:
    """Returns the EXIF data that marks a picture as this command's. An editor that saves it names itself there."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = mark_of(command)
    return exif.tobytes()


def has_picture_mark(file: Path, command: str) -> bool:
    with Image.open(file) as picture:
        return bool(picture.getexif().get(ExifTags.Base.Software) == mark_of(command))


def check_picture_output(file: Path, command: str, overwrite: bool) -> None:
    """Stops if the file cannot be written, or would replace one that this command did not draw."""
    check_output(file, f"marked as a picture of {command}", lambda old: has_picture_mark(old, command), overwrite)


def save_picture(picture: Image.Image, path: Path, **options: Any) -> None:
    """Writes the format that the ending names, whole or not at all. `options` are those of Pillow's `save`."""
    # Through memory, since Pillow ignores a write that a full disk cuts short.
    encoded = io.BytesIO()
    picture.save(encoded, Image.registered_extensions()[path.suffix.lower()], **options)
    write_whole(path, encoded.getvalue(), sync=False)  # Waiting for the disk would slow a pass over many images.


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring labels far apart in hue.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.6, 1.0))
