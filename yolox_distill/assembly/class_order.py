"""Finding out which of the data's classes each output of a trained detector stands for, by running it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.classes import COCO_CLASSES, labels_of
from yolox_distill.data.table import Annotations, boxes_per_class
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.matching import apparent_class_rows
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.inference.detections import DetectionTable, Predict
from yolox_distill.precision import Precision

Labels = list[int]  # the data's class for each of a network's outputs, or -1

_IMAGES_PER_CLASS, _MOST_IMAGES = 20, 200
_CONFIDENCE = 0.05
# A detector that merely confuses two classes scores about alike on them in either order.
_CLEARLY_BETTER = 3
_FEW_BOXES, _ENOUGH_BOXES = 4, 10


@dataclass(frozen=True)
class ClassProbe:
    """Runs detectors on some validation images of each class, and reads their class order from what they find."""

    evaluator: Evaluator
    precision: Precision
    needed: Sequence[bool]  # which classes the student is to learn

    @property
    def classes(self) -> tuple[str, ...]:
        return self.evaluator.annotations.classes

    def usual_orders(self, count: int) -> list[Labels]:
        """Returns the orders that `count` nameless outputs may well have, the likeliest first.

        They are the data's, the data's without the classes that have no boxes, and COCO's.
        """
        every = list(range(len(self.classes)))
        needed, coco = list(compress(every, self.needed)), labels_of(COCO_CLASSES, self.classes)
        orders = [every, needed, *[coco] * (set(needed) <= set(coco))]
        return [order for at, order in enumerate(orders) if len(order) == count and order not in orders[:at]]

    def shown_order(self, network: Predict, orders: Sequence[Labels]) -> Labels:
        """Returns the best of `orders`, or the order that the data shows if it contradicts that one.

        The latter lacks the classes whose output cannot be told.
        """
        truth = _some_of_each_class(self.evaluator.annotations)
        evaluator = replace(self.evaluator, annotations=truth, confidence=_CONFIDENCE, metric="coco", workers=0)
        detections = evaluator.detect(network, self.precision)
        if not len(detections):
            return orders[0]

        def aps(labels: Labels) -> NDArray[np.float64]:
            per_class = evaluator.score(relabelled(detections, labels)).per_class
            return np.array([per_class[name]["AP"] or 0.0 for name in self.classes])

        assumed = max(orders, key=lambda order: aps(order).sum()) if len(orders) > 1 else orders[0]
        apparent, boxes = _apparent_rows(truth, detections, len(assumed)), boxes_per_class(truth)
        moved = {label: row for label, row in apparent.items() if assumed[row] != label}
        # A few boxes may all be mistaken for another class by chance. Fewer do if that class has moved as well.
        few = _FEW_BOXES if len(moved) < len(apparent) else 1
        linked = {label for label in moved if boxes[label] >= few}
        sure = [label for label in linked if boxes[label] >= _ENOUGH_BOXES or assumed[moved[label]] in linked]
        if not sure:
            return assumed
        label_of = {row: label for label, row in apparent.items()}
        shown = [label_of.get(row, -1) for row in range(len(assumed))]
        affected = list({*sure, *(assumed[moved[label]] for label in sure)} - {-1})
        before = aps(assumed)
        if aps(shown)[affected].mean() <= max(_CLEARLY_BETTER * before[affected].mean(), NEAR_ZERO_AP):
            return assumed

        for row, label in enumerate(assumed):
            if shown[row] < 0 <= label and label not in moved and before[label] > NEAR_ZERO_AP:
                shown[row] = label
        if len(missing := self.missing(shown)) == shown.count(-1) == 1:
            shown[shown.index(-1)] = self.classes.index(missing[0])
        return shown

    def missing(self, labels: Labels) -> list[str]:
        """Returns the needed classes that no output stands for."""
        return [name for label, name in enumerate(self.classes) if self.needed[label] and label not in labels]

    def names(self, labels: Labels) -> tuple[str | None, ...]:
        return tuple(self.classes[label] if label >= 0 else None for label in labels)


def relabelled(detections: DetectionTable, labels: Sequence[int]) -> DetectionTable:
    """Returns a network's detections in the data's classes, without those of any other."""
    new = np.array(labels)[detections.labels]
    return replace(detections, labels=new)[new >= 0]


def _apparent_rows(truth: Annotations, detections: DetectionTable, count: int) -> dict[int, int]:
    """Returns the output that finds each class. One that finds several classes goes to the commonest."""
    if rows := apparent_class_rows(truth, detections, count):
        return rows
    labels, boxes = np.unique(truth.labels, return_counts=True)
    alone = (
        apparent_class_rows(truth.keeping(truth.labels == label), detections, count)
        for label in labels[boxes.argsort(kind="stable")]
    )
    label_of = {row: label for found in alone for label, row in found.items()}
    return {label: row for row, label in label_of.items()}


def _some_of_each_class(table: Annotations) -> Annotations:
    """Returns a few images of each class, so that rare ones are seen too."""
    owners, chosen = table.owners, set[int]()
    for label in np.unique(table.labels):
        images = np.unique(owners[table.labels == label])
        chosen.update(images[np.linspace(0, len(images) - 1, _IMAGES_PER_CLASS).astype(int)].tolist())
    return table.select(sorted(chosen) or [0]).spread(_MOST_IMAGES)
