"""SimOTA: which anchors must predict which box.

A box can only take anchors in the 3×3 cells around its centre on each level, so all the work but the
choice of k is done on [images, boxes, 27] tensors.
"""

import torch
from torch import Tensor

from yolox_distill.boxes import centres_and_sizes, iou
from yolox_distill.losses.indexing import pack, take
from yolox_distill.precision import float32_region
from yolox_distill.structures import Assignment, Predictions, Targets, decode_boxes

MAX_ANCHORS_PER_BOX = 10
_CENTRE_RADIUS = 1.5
_IOU_COST_WEIGHT = 3.0
_LOG_FLOOR = -100.0
_WORST_COST = 1e30
# Bounds the memory that crowded batches need, to about 300 MB.
_MAX_PAIRS_AT_ONCE = 2**24


@torch.no_grad()
def simota(predictions: Predictions, targets: Targets) -> Assignment:
    """Assigns anchors to boxes. Non-finite predictions give some assignment, never an error."""
    with float32_region():
        images, anchors = predictions.objectness.shape
        candidates, usable = _candidates(predictions, targets)  # [images, boxes, 27]
        # One spare anchor takes the writes of the unusable candidates.
        spare_or_anchor = torch.where(usable, candidates, anchors).flatten(1)
        in_pool = usable.new_zeros(images, anchors + 1).scatter_(1, spare_or_anchor, True)[:, :anchors]

        # The pool is every anchor that is some box's candidate, once.
        pool, filled, slot_of_anchor = pack(in_pool, min(anchors, spare_or_anchor.shape[1]))
        slots = torch.where(usable, slot_of_anchor.gather(1, candidates.flatten(1)).view_as(candidates), 0)
        pool_boxes = decode_boxes(take(predictions.raw_boxes, pool), predictions.cells[pool], predictions.strides[pool])
        pool_boxes = torch.where(filled[..., None], pool_boxes, 0)

        overlaps = iou(targets.boxes[:, :, None], take(pool_boxes, slots))
        cost = _class_cost(predictions, pool, slots, targets.classes) - _IOU_COST_WEIGHT * (overlaps + 1e-8).log()
        cost = torch.where(usable, cost.nan_to_num(_WORST_COST, _WORST_COST), torch.inf)

        cheapest = cost.argsort(dim=2, stable=True)
        within_k = torch.arange(cost.shape[2], device=cost.device) < _dynamic_k(targets.boxes, pool_boxes)
        taken = torch.zeros_like(usable).scatter_(2, cheapest, within_k) & usable
        return _settle_conflicts(spare_or_anchor, taken.flatten(1), cost, overlaps.flatten(1), anchors)


def _candidates(predictions: Predictions, targets: Targets) -> tuple[Tensor, Tensor]:
    """The anchors around each box's centre, and which of them are on the map and near enough."""
    centres, _ = centres_and_sizes(targets.boxes)
    steps = torch.arange(-1, 2, device=centres.device)
    candidates, usable, first_anchor = [], [], 0
    for (rows, columns), stride in zip(predictions.level_shapes, predictions.level_strides, strict=True):
        position = centres[..., None] / stride
        cells = position.floor() + steps  # [images, boxes, x or y, 3]
        near_x, near_y = (((cells + 0.5 - position).abs() < _CENTRE_RADIUS) & (cells >= 0)).unbind(2)
        x, y = cells.long().unbind(2)
        usable.append((near_y & (y < rows))[..., None] & (near_x & (x < columns))[..., None, :])
        candidates.append((first_anchor + y * columns)[..., None] + x[..., None, :])
        first_anchor += rows * columns
    all_usable = torch.cat(usable, dim=2).flatten(2) & targets.valid[..., None]
    return torch.where(all_usable, torch.cat(candidates, dim=2).flatten(2), 0), all_usable


def _class_cost(predictions: Predictions, pool: Tensor, slots: Tensor, classes: Tensor) -> Tensor:
    """The cross-entropy of each candidate's scores with its box's class, summed over classes.

    Written out, because torch's binary_cross_entropy asserts on NaN and a bad step must only be skipped.
    """
    objectness = predictions.objectness.gather(1, pool).float().sigmoid()
    scores = take(predictions.classes, pool).float().sigmoid_().mul_(objectness[..., None]).sqrt_()
    own_index = (slots * scores.shape[2] + classes[..., None]).flatten(1)
    log_own = scores.flatten(1).gather(1, own_index).log().clamp(min=_LOG_FLOOR)
    log_absent = scores.neg_().add_(1).log_().clamp_(min=_LOG_FLOOR)
    log_others = log_absent.sum(2).gather(1, slots.flatten(1)) - log_absent.flatten(1).gather(1, own_index)
    return -(log_own + log_others).view_as(slots)


def _dynamic_k(boxes: Tensor, pool_boxes: Tensor) -> Tensor:
    """[images, boxes, 1]: the sum of each box's ten best IoUs in the pool, rounded down, at least 1."""
    images, pool_size, _ = pool_boxes.shape
    # Planar coordinates let the inner loops run over contiguous memory.
    planar = pool_boxes.permute(2, 0, 1).contiguous().permute(1, 2, 0)[:, None]
    sums = [
        iou(chunk[:, :, None], planar).topk(min(MAX_ANCHORS_PER_BOX, pool_size), dim=2).values.sum(2, keepdim=True)
        for chunk in boxes.split(max(_MAX_PAIRS_AT_ONCE // (images * pool_size), 1), dim=1)
    ]
    return torch.cat(sums, dim=1).nan_to_num(1).floor().clamp(min=1)


def _settle_conflicts(anchor: Tensor, taken: Tensor, cost: Tensor, overlaps: Tensor, anchors: int) -> Assignment:
    """An anchor taken by several boxes goes to the cheapest box whose candidate it is; the first wins a tie."""
    images, pairs = anchor.shape
    per_box, cost = cost.shape[2], cost.flatten(1)
    takers = anchor.new_zeros(images, anchors + 1).scatter_add_(1, anchor, taken.long())
    bids = torch.where(taken | (takers.gather(1, anchor) > 1), cost, torch.inf)
    best_bid = cost.new_full(takers.shape, torch.inf).scatter_reduce_(1, anchor, bids, "amin")
    wins = (bids == best_bid.gather(1, anchor)) & (bids < torch.inf)
    winning_pairs = torch.where(wins, torch.arange(pairs, device=anchor.device), pairs)
    pair = torch.full_like(takers, pairs).scatter_reduce_(1, anchor, winning_pairs, "amin")[:, :anchors]
    positive = pair < pairs
    matched_iou = torch.where(positive, overlaps.gather(1, pair.clamp(max=pairs - 1)), 0)
    return Assignment(torch.where(positive, pair // per_box, -1), matched_iou)
