"""Finding out which of the data's classes each output of a trained detector stands for, by running it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from loguru import logger

from yolox_distill.data.classes import COCO_CLASSES, labels_of
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations, boxes_per_class
from yolox_distill.errors import UserError
from yolox_distill.evaluators.class_evidence import (
    CONFIDENT,
    Labels,
    Reading,
    Votes,
    class_votes,
    contradicts,
    read_order,
    shown_outputs,
)
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.inference.detections import Predict
from yolox_distill.inference.opening import Model
from yolox_distill.models.network import YOLOX
from yolox_distill.precision import Precision
from yolox_distill.text import listed

_IMAGES_PER_CLASS = 16
_IMAGES_FOR_NAMES = 200  # in all: names are only checked, so not every class has to show its place
_IMAGES_FOR_COCO = 24  # in all: a network that is not in COCO's order differs from it in most classes
_USUAL_SIZE = (256, 256)  # Far below it, most networks find too little to show their order.
_LEAST_SHARE_FOUND = 0.25  # of a class's boxes, by a network that may never have seen that class


@dataclass(frozen=True)
class ClassProbe:
    """Runs detectors on some images of each class, and reads their class order from what they find."""

    dataset: Dataset
    evaluator: Evaluator
    precision: Precision
    needed: Sequence[bool]  # which classes must have an output

    @property
    def classes(self) -> tuple[str, ...]:
        return self.evaluator.annotations.classes

    @property
    def coco_order(self) -> Labels:
        return labels_of(COCO_CLASSES, self.classes)

    def usual_orders(self, count: int) -> list[Labels]:
        """Returns the orders that `count` nameless outputs may well have, the likeliest first.

        They are the data's, the data's without the classes that have no boxes, and COCO's.
        """
        every, coco = list(range(len(self.classes))), self.coco_order
        # Tools such as Roboflow sort COCO's names, which no trained network follows unless it was trained on that.
        in_place = [label == output for output, label in enumerate(coco) if label >= 0]
        is_reordered = len(in_place) > len(coco) / 2 and not all(in_place)
        orders = [*[coco] * is_reordered, every, list(compress(every, self.needed)), *[coco] * (not self.missing(coco))]
        return [order for at, order in enumerate(orders) if len(order) == count and order not in orders[:at]]

    def read(self, network: Predict, count: int, orders: Sequence[Labels], *, is_named: bool = False) -> Reading:
        """Returns the first of `orders` that the data does not contradict, or else the order that it shows.

        What the evaluator's split leaves in doubt, the train split decides, so that a scored split does not choose
        the order that it is scored in.
        """
        if count == 1 and orders:
            return Reading(orders[0], is_whole=True)
        is_coco = not is_named and self.coco_order in orders[:1]
        to_show = sum(self.needed) - (len(self.missing(orders[0])) + 1 if orders else 0)

        def votes_on(table: Annotations, size: Size = self.evaluator.size) -> Votes:
            most = _IMAGES_FOR_COCO if is_coco else _IMAGES_FOR_NAMES if is_named else len(table)
            some = _some_of_each_class(table).spread(most)
            probe = replace(self.evaluator, annotations=some, size=size, confidence=CONFIDENT, workers=0)
            votes = class_votes(some, probe.detect(network, self.precision), count)
            if not orders:
                votes[votes.sum(axis=1) < _LEAST_SHARE_FOUND * np.array(boxes_per_class(some))] = 0
            return votes

        def clarity(votes: Votes) -> int:
            return len(shown_outputs(votes))

        table = self.evaluator.annotations
        votes = votes_on(table)
        is_doubted = (clarity(votes) < to_show and not is_coco) or (orders and contradicts(votes, orders[0]))
        if is_doubted and self.evaluator.read is read_image:  # The reader of a user's own dataset has only one split.
            with suppress(UserError):  # Scoring needs no train split, so neither must it be sound.
                votes = max(votes_on(self.dataset.split("train")), votes, key=clarity)
                table = self.dataset.split("train")
        is_shrunk = max(self.evaluator.size) < max(_USUAL_SIZE) <= np.median(table.sizes.max(axis=1))
        if clarity(votes) < to_show and not is_coco and is_shrunk and isinstance(network, YOLOX):
            votes = max(votes, votes_on(table, _USUAL_SIZE), key=clarity)
        return read_order(votes, orders, self.needed)

    def missing(self, labels: Labels) -> list[str]:
        """Returns the needed classes that no output stands for."""
        return [name for label, name in enumerate(self.classes) if self.needed[label] and label not in labels]

    def names(self, labels: Labels) -> tuple[str, ...]:
        """Returns the name of each output, which is empty for one without a class."""
        return tuple(self.classes[label] if label >= 0 else "" for label in labels)


def names_by_data(
    model: Model, dataset: Dataset, evaluator: Evaluator, precision: Precision, is_stated: bool
) -> tuple[str, ...]:
    """Returns the names of the model's classes in its order, or stops where the data shows only a part of that.

    With `is_stated`, the user gave the order of the dataset's classes as the model's.
    """
    classes, count = dataset.classes, model.class_count
    probe = ClassProbe(dataset, evaluator, precision, [True] * len(classes))
    coco = probe.coco_order
    if count == len(classes):
        orders = [list(range(count))] if is_stated else probe.usual_orders(count)
    elif count == len(coco) and max(coco) >= 0:
        orders = [coco]
    else:
        raise UserError(
            f"{model.path} has {count} nameless classes, and the data has {len(classes)}: {listed(classes)}. "
            "Name the checkpoint's, in its order, with the override class_names. After training on a Roboflow "
            "COCO export, the first is an unused one, for which any name will do."
        )
    labels, is_whole = probe.read(model.network, count, orders)
    names = COCO_CLASSES if labels == coco and is_whole else probe.names(labels)
    if not (is_whole and all(names)):
        if is_stated:
            return classes if count == len(classes) else COCO_CLASSES
        shown = [f"{output} finds {name!r}" for output, name in enumerate(names) if name]
        whose = "COCO's" if orders[0] == coco else "the data's"
        raise UserError(
            f"{model.path} does not name its classes, and they are not in {whose} order"
            f"{f': its class {listed(shown)}' * bool(shown)}. The data does not show the whole order, so name all "
            f"{count}, in the order that it was trained with, in the override class_names."
        )
    if labels == orders[0]:
        whose = "COCO's" if labels == coco else "the data's, in its order"
        logger.info(f"{model.path} has {count} nameless classes, which are taken to be {whose}")
    elif is_stated:
        raise UserError(
            f"class_names is not the order of {model.path}: the data shows {','.join(names)}. "
            "Give that order, or leave class_names out."
        )
    else:
        logger.info(f"{model.path} does not name its classes. The data shows their order: {listed(names, 30)}")
    return names


def _some_of_each_class(table: Annotations) -> Annotations:
    """Returns some images of each class, the rarest first, since their images often hold the common ones too."""
    owners, chosen = table.owners, set[int]()
    labels, boxes = np.unique(table.labels, return_counts=True)
    for label in labels[boxes.argsort(kind="stable")]:
        images = np.unique(owners[table.labels == label])
        wanted = max(_IMAGES_PER_CLASS - len(chosen.intersection(images.tolist())), 0)
        chosen.update(images[np.linspace(0, len(images) - 1, wanted).astype(int)].tolist())
    return table.select(sorted(chosen) or [0])
