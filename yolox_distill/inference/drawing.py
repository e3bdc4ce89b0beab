"""Pictures of boxes."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_GAP = 4
_TITLE_HEIGHT = 24


def draw_boxes(
    bgr: NDArray[Any],
    boxes: NDArray[Any],
    labels: Sequence[int],
    captions: Sequence[str],
    side: int | None = None,
) -> Image.Image:
    """The image with captioned boxes, coloured by label; scaled first so that its longer side is `side`."""
    picture = Image.fromarray(np.ascontiguousarray(bgr[..., ::-1]))
    scale = side / max(picture.size) if side else 1.0
    picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(max(picture.size) // 50, 11))
    for box, label, caption in zip((boxes * scale).tolist(), labels, captions, strict=True):
        colour = _colour(label)
        pen.rectangle(box, outline=colour, width=max(max(picture.size) // 400, 2))
        _, _, width, height = pen.textbbox((0, 0), caption, font=font)
        x, y = max(min(box[0], picture.width - width - 2), 0), max(box[1] - height - 1, 0)
        pen.rectangle((x, y, x + width + 2, y + height + 1), fill=colour)
        pen.text((x + 1, y), caption, fill="black", font=font)
    return picture


def sheet(rows: Sequence[Sequence[Image.Image]], titles: Sequence[str] = ()) -> Image.Image:
    """Pictures in a grid, under a title for each column."""
    width = max(picture.width for row in rows for picture in row) + _GAP
    height = max(picture.height for row in rows for picture in row) + _GAP
    top = _TITLE_HEIGHT if titles else 0
    page = Image.new("RGB", (width * max(map(len, rows)) - _GAP, top + height * len(rows) - _GAP), "white")
    for column, title in enumerate(titles):
        ImageDraw.Draw(page).text((column * width + 2, 3), title, fill="black", font=ImageFont.load_default(15))
    for row, pictures in enumerate(rows):
        for column, picture in enumerate(pictures):
            page.paste(picture, (column * width, top + row * height))
    return page


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring labels far apart in hue.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.6, 1.0))
