"""Small objects that many tests need."""

import numpy as np
import torch

from yolox_distill.boxes import corners
from yolox_distill.models.network import Architecture
from yolox_distill.structures import Batch, Predictions, Targets

STRIDES = (8, 16, 32)


def tiny_network(width=0.125, num_classes=3, depthwise=False, seed=0):
    torch.manual_seed(seed)
    return Architecture(0.33, width, depthwise, num_classes).build()


def predictions_from_raw(raw, size, features=None):
    """`raw` is [images, anchors, 4 + 1 + classes], as in the reference files."""
    height, width = size
    features = features or tuple(raw.new_zeros(len(raw), 1, height // s, width // s) for s in STRIDES)
    return Predictions(raw[..., :4], raw[..., 4], raw[..., 5:], features, STRIDES)


def raw_outputs(predictions):
    return torch.cat([predictions.raw_boxes, predictions.objectness[..., None], predictions.classes], dim=2)


def reference_case(assets, name):
    """The arrays of a reference loss file, with its raw outputs and targets as tensors."""
    case = dict(np.load(assets / "reference" / f"{name}.npz"))
    labels = torch.from_numpy(case["labels"])
    targets = Targets(
        corners(labels[..., 1:3], labels[..., 3:]), labels[..., 0].long(), labels.abs().sum(2) > 0
    )
    return case, torch.from_numpy(case["raw"]), targets


def random_batch(images=2, size=64, boxes=3, num_classes=3, seed=0):
    rng = np.random.default_rng(seed)
    pixels = torch.from_numpy(rng.integers(0, 256, (images, size, size, 3), dtype=np.uint8))
    low = rng.uniform(0, size / 2, (images, boxes, 2))
    corner_boxes = np.concatenate([low, low + rng.uniform(4, size / 2, low.shape)], axis=2)
    return Batch(
        pixels, Targets.padded(list(corner_boxes), list(rng.integers(0, num_classes, (images, boxes))))
    )
