"""Detecting with an exported ONNX file, by onnxruntime and NumPy alone. Copy this file to the device.

detector = OnnxDetector("student.onnx")
for x1, y1, x2, y2, score, label in detector(bgr_image):
    print(detector.names[int(label)], score)
"""

import json
import os

# Unless it finds this when it is imported, onnxruntime reports to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime


class OnnxDetector:
    """Takes a file in any layout and precision."""

    def __init__(self, path: str, confidence: float = 0.3, nms_iou: float = 0.45) -> None:
        if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # also if your program has imported onnxruntime first
            onnxruntime.disable_telemetry_events()
        self.session = onnxruntime.InferenceSession(path)
        self.confidence, self.nms_iou = confidence, nms_iou
        metadata = self.session.get_modelmeta().custom_metadata_map
        if "whole_size" in metadata:
            raise ValueError(f"{path} takes tiles, which this example does not cut. Use yolox_distill.Detector.")
        self.layout = metadata["layout"]
        self.names, self.size, strides = (json.loads(metadata[key]) for key in ("class_names", "input_size", "strides"))
        self.is_rgb = json.loads(metadata["preprocessing"])["colour_order"] == "RGB"
        batch = self.session.get_inputs()[0].shape[0]
        self.batch_size = batch if isinstance(batch, int) else 1
        height, width = self.size
        self.anchors = np.array([(x, y, s) for s in strides for y in range(height // s) for x in range(width // s)])

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Maps a BGR image, [height, width, 3] in uint8, to rows of x1, y1, x2, y2, score and class, best first."""
        height, width = image.shape[:2]
        scale = min(self.size[0] / height, self.size[1] / width)
        image = image[..., ::-1] if self.is_rgb else image
        fitted = resized(image, max(int(height * scale), 1), max(int(width * scale), 1))
        batch = np.full((self.batch_size, 3, *self.size), 114, np.float32)
        batch[0, :, : fitted.shape[0], : fitted.shape[1]] = fitted.transpose(2, 0, 1)
        outputs = [output[0] for output in self.session.run(None, {"images": batch})]
        rows = self.joined(outputs) if self.layout in ("levels", "branches") else outputs[0]
        rows = rows[rows[:, 5] >= 0] if self.layout == "nms" else self.candidates(rows)
        rows = suppressed(rows[rows[:, 4] >= self.confidence], self.nms_iou)
        rows[:, :4] = (rows[:, :4] / scale).clip(0, [width, height] * 2)
        return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]

    def joined(self, maps: list[np.ndarray]) -> np.ndarray:
        """Returns the raw layout's rows from the maps of a file for an NPU."""
        step = 3 if self.layout == "branches" else 1
        levels = (np.concatenate(maps[at : at + step]) for at in range(0, len(maps), step))
        return np.concatenate([level.reshape(len(level), -1).T for level in levels])

    def candidates(self, rows: np.ndarray) -> np.ndarray:
        centres, sizes, classes = rows[:, :2], rows[:, 2:4], rows[:, 5:]
        if self.layout != "decoded":
            cells, strides = self.anchors[:, :2], self.anchors[:, 2:]
            centres, sizes = (centres + cells) * strides, np.exp(sizes) * strides
        scores = rows[:, 4] * classes.max(axis=1)
        return np.column_stack([centres - sizes / 2, centres + sizes / 2, scores, classes.argmax(axis=1)])


def resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales bilinearly, as cv2.resize does far faster."""
    for length in (height, width):
        positions = ((np.arange(length) + 0.5) * len(image) / length - 0.5).clip(0, len(image) - 1)
        before, share = positions.astype(int), (positions % 1)[:, None, None]
        image = (image[before] * (1 - share) + image[np.minimum(before + 1, len(image) - 1)] * share).swapaxes(0, 1)
    return image.round()


def suppressed(rows: np.ndarray, nms_iou: float) -> np.ndarray:
    """Drops each box that overlaps a better one of its class."""
    rows, kept = rows[np.argsort(-rows[:, 4], kind="stable")], []
    areas = (rows[:, 2:4] - rows[:, :2]).prod(axis=1)
    for at, row in enumerate(rows):
        shared = (np.minimum(rows[kept, 2:4], row[2:4]) - np.maximum(rows[kept, :2], row[:2])).clip(0).prod(axis=1)
        if not ((shared > nms_iou * (areas[kept] + areas[at] - shared)) & (rows[kept, 5] == row[5])).any():
            kept.append(at)
    return rows[kept]
