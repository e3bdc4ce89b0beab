"""The output layouts of an exported file, and the metadata that describes it. docs/deploy.md states both."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from yolox_distill.boxes import corners
from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.structures import decode_boxes

Layout = Literal["raw", "decoded", "nms"]
INPUT_NAME, OUTPUT_NAME = "images", "output"
VERSION_KEY, _VERSION = "yolox_distill_format", "1"
_PREPROCESSING = {
    "colour_order": "BGR",
    "dimensions": "NCHW",
    "range": [0, 255],
    "resize": "bilinear, to fit, keeping the aspect ratio",
    "placement": "top left",
    "padding": PADDING,
}


@dataclass(frozen=True)
class Suppression:
    """The settings of the NMS inside a file."""

    confidence: float
    iou: float
    max_detections: int
    class_agnostic: bool = False


@dataclass(frozen=True)
class ExportInfo:
    """What an exported file takes and gives, as its metadata records it."""

    layout: Layout
    size: Size
    strides: tuple[int, ...]
    class_count: int
    classes: tuple[str, ...] | None = None
    nms: Suppression | None = None
    precision: str = "float32"
    int8: Mapping[str, Any] | None = None  # how it was quantised
    # Digests of the images that its run held out of train, for `eval` to find them; None where a release chose them.
    held_out: str | None = None

    def as_metadata(self) -> dict[str, str]:
        values = {
            "class_names": self.classes,
            "num_classes": self.class_count,
            "input_size": self.size,
            "strides": self.strides,
            "preprocessing": _PREPROCESSING,
            "nms": asdict(self.nms) if self.nms else None,
            **({"int8": self.int8} if self.int8 else {}),
            "held_out": self.held_out,
        }
        texts = {key: json.dumps(value) for key, value in values.items()}
        return {VERSION_KEY: _VERSION, "layout": self.layout, "precision": self.precision, **texts}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ExportInfo":
        """Reads what `as_metadata` writes. Anything else raises KeyError, TypeError or ValueError."""
        if metadata[VERSION_KEY] != _VERSION:
            raise ValueError(f"its format is {metadata[VERSION_KEY]}, and this release reads {_VERSION}")
        names, count, (height, width), strides, nms = (
            json.loads(metadata[key]) for key in ("class_names", "num_classes", "input_size", "strides", "nms")
        )
        layout = next((name for name in get_args(Layout) if name == metadata["layout"]), None)
        if layout is None or (layout == "nms") != bool(nms):
            raise ValueError(f"its layout is {metadata['layout']!r}")
        if names is not None and not (isinstance(names, list) and len(names) == count):
            raise ValueError(f"class_names is not a list of {count}")
        if not strides or min(strides) < 1:
            raise ValueError(f"its strides are {strides}")
        classes = tuple(map(str, names)) if names else None
        suppression = nms and Suppression(
            float(nms["confidence"]),
            float(nms["iou"]),
            int(nms["max_detections"]),
            bool(nms.get("class_agnostic")),
        )
        size = (int(height), int(width))
        precision, int8 = metadata["precision"], json.loads(metadata.get("int8", "null"))
        held_out = json.loads(metadata.get("held_out", "null"))
        return cls(layout, size, tuple(map(int, strides)), int(count), classes, suppression, precision, int8, held_out)

    @property
    def output_shape(self) -> tuple[int, int]:
        """The rows and columns of the output for one image."""
        if self.nms:
            return self.nms.max_detections, 6
        return sum((self.size[0] // stride) * (self.size[1] // stride) for stride in self.strides), 5 + self.class_count

    def grid(self) -> tuple[Tensor, Tensor]:
        """Returns each anchor's column and row, [anchors, 2], and its stride, [anchors, 1]."""
        anchors = [
            (column, row, stride)
            for stride in self.strides
            for row in range(self.size[0] // stride)
            for column in range(self.size[1] // stride)
        ]
        table = torch.tensor(anchors, dtype=torch.float32)
        return table[:, :2], table[:, 2:]


def read_output(output: Tensor, layout: Layout, grid: tuple[Tensor, Tensor]) -> Tensor:
    """Returns a file's output as candidates, [images, n, 6]: corners in input pixels, score and class."""
    if layout == "nms":
        # A score below every threshold drops the rows that only fill the output.
        return output.where(output[..., 5:] >= 0, -1.0)
    boxes = decode_boxes(output[..., :4], *grid) if layout == "raw" else corners(output[..., :2], output[..., 2:4])
    best, labels = output[..., 5:].max(dim=2, keepdim=True)
    return torch.cat([boxes, output[..., 4:5] * best, labels.float()], dim=2)
