"""Naming the classes of a network whose file names none, in the order that a dataset shows."""

from loguru import logger

from yolox_distill.assembly.class_order import ClassProbe
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.data.dataset import Dataset
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.inference.preparing import Model
from yolox_distill.precision import Precision
from yolox_distill.text import listed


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
