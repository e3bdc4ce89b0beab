"""The YOLOX detection loss."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from yolox_distill.boxes import centres_and_sizes, iou
from yolox_distill.losses.assignment import MAX_ANCHORS_PER_BOX, pack, take
from yolox_distill.precision import float32_region
from yolox_distill.structures import Assignment, Predictions, Targets, decode_boxes

IOU_WEIGHT = 5.0


def detection_loss(
    predictions: Predictions, targets: Targets, assignment: Assignment, *, use_l1: bool = False
) -> dict[str, Tensor]:
    """Returns the terms `iou`, `obj`, `cls` and `l1` as 0-d float32 tensors; `l1` is zero without `use_l1`."""
    with float32_region():
        positive = assignment.positive
        # Only objectness covers all anchors; the rest is computed on the few that can be positive.
        most_positives = min(positive.shape[1], MAX_ANCHORS_PER_BOX * targets.valid.shape[1])
        anchors, filled, _ = pack(positive, most_positives)
        rows = assignment.matched_box.gather(1, anchors).clamp(min=0)
        share = filled / filled.sum().clamp(min=1)

        cells, strides = predictions.cells[anchors], predictions.strides[anchors]
        raw_boxes, true_boxes = take(predictions.raw_boxes, anchors).float(), take(targets.boxes, rows)
        overlaps = iou(decode_boxes(raw_boxes, cells, strides), true_boxes)

        logits = take(predictions.classes, anchors).float()
        soft_labels = torch.zeros_like(logits).scatter_(
            2,
            targets.classes.gather(1, rows)[..., None],
            assignment.matched_iou.gather(1, anchors)[..., None],
        )
        class_loss = binary_cross_entropy_with_logits(logits, soft_labels, reduction="none").sum(2)
        # An unlabelled image has no positives, and its objects must not count as background.
        counted = None if targets.labelled is None else targets.labelled[:, None].float()
        objectness_loss = binary_cross_entropy_with_logits(
            predictions.objectness.float(), positive.float(), counted, reduction="sum"
        )

        l1 = share.new_zeros(())
        if use_l1:
            centres, sizes = centres_and_sizes(true_boxes)
            raw_truth = torch.cat([centres / strides - cells, (sizes / strides + 1e-8).log()], dim=2)
            l1 = ((raw_boxes - raw_truth).abs().sum(2) * share).sum()
        return {
            "iou": IOU_WEIGHT * ((1 - overlaps.square()) * share).sum(),
            "obj": objectness_loss / filled.sum().clamp(min=1),
            "cls": (class_loss * share).sum(),
            "l1": l1,
        }
