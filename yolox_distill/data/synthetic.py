"""The sample dataset: coloured shapes among clutter, small enough to learn on a CPU in minutes."""

import colorsys
import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yolox_distill.atomic import new_folder

SAMPLE_SIDE = 128


def _ring(points: int, radii: tuple[float, ...]) -> NDArray[Any]:
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False) - np.pi / 2
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.resize(radii, points)[:, None]


_OUTLINES = {
    "circle": _ring(32, (1,)),
    "square": np.array([[-0.85, -0.85], [0.85, -0.85], [0.85, 0.85], [-0.85, 0.85]]),
    "star": _ring(10, (1.15, 0.5)),
    "triangle": _ring(3, (1.15,)),
}


def write_sample(folder: Path, train_images: int = 256, val_images: int = 96, side: int = SAMPLE_SIDE) -> None:
    """Writes the same COCO-style dataset every time. `folder` appears only once it is whole."""
    with new_folder(folder) as draft:
        (draft / "annotations").mkdir()
        for seed, (split, count) in enumerate((("train2017", train_images), ("val2017", val_images))):
            _write_split(draft, split, count, side, np.random.default_rng(seed))


def _write_split(folder: Path, split: str, count: int, side: int, rng: np.random.Generator) -> None:
    (folder / split).mkdir()
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(1, count + 1):
        pixels, shapes = _draw_scene(side, rng)
        images.append({"id": number, "file_name": f"{number:04}.jpg", "width": side, "height": side})
        (folder / split / images[-1]["file_name"]).write_bytes(cv2.imencode(".jpg", pixels)[1].tobytes())
        for label, (x, y, width, height) in shapes:
            box = {"bbox": [x, y, width, height], "area": width * height, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": label + 1, **box})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(_OUTLINES)]
    contents = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(contents))


def _draw_scene(side: int, rng: np.random.Generator) -> tuple[NDArray[Any], list[tuple[int, tuple[int, ...]]]]:
    image = cv2.resize(rng.integers(20, 120, (4, 4, 3), dtype=np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)
    for _ in range(6):
        start, end = rng.integers(side, size=(2, 2)).tolist()
        cv2.line(image, start, end, rng.integers(256, size=3).tolist(), 1, cv2.LINE_AA)

    shapes: list[tuple[int, tuple[int, ...]]] = []
    placed: list[tuple[NDArray[Any], float]] = []
    for _ in range(rng.integers(3, 9)):
        radius = rng.uniform(0.07, 0.18) * side
        centre = rng.uniform(1.2 * radius, side - 1.2 * radius, size=2)
        if any(np.linalg.norm(centre - other) < radius + reach for other, reach in placed):
            continue
        label, turn = int(rng.integers(len(_OUTLINES))), rng.uniform(-0.3, 0.3)
        rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        outline = (list(_OUTLINES.values())[label] @ rotation * radius + centre).round().astype(np.int32)
        # Hue only hints at the class: neighbouring classes share part of their range.
        hue = (label + rng.uniform(-0.6, 0.6)) / len(_OUTLINES) % 1
        colour = [255 * part for part in colorsys.hsv_to_rgb(hue, rng.uniform(0.5, 1), rng.uniform(0.75, 1))]
        cv2.fillPoly(image, [outline], colour, cv2.LINE_AA)
        placed.append((centre, radius))
        shapes.append((label, tuple(cv2.boundingRect(outline))))
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), shapes
