"""Detecting with an exported TFLite file, by ai-edge-litert and NumPy alone. Copy this file to the device.

detector = TfliteDetector("student.tflite")
for x1, y1, x2, y2, score, label in detector(bgr_image):
    print(detector.names[int(label)], score)
"""

import json
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import ModelT


class TfliteDetector:
    """Takes a file in float or in int8. `options` go to the Interpreter: num_threads, or an NPU's delegate."""

    def __init__(self, path: str, confidence: float = 0.3, nms_iou: float = 0.45, **options: object) -> None:
        self.interpreter = Interpreter(path, **options)
        self.interpreter.allocate_tensors()
        self.confidence, self.nms_iou = confidence, nms_iou
        model = ModelT.InitFromPackedBuf(Path(path).read_bytes())
        metadata = {entry.name.decode(): bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
        if "whole_size" in metadata:
            raise ValueError(f"{path} takes tiles, which this example does not cut. Use yolox_distill.Detector.")
        self.names, self.strides = (json.loads(metadata[key]) for key in ("class_names", "strides"))
        (self.input,) = self.interpreter.get_input_details()
        self.outputs = {output["name"]: output for output in self.interpreter.get_output_details()}

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Maps a BGR image, [height, width, 3] in uint8, to rows of x1, y1, x2, y2, score and class, best first."""
        height, width = image.shape[:2]
        batch = np.full(self.input["shape"], 114, np.float32)
        scale = min(batch.shape[1] / height, batch.shape[2] / width)
        fitted = resized(image, max(int(height * scale), 1), max(int(width * scale), 1))
        batch[0, : fitted.shape[0], : fitted.shape[1]] = fitted
        _, zero_point = self.input["quantization"]  # In int8, a step is 1 and the zero point is -128.
        self.interpreter.set_tensor(self.input["index"], (batch + zero_point).astype(self.input["dtype"]))
        self.interpreter.invoke()
        rows = suppressed(np.concatenate([self.candidates(stride) for stride in self.strides]), self.nms_iou)
        rows[:, :4] = (rows[:, :4] / scale).clip(0, [width, height] * 2)
        return rows[(rows[:, 2:4] > rows[:, :2]).all(axis=1)]

    def candidates(self, stride: int) -> np.ndarray:
        """Returns the rows of one level's cells whose score is high enough."""
        boxes, objectness, classes = (self.output(f"{name}_{stride}") for name in ("boxes", "objectness", "classes"))
        scores = objectness[..., 0] * classes.max(axis=2)
        y, x = np.nonzero(scores >= self.confidence)
        centres, sizes = (boxes[y, x, :2] + np.column_stack([x, y])) * stride, np.exp(boxes[y, x, 2:]) * stride
        return np.column_stack([centres - sizes / 2, centres + sizes / 2, scores[y, x], classes[y, x].argmax(axis=1)])

    def output(self, name: str) -> np.ndarray:
        """Returns an output in float, as [rows, columns, channels]."""
        step, zero_point = self.outputs[name]["quantization"]  # both 0 in a float file
        return (self.interpreter.get_tensor(self.outputs[name]["index"])[0].astype(np.float32) - zero_point) * (
            step or 1
        )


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
