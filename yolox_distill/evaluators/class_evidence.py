"""Lining a network's classes up with the data's: by name, or else by what it calls the labelled boxes that it finds.

Each such box is a vote for one output. No order is chosen for its AP, which would flatter a weak network: each class
needs a clear majority of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.classes import match_names
from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.metrics import SAME_OBJECT, box_overlaps
from yolox_distill.inference.detections import DetectionTable

Votes = NDArray[np.float64]  # boxes, by the data's class and the network's output
Labels = list[int]  # an order: the data's class for each of the network's outputs, or -1

CONFIDENT = 0.1  # the lowest score that votes
_MAJORITY = 0.6
_DOUBT = 3  # votes that are counted against every output, so that a majority takes five boxes or more
_FEWEST_VOTES = 5
_HARDLY_EVER, _SELDOM = 0.1, 0.2


class Reading(NamedTuple):
    """The class order that was read from the votes."""

    labels: Labels
    is_whole: bool  # else they are only the part that the votes show


def in_classes(table: Annotations, classes: Sequence[str]) -> Annotations:
    """Returns the table with its labels matched to `classes` by name, and without the boxes of any other class."""
    labels = np.array(match_names(table.classes, classes), dtype=np.int32)[table.labels]
    return replace(table, classes=tuple(classes), labels=labels).keeping(labels >= 0)


def class_votes(truth: Annotations, detections: DetectionTable, network_classes: int) -> NDArray[np.float64]:
    """Returns how many boxes of each class of the data a network finds under each of its own: [data's, network's]."""
    votes = np.zeros((len(truth.classes), network_classes))
    confident = detections[detections.scores >= CONFIDENT]
    for image, found in confident.by_image():
        rows = truth.rows(image)
        close = box_overlaps(confident.boxes[found], truth.boxes[rows]) >= SAME_OBJECT
        seen, surest = close.any(axis=0), found[close.argmax(axis=0)]
        np.add.at(votes, (truth.labels[rows][seen], confident.labels[surest[seen]]), 1)
    return votes


def read_order(votes: Votes, orders: Sequence[Labels], needed: Sequence[bool]) -> Reading:
    """Returns the first of `orders` that the votes do not contradict, or else the order that they show.

    That one is whole if it places all the `needed` classes, or all but one for which just one output is left.
    """
    if allowed := next((order for order in orders if not contradicts(votes, order)), None):
        return Reading(allowed, is_whole=True)
    labels, left = [-1] * votes.shape[1], votes.copy()
    while shown := shown_outputs(left):
        for label, output in shown.items():
            labels[output], left[label], left[:, output] = label, 0, 0
    if orders:
        displaced = [assumed for assumed, label in zip(orders[0], labels, strict=True) if 0 <= label != assumed]
        # One class that has moved may only be mistaken for another that the network knows.
        is_told = len(displaced) > 1 or any(label >= 0 and not needed[label] for label in displaced)
        if not is_told or merges(orders[0]):
            return Reading(labels, is_whole=False)
    missing = [label for label, is_needed in enumerate(needed) if is_needed and label not in labels]
    if len(missing) == labels.count(-1) == 1:
        labels[labels.index(-1)] = missing.pop()
    return Reading(labels, is_whole=not missing)


def merges(labels: Labels) -> bool:
    """Returns whether several outputs stand for one class."""
    return len(labels) - labels.count(-1) > len(set(labels) - {-1})


def shown_outputs(votes: Votes) -> dict[int, int]:
    """Returns the output of each class that has a clear majority. Where two name one output, the clearer has it."""
    shares, outputs = votes / (votes.sum(axis=1, keepdims=True) + _DOUBT), dict[int, int]()
    for label in np.argsort(-shares.max(axis=1), kind="stable").tolist():
        output = int(shares[label].argmax())
        if shares[label, output] > _MAJORITY and output not in outputs.values():
            outputs[label] = output
    return outputs


def contradicts(votes: Votes, labels: Labels) -> bool:
    """Returns whether the votes speak against this order. Confusing a class with a similar one does not."""
    order = {label: output for output, label in enumerate(labels) if label >= 0}
    # The outputs of a merged class count as one.
    votes = votes @ np.eye(len(labels))[[order.get(label, output) for output, label in enumerate(labels)]]
    known = [label for label in order if votes[label].any()]
    answers = set(votes[known].argmax(axis=1).tolist())
    if len(known) > 1 and len(answers) == 1:
        return False  # A network that has one answer for everything shows no order.
    moved = {label: output for label, output in shown_outputs(votes).items() if order.get(label, output) != output}
    vacated = {order[label] for label in moved}
    for label, output in moved.items():
        if output in vacated or votes[label, order[label]] < _HARDLY_EVER * votes[label].sum():
            return True
    # Classes with too few boxes for a majority each may still speak together, if each has an answer of its own.
    total, agreeing = votes[known].sum(), sum(votes[label, order[label]] for label in known)
    is_consistent = len(answers) == len(known) and votes[known].max(axis=1).sum() > (1 - _SELDOM) * total
    return bool(is_consistent and total >= _FEWEST_VOTES and agreeing < _SELDOM * total)
