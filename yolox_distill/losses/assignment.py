"""SimOTA: which anchors must predict which box.

A box can only take anchors in the 3×3 cells around its centre on each level, so all the work but the
choice of k is done on [images, boxes, 27] tensors.
"""

import torch
from torch import Tensor

from yolox_distill.boxes import centres_and_sizes, iou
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
        anchors = predictions.objectness.shape[1]
        candidates, usable = _candidates(predictions, targets)  # [images, boxes, 27]
        pool, filled, slots = _pool(candidates, usable, anchors)
        pool_boxes = decode_boxes(take(predictions.raw_boxes, pool), predictions.cells[pool], predictions.strides[pool])
        pool_boxes = torch.where(filled[..., None], pool_boxes, 0)

        overlaps = iou(targets.boxes[:, :, None], take(pool_boxes, slots))
        cost = _class_cost(predictions, pool, slots, targets.classes) - _IOU_COST_WEIGHT * (overlaps + 1e-8).log()
        cost = torch.where(usable, cost.nan_to_num(_WORST_COST, _WORST_COST), torch.inf)

        cheapest = cost.argsort(dim=2, stable=True)
        within_k = torch.arange(cost.shape[2], device=cost.device) < _dynamic_k(targets.boxes, pool_boxes)
        taken = torch.zeros_like(usable).scatter_(2, cheapest, within_k) & usable
        box, overlap = _settle_conflicts(slots.flatten(1), taken.flatten(1), cost, overlaps.flatten(1), pool.shape[1])
        # One spare anchor takes the writes of the empty slots.
        indices, shape = torch.where(filled, pool, anchors), (len(pool), anchors + 1)
        return Assignment(
            box.new_full(shape, -1).scatter_(1, indices, box)[:, :anchors],
            overlap.new_zeros(shape).scatter_(1, indices, overlap)[:, :anchors],
        )


def _candidates(predictions: Predictions, targets: Targets) -> tuple[Tensor, Tensor]:
    """Returns the anchors around each box's centre, and which of them are on the map and near enough."""
    centres, _ = centres_and_sizes(targets.boxes)
    strides = predictions.level_strides
    position = torch.stack([centres / stride for stride in strides], dim=2)[..., None]
    cells = position.floor() + torch.arange(-1, 2, device=centres.device)  # [images, boxes, levels, x or y, 3]
    near_x, near_y = (((cells + 0.5 - position).abs() < _CENTRE_RADIUS) & (cells >= 0)).unbind(3)
    xs, ys = (axis.unbind(2) for axis in cells.long().unbind(3))
    row_starts, x_fits, y_fits, first_anchor = [], [], [], 0
    for (rows, columns), x, y in zip(predictions.level_shapes, xs, ys, strict=True):
        row_starts.append(first_anchor + y * columns)
        x_fits.append(x < columns)
        y_fits.append(y < rows)
        first_anchor += rows * columns
    good_x, good_y = near_x & torch.stack(x_fits, dim=2), near_y & torch.stack(y_fits, dim=2)
    usable = (good_y[..., None] & good_x[..., None, :]).flatten(2) & targets.valid[..., None]
    candidates = torch.stack(row_starts, dim=2)[..., None] + torch.stack(xs, dim=2)[..., None, :]
    return torch.where(usable, candidates.flatten(2), 0), usable


def _pool(candidates: Tensor, usable: Tensor, anchors: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns every anchor that is some box's candidate, once; which slots are filled; and each candidate's slot."""
    wanted = torch.where(usable, candidates, anchors).flatten(1)
    pairs = torch.arange(wanted.shape[1], device=wanted.device).expand_as(wanted)
    # Of the pairs that want one anchor, whichever writes last represents them all.
    leader = wanted.new_empty(len(wanted), anchors + 1).scatter_(1, wanted, pairs).gather(1, wanted)
    leaders, filled, slot = pack((leader == pairs) & usable.flatten(1), min(anchors, wanted.shape[1]))
    slots = torch.where(usable, slot.gather(1, leader).view_as(usable), 0)
    return candidates.flatten(1).gather(1, leaders), filled, slots


def _class_cost(predictions: Predictions, pool: Tensor, slots: Tensor, classes: Tensor) -> Tensor:
    """Returns the cross-entropy of each candidate's scores with its box's class, summed over classes.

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
    """Returns [images, boxes, 1]: the sum of each box's ten best IoUs in the pool, rounded down, at least 1."""
    images, pool_size, _ = pool_boxes.shape
    # Planar coordinates let the inner loops run over contiguous memory.
    planar = pool_boxes.permute(2, 0, 1).contiguous().permute(1, 2, 0)[:, None]
    sums = [
        iou(chunk[:, :, None], planar).topk(min(MAX_ANCHORS_PER_BOX, pool_size), dim=2).values.sum(2, keepdim=True)
        for chunk in boxes.split(max(_MAX_PAIRS_AT_ONCE // (images * pool_size), 1), dim=1)
    ]
    return torch.cat(sums, dim=1).nan_to_num(1).floor().clamp(min=1)


def _settle_conflicts(slot: Tensor, taken: Tensor, cost: Tensor, overlaps: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Returns each slot's box, or -1, and its IoU.

    An anchor taken by several boxes goes to the cheapest box whose candidate it is; the first wins a tie.
    """
    images, pairs = slot.shape
    per_box, cost = cost.shape[2], cost.flatten(1)
    takers = slot.new_zeros(images, slots).scatter_add_(1, slot, taken.long())
    bids = torch.where(taken | (takers.gather(1, slot) > 1), cost, torch.inf)
    best_bid = cost.new_full(takers.shape, torch.inf).scatter_reduce_(1, slot, bids, "amin")
    wins = (bids == best_bid.gather(1, slot)) & (bids < torch.inf)
    winning_pairs = torch.where(wins, torch.arange(pairs, device=slot.device), pairs)
    pair = torch.full_like(takers, pairs).scatter_reduce_(1, slot, winning_pairs, "amin")
    positive = pair < pairs
    matched_iou = torch.where(positive, overlaps.gather(1, pair.clamp(max=pairs - 1)), 0)
    return torch.where(positive, pair // per_box, -1), matched_iou


def take(values: Tensor, index: Tensor) -> Tensor:
    """Returns each image's rows of `values` [images, rows, channels] at `index` [images, ...]."""
    images, rows, channels = values.shape
    first_rows = torch.arange(0, images * rows, rows, device=index.device)
    flat_index = (index.flatten(1) + first_rows[:, None]).flatten()
    return values.reshape(-1, channels).index_select(0, flat_index).view(*index.shape, channels)


def pack(mask: Tensor, slots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lists each image's True positions of `mask` [images, anchors], of which there are at most `slots`.

    Returns the position in each slot, which slots are filled, and the slot of each True position. The shapes
    are fixed, whereas boolean indexing would make the host wait for the device.
    """
    count = mask.cumsum(1)
    slot = torch.where(mask, count - 1, slots)
    positions = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    # The False positions all land in one spare slot.
    packed = slot.new_zeros(len(mask), slots + 1).scatter_(1, slot, positions)[:, :slots]
    filled = torch.arange(slots, device=mask.device) < count[:, -1:]
    return packed, filled, slot
