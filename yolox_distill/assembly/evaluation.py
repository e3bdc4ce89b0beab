"""Pairing a trained network with a split of the Exp's data, to score it or to try its export."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from loguru import logger
from torch import Tensor, nn

from yolox_distill.assembly import parts
from yolox_distill.assembly.datasets import find_data, image_reader
from yolox_distill.assembly.networks import open_model
from yolox_distill.data.classes import labels_of, match_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.relabelling import network_names
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.matching import in_classes
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.exp.settings import is_set_by_user, setting
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.inference.preparing import Model, fit_to_half
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input
from yolox_distill.text import listed
from yolox_distill.user_code import naming_the_users_line

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Evaluation:
    """A network, ready to be run over a split."""

    network: nn.Module
    evaluator: Evaluator
    precision: Precision

    @property
    def precision_name(self) -> str:
        """The name of the type that the network runs in. An ONNX file brings its own."""
        return self.network.info.precision if isinstance(self.network, OnnxModel) else self.precision.name

    @property
    def runs_in(self) -> str:
        where = str(self.precision).replace(self.precision.name, self.precision_name, 1)
        return f"{where}, through onnxruntime" if isinstance(self.network, OnnxModel) else where

    def scores(self) -> Scores:
        return self.evaluator.evaluate(self.network, self.precision)


@naming_the_users_line()
def prepare_evaluation(
    path: Path, exp: Exp, precision: Precision, split: str | None = None, *, legacy: bool = False
) -> Evaluation:
    """Opens the file as `open_model` does, and lines the split's classes up with the network's."""
    exp = checked_copy(exp)
    parts.follow_input_size(exp)
    precision.activate()
    model = open_model(path, exp, precision, legacy=legacy)
    if model.recorded.test_size or type(exp) is Exp:
        # As an override, which the sample data and YOLOX's loader hooks leave alone.
        exp.merge(["test_size", str(model.size)])
    dataset, annotations = _open_split(exp, split, model)
    model.classes = model.recorded.classes  # Here class_names names the data's classes.
    names, class_map = None, setting(exp, "class_map")
    if class_map and not (model.checkpoint and model.checkpoint.setting("class_map") == class_map):
        names = network_names(model.classes, model.class_count, dataset.unmapped_classes, dataset.classes, class_map)
    classes = tuple(dict.fromkeys(filter(None, names))) if names else model.class_names(dataset.classes) or ()
    annotations = _known_to_network(annotations, classes, path)
    batch_size = exp.batch_size if exp.was_overridden("batch_size") else _BATCH_SIZE
    evaluator = parts.evaluator(exp, annotations, batch_size, image_reader(dataset))
    evaluator = replace(evaluator, labels=labels_of(names, classes) if names else None)
    evaluation = Evaluation(model.network, evaluator, model.prepare(precision))
    if isinstance(model.network, OnnxModel):
        model.network.warn_of_thresholds(evaluator.confidence, evaluator.nms_iou)
    elif precision.is_half:
        fit_to_half(model.network, network_input(evaluator[0].images.to(precision.device)), precision)
    height, width = evaluator.size
    logger.info(f"Scoring {path} on {len(annotations)} images at {height}x{width} px, in {evaluation.runs_in}")
    return evaluation


def sample_of_data(model: Model, exp: Exp, count: int) -> tuple[tuple[str, ...], Tensor]:
    """The classes of the Exp's data, and `count` of its images as the model takes them."""
    exp = checked_copy(exp)
    dataset, annotations = _open_split(exp, None, model)
    chosen = annotations.select([row % len(annotations) for row in range(count)])
    batch = replace(parts.evaluator(exp, chosen, count, image_reader(dataset)), size=model.size)[0]
    if batch.faults:
        raise UserError(batch.faults[0])
    return dataset.classes, network_input(batch.images).contiguous()


def _open_split(exp: Exp, split: str | None, model: Model) -> tuple[Dataset, Annotations]:
    def opened(classes: tuple[str, ...] | None) -> tuple[Dataset, Annotations]:
        exp.class_names = classes
        dataset = find_data(exp, training=False)
        return dataset, dataset.split(split) if split else dataset.for_evaluation()

    _relabel_as_in_training(exp, model)
    given, recorded = exp.class_names, model.recorded.classes
    if recorded and not exp.was_overridden("class_names") and not setting(exp, "class_map"):
        # They also name the classes of data that has only numbers. Any fault but a foreign label recurs below.
        with suppress(UserError):
            return opened(recorded)
    return opened(given)


def _relabel_as_in_training(exp: Exp, model: Model) -> None:
    """Takes over the checkpoint's `use_crowds`, and its `class_map` as far as this data has those classes."""
    if not model.checkpoint:
        return
    if model.checkpoint.setting("use_crowds") and not is_set_by_user(exp, "use_crowds"):
        exp.use_crowds = True
        logger.info("Crowds count as ordinary boxes, as in training")
    if (class_map := model.checkpoint.setting("class_map")) and not is_set_by_user(exp, "class_map"):
        present = find_data(checked_copy(exp), training=False).classes
        exp.class_map = {old: new for old, new in class_map.items() if match_names([old], present) != [-1]} or None
        logger.info(f"The classes are mapped as in training: {exp.class_map}")


def _known_to_network(annotations: Annotations, classes: tuple[str, ...], path: Path) -> Annotations:
    present = [annotations.classes[label] for label in np.unique(annotations.labels)]
    unknown = [name for name, row in zip(present, match_names(present, classes), strict=True) if row < 0]
    if len(unknown) == len(present):
        raise UserError(
            f"{path} has the classes {listed(classes)}, and the data has none of them, but {listed(present)}. "
            "Check --data, or rename its classes with class_map."
        )
    if unknown:
        logger.warning(
            f"These classes are left out of the scores, because {path} lacks them: {listed(unknown)}. "
            "class_map merges and renames classes."
        )
    return in_classes(annotations, classes)
