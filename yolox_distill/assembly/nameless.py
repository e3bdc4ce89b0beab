"""Naming the classes of a network whose file names none, in the order that a dataset shows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.classes import COCO_CLASSES, match_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.class_evidence import contradicts, shown_outputs, whole_order
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.matching import CONFIDENT, class_votes
from yolox_distill.inference.preparing import Model
from yolox_distill.models.network import YOLOX
from yolox_distill.precision import Precision
from yolox_distill.text import listed

_IMAGES_PER_CLASS = 16
_IMAGES_FOR_COCO = 24  # in all: a network that is not in COCO's order differs from it in most classes
_USUAL_SIZE = (256, 256)  # Far below it, most networks find too little to show their order.


def names_by_data(
    model: Model, dataset: Dataset, evaluator: Evaluator, precision: Precision, is_stated: bool
) -> tuple[str, ...]:
    """Returns the names of the model's classes in its order, or stops where the data shows only a part of that.

    What the evaluator's split leaves in doubt, the train split decides, so that a scored split does not choose the
    order that it is scored in. With `is_stated`, the user gave the order of the dataset's classes as the model's.
    """
    classes = dataset.classes
    assumed, *others = _likely_names(model, classes, is_stated)
    order, is_coco = match_names(classes, assumed), assumed == COCO_CLASSES

    def votes_on(table: Annotations, size: Size = evaluator.size) -> NDArray[np.float64]:
        some = table.spread(_IMAGES_FOR_COCO) if is_coco else _some_of_each_class(table)
        probe = replace(evaluator, annotations=some, size=size, confidence=CONFIDENT, workers=0)
        return class_votes(some, probe.detect(model.network, precision), model.class_count)

    def is_open(votes: NDArray[np.float64]) -> bool:
        return not is_coco and len(shown_outputs(votes)) < len(classes) - 1

    if model.class_count == 1:
        return assumed
    table = evaluator.annotations
    votes = votes_on(table)
    if (is_open(votes) or contradicts(votes, order)) and "train" in dataset.split_names:
        with suppress(UserError):  # Scoring needs no train split, so neither must it be sound.
            votes, table = votes_on(dataset.split("train")), dataset.split("train")
    is_shrunk = max(evaluator.size) < max(_USUAL_SIZE) <= np.median(table.sizes.max(axis=1))
    if is_open(votes) and is_shrunk and isinstance(model.network, YOLOX):
        votes = max(votes, votes_on(table, _USUAL_SIZE), key=lambda votes: len(shown_outputs(votes)))
    if not contradicts(votes, order):
        whose = "COCO's" if is_coco else "the data's, in its order"
        logger.info(f"{model.path} has {len(assumed)} nameless classes, which are taken to be {whose}")
        return assumed

    names = next((names for names in others if not contradicts(votes, match_names(classes, names))), None)
    if names is None and (outputs := whole_order(votes, order)):
        names = tuple(classes[label] for label in np.argsort(outputs))
    if is_stated and names:
        raise UserError(
            f"class_names is not the order of {model.path}: the data shows {','.join(names)}. "
            "Give that order, or leave class_names out."
        )
    if is_stated:
        return assumed
    if names is None:
        shown = [f"{output} finds {classes[label]!r}" for label, output in shown_outputs(votes).items()]
        raise UserError(
            f"{model.path} does not name its classes, and they are not in {'COCO' if is_coco else 'the data'}'s order"
            f"{f': its class {listed(shown)}' * bool(shown)}. The data does not show the whole order, so name all "
            f"{len(assumed)}, in the order that it was trained with, in the override class_names."
        )
    logger.info(f"{model.path} does not name its classes. The data shows their order: {listed(names, 30)}")
    return names


def _likely_names(model: Model, classes: tuple[str, ...], is_stated: bool) -> Sequence[tuple[str, ...]]:
    """Returns the data's names or COCO's or both, the likelier first."""
    count, rows = model.class_count, match_names(classes, COCO_CLASSES)
    if count == len(classes):
        # Tools such as Roboflow sort COCO's names, which no trained network follows unless it was trained on that.
        known = [label == row for label, row in enumerate(rows) if row >= 0]
        is_reordered = count == len(COCO_CLASSES) and len(known) > count / 2 and not all(known)
        return [COCO_CLASSES, classes] if is_reordered and not is_stated else [classes]
    if count == len(COCO_CLASSES) and max(rows) >= 0:
        return [COCO_CLASSES]
    raise UserError(
        f"{model.path} has {count} nameless classes, and the data has {len(classes)}: {listed(classes)}. "
        "Name the checkpoint's, in its order, with the override class_names. After training on a Roboflow "
        "COCO export, the first is an unused one, for which any name will do."
    )


def _some_of_each_class(table: Annotations) -> Annotations:
    """Returns some images of each class, the rarest first, since their images often hold the common ones too."""
    owners, chosen = table.owners, set[int]()
    labels, boxes = np.unique(table.labels, return_counts=True)
    for label in labels[boxes.argsort(kind="stable")]:
        images = np.unique(owners[table.labels == label])
        wanted = max(_IMAGES_PER_CLASS - len(chosen.intersection(images.tolist())), 0)
        chosen.update(images[np.linspace(0, len(images) - 1, wanted).astype(int)].tolist())
    return table.select(sorted(chosen))
