"""Scoring a checkpoint on a dataset."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from loguru import logger
from torch import nn

from yolox_distill.assembly import parts
from yolox_distill.assembly.datasets import find_data, image_reader
from yolox_distill.assembly.networks import builder_of, chosen_size, load_network
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.data.classes import COCO_CLASSES, match_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.matching import in_classes
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp
from yolox_distill.inference.onnx_model import OnnxModel, is_onnx
from yolox_distill.inference.preparing import default_size, fit_to_half, speed_up
from yolox_distill.models.network import describe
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
        """An ONNX file brings its own."""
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
    """Takes a checkpoint, a release's name or an ONNX file.

    A plain `Exp()` only carries settings; a subclass also builds the network, unless the file describes it.
    """
    exp = copy.deepcopy(exp)
    prepare = _prepare_onnx if is_onnx(path) else _prepare_checkpoint
    evaluation = prepare(path, exp, precision, split, legacy)
    images, (height, width) = len(evaluation.evaluator.annotations), evaluation.evaluator.size
    logger.info(f"Scoring {path} on {images} images at {height}x{width} px, in {evaluation.runs_in}")
    return evaluation


def _prepare_checkpoint(path: Path, exp: Exp, precision: Precision, split: str | None, legacy: bool) -> Evaluation:
    checkpoint = load_checkpoint(path)
    exp.check()
    precision.activate()
    if checkpoint.info.test_size or type(exp) is Exp:
        _fix_size(exp, chosen_size(exp, checkpoint.info) or default_size(checkpoint.path))
    dataset, annotations = open_split(exp, split, checkpoint.info.classes)
    builder = builder_of(checkpoint, exp)
    exp.num_classes = exp.num_classes or len(dataset.classes)
    network = load_network(checkpoint, builder, "-f", legacy=legacy)
    speed_up(network, precision.device)
    count = describe(network, exp.test_size or exp.input_size).num_classes
    classes = network_classes(path, checkpoint.info.classes, count, dataset)
    evaluator = _evaluator(exp, dataset, _known_to_network(annotations, classes, path))
    if precision.is_half:
        fit_to_half(network, network_input(evaluator[0].images.to(precision.device)), precision)
    return Evaluation(network, evaluator, precision)


def _prepare_onnx(path: Path, exp: Exp, precision: Precision, split: str | None, legacy: bool) -> Evaluation:
    exp.check()
    model = OnnxModel(path, precision, exp.test_size if exp.was_overridden("test_size") else None, legacy=legacy)
    model.warn_of_thresholds(exp.test_conf, exp.nmsthre)
    _fix_size(exp, model.info.size)
    dataset, annotations = open_split(exp, split, model.info.classes)
    classes = network_classes(path, model.info.classes, model.info.class_count, dataset)
    evaluator = _evaluator(exp, dataset, _known_to_network(annotations, classes, path))
    return Evaluation(model, evaluator, model.precision)


def _fix_size(exp: Exp, size: Size) -> None:
    """As an override, which the sample data and YOLOX's loader hooks leave alone."""
    exp.merge(["test_size", str(size)])


def _evaluator(exp: Exp, dataset: Dataset, annotations: Annotations) -> Evaluator:
    batch_size = exp.batch_size if exp.was_overridden("batch_size") else _BATCH_SIZE
    return parts.evaluator(exp, annotations, batch_size, image_reader(dataset))


def open_split(exp: Exp, split: str | None, recorded: tuple[str, ...] | None) -> tuple[Dataset, Annotations]:
    def opened(classes: tuple[str, ...] | None) -> tuple[Dataset, Annotations]:
        exp.class_names = classes
        dataset = find_data(exp, training=False)
        return dataset, dataset.split(split) if split else dataset.for_evaluation()

    given = exp.class_names
    if recorded and not exp.was_overridden("class_names"):
        # They also name the classes of data that has only numbers. Any fault but a foreign label recurs below.
        with suppress(UserError):
            return opened(recorded)
    return opened(given)


def network_classes(path: Path, recorded: tuple[str, ...] | None, count: int, dataset: Dataset) -> tuple[str, ...]:
    """The names of the network's classes: as its file records them, else the data's, else COCO's."""
    classes = dataset.classes
    if recorded or count == len(classes):
        return recorded or classes
    if count == len(COCO_CLASSES) and max(match_names(classes, COCO_CLASSES)) >= 0:
        logger.info(f"{path} has 80 nameless classes, which are taken to be COCO's")
        return COCO_CLASSES
    raise UserError(
        f"{path} has {count} nameless classes, and {dataset.root} has {len(classes)}: {listed(classes)}. "
        "Name the checkpoint's, in its order, with the override class_names. After training on a Roboflow COCO "
        "export, the first is an unused one, for which any name will do."
    )


def _known_to_network(annotations: Annotations, classes: tuple[str, ...], path: Path) -> Annotations:
    present = [annotations.classes[label] for label in np.unique(annotations.labels)]
    unknown = [name for name, row in zip(present, match_names(present, classes), strict=True) if row < 0]
    if len(unknown) == len(present):
        raise UserError(
            f"{path} has the classes {listed(classes)}, and the data has none of them, but {listed(present)}. "
            "Check --data, or rename its classes."
        )
    if unknown:
        logger.warning(f"These classes are left out of the scores, because {path} lacks them: {listed(unknown)}")
    return in_classes(annotations, classes)
