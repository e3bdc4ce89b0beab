"""The output layouts of an exported file, and the metadata that describes it. docs/deploy.md states both."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from yolox_distill.boxes import corners
from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.structures import decode_boxes

Layout = Literal["raw", "decoded", "nms", "levels", "branches"]
# These hold the raw layout's values as maps: one a level, or a level's boxes, objectness and classes apart.
MAP_LAYOUTS = ("levels", "branches")
BRANCHES = ("boxes", "objectness", "classes")
INPUT_NAME, OUTPUT_NAME = "images", "output"
VERSION_KEY, _VERSION = "yolox_distill_format", "1"
_PREPROCESSING = {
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
    colour_order: str = "BGR"
    dimensions: str = "NCHW"  # of the input, and of outputs that are maps
    whole_size: Size | None = None  # of a file that takes tiles: the size that an image is fitted to before it is cut

    def as_metadata(self) -> dict[str, str]:
        values = {
            "class_names": self.classes,
            "num_classes": self.class_count,
            "input_size": self.size,
            **({"whole_size": self.whole_size} if self.whole_size else {}),
            "strides": self.strides,
            "preprocessing": {"colour_order": self.colour_order, "dimensions": self.dimensions, **_PREPROCESSING},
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
        preprocessing = json.loads(metadata["preprocessing"])
        order = preprocessing["colour_order"], preprocessing["dimensions"]
        if order[0] not in ("BGR", "RGB") or order[1] not in ("NCHW", "NHWC"):
            raise ValueError(f"its input is {order[0]} in {order[1]}")
        strides, whole = tuple(map(int, strides)), None
        if "whole_size" in metadata:
            height, width = json.loads(metadata["whole_size"])
            whole = (int(height), int(width))
            if min(whole) < 1:
                raise ValueError(f"its whole_size is {list(whole)}")
        return cls(layout, size, strides, int(count), classes, suppression, precision, int8, held_out, *order, whole)

    @property
    def tile(self) -> Size | None:
        return self.size if self.whole_size else None

    @property
    def outputs(self) -> dict[str, tuple[int, ...]]:
        """The name of each output, in order, with its shape for one image. Maps are given channels first."""
        if self.layout not in MAP_LAYOUTS:
            return {OUTPUT_NAME: self.output_shape}
        parts = {OUTPUT_NAME: 5 + self.class_count}
        if self.layout == "branches":
            parts = dict(zip(BRANCHES, (4, 1, self.class_count), strict=True))
        return {
            f"{name}_{stride}": (channels, self.size[0] // stride, self.size[1] // stride)
            for stride in self.strides
            for name, channels in parts.items()
        }

    @property
    def output_shape(self) -> tuple[int, int]:
        """The rows and columns of the output for one image, once `as_rows` has joined any maps."""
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


def as_rows(outputs: Sequence[Tensor], layout: Layout) -> Tensor:
    """Returns a file's outputs as one tensor of rows. Maps, channels first, give those of the raw layout."""
    if layout not in MAP_LAYOUTS:
        return outputs[0]
    step = len(BRANCHES) if layout == "branches" else 1
    levels = (torch.cat(list(outputs[at : at + step]), dim=1) for at in range(0, len(outputs), step))
    return torch.cat([level.flatten(2) for level in levels], dim=2).transpose(1, 2)


def read_output(output: Tensor, layout: Layout, grid: tuple[Tensor, Tensor]) -> Tensor:
    """Returns a file's rows as candidates, [images, n, 6]: corners in input pixels, score and class."""
    if layout == "nms":
        # A score below every threshold drops the rows that only fill the output.
        return output.where(output[..., 5:] >= 0, -1.0)
    boxes = corners(output[..., :2], output[..., 2:4]) if layout == "decoded" else decode_boxes(output[..., :4], *grid)
    best, labels = output[..., 5:].max(dim=2, keepdim=True)
    return torch.cat([boxes, output[..., 4:5] * best, labels.float()], dim=2)
