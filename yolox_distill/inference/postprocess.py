"""Thresholding and non-maximum suppression, in float32 under every precision."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from yolox_distill.precision import float32_region
from yolox_distill.structures import Predictions


def select_detections(predictions: Predictions, confidence: float, nms_iou: float) -> list[Tensor]:
    """Each image's detections, best first, as [n, 6]: corners in input pixels, score and class."""
    with float32_region():
        best_logits, labels = predictions.classes.max(dim=2)
        scores = predictions.objectness.float().sigmoid() * best_logits.float().sigmoid()
        candidates = torch.cat([predictions.boxes(), scores[..., None], labels[..., None]], dim=2)
        detections = []
        for image, confident in zip(candidates, scores >= confidence, strict=True):
            rows = image[confident]
            # batched_nms parts the classes by shifting their boxes, which one huge box would round away.
            detections.append(rows[batched_nms(rows[:, :4].double(), rows[:, 4].double(), rows[:, 5], nms_iou)])
        return detections
