"""Records that a user's own code has read, from a format that we do not know."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from yolox_distill.data.classes import class_name
from yolox_distill.data.draft import Draft, DraftBuilder
from yolox_distill.errors import UserError

Record = tuple[str | PathLike[str], Any, Sequence[str]]  # an image's path, [n, 4] corners, and n class names


def read_records(records: Iterable[Record], split: str, root: Path) -> Draft:
    """The draft of a split's records. Several may name one image, as the rows of a CSV file do."""
    origin = f"the {split} split"
    by_image: dict[Path, list[tuple[list[float], str, int]]] = {}
    for number, record in enumerate(records, start=1):
        try:
            path, boxes, names = record
            corners = np.asarray(boxes, dtype=np.float64)
            if isinstance(names, str) or (corners.size and corners.shape[1:] != (4,)):
                raise ValueError("boxes and names have to be lists, even of one")
            rows = [(box, class_name(name), number) for box, name in zip(corners.tolist(), names, strict=True)]
            by_image.setdefault(root / path, []).extend(rows)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Record {number} of {origin} is not "
                f"(image path, [[x1, y1, x2, y2], ...], [class name, ...]) with a name for each box: {error}."
            ) from error

    builder = DraftBuilder(origin)
    for image, rows in by_image.items():
        builder.add_image(str(image), found=image.is_file(), source=f"{image} in {origin}, record")
        for row in rows:
            builder.add_box(*row)
    return builder.finish()
