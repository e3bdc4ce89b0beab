"""Thresholding and non-maximum suppression, in float32 under every precision."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from yolox_distill.precision import float32_region
from yolox_distill.structures import Predictions

# Maps what `network_input` makes to a network's predictions, or straight to candidates.
Predict = Callable[[Tensor], Predictions | Tensor]


def candidates(output: Predictions | Tensor) -> Tensor:
    """[images, n, 6]: corners in input pixels, score and class, for each anchor's best class."""
    if isinstance(output, Tensor):
        return output
    with float32_region():
        best_logits, labels = output.classes.max(dim=2)
        scores = output.objectness.float().sigmoid() * best_logits.float().sigmoid()
        # The sigmoid would hide an overflow.
        scores = scores.where(output.objectness.isfinite(), torch.nan)
        return torch.cat([output.boxes(), scores[..., None], labels[..., None].float()], dim=2)


def select_detections(output: Predictions | Tensor, confidence: float, nms_iou: float) -> list[Tensor]:
    """Each image's detections, best first, as [n, 6] like its candidates."""
    detections = []
    for image in candidates(output):
        rows = image[(image[:, 4] >= confidence) & image.isfinite().all(dim=1)]
        # batched_nms parts the classes by shifting their boxes, which one huge box would round away.
        detections.append(rows[batched_nms(rows[:, :4].double(), rows[:, 4].double(), rows[:, 5], nms_iou)])
    return detections
