"""Pictures of boxes."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from yolox_distill.inference.fonts import Fonts, Run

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
