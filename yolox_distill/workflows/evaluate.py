"""Scoring a checkpoint on a dataset."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.compat.user_code import blaming
from yolox_distill.data.classes import match_names
from yolox_distill.data.coco_classes import COCO_CLASSES
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.class_order import in_classes
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp, recipe
from yolox_distill.models.folding import fold_batch_norm
from yolox_distill.models.network import describe, to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import make_islands
from yolox_distill.structures import network_input
from yolox_distill.workflows.datasets import find_data, image_reader, listed
from yolox_distill.workflows.networks import load_network

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Evaluation:
    """A network, ready to be run over a split."""

    network: nn.Module
    evaluator: Evaluator
    precision: Precision

    def scores(self) -> Scores:
        return self.evaluator.evaluate(self.network, self.precision)


@blaming()
def prepare_evaluation(
    path: Path, exp: Exp, precision: Precision, split: str | None = None, *, legacy: bool = False
) -> Evaluation:
    """A plain `Exp()` only carries settings; a subclass also builds the network, unless the file describes it."""
    checkpoint = load_checkpoint(path)
    exp = copy.deepcopy(exp)
    exp.check()
    precision.activate()
    _adopt_recorded_size(exp, checkpoint)
    dataset, annotations = _open_split(exp, split, checkpoint.info.classes)

    described = checkpoint.info.architecture and type(exp).get_model is Exp.get_model
    exp.num_classes = checkpoint.class_count or len(checkpoint.info.classes or ()) or exp.num_classes
    exp.num_classes = exp.num_classes or len(dataset.classes)
    network = load_network(checkpoint, None if described or type(exp) is Exp else exp, "-f", legacy=legacy)
    fold_batch_norm(network)
    to_channels_last(network.to(precision.device))
    count = describe(network, exp.test_size or exp.input_size).num_classes
    annotations = _known_to_network(annotations, _network_classes(checkpoint, count, dataset), path)
    batch_size = exp.batch_size if exp.was_overridden("batch_size") else _BATCH_SIZE
    evaluator = recipe.evaluator(exp, annotations, batch_size, image_reader(dataset))
    if precision.is_half:
        _fit_to_half(network, evaluator, precision)
    logger.info(
        f"Scoring {path} on {len(annotations)} images at {evaluator.size[0]}x{evaluator.size[1]} px, in {precision}"
    )
    return Evaluation(network, evaluator, precision)


def _adopt_recorded_size(exp: Exp, checkpoint: Checkpoint) -> None:
    """What the file records wins over an Exp's default, since training may have overridden that."""
    if exp.was_overridden("test_size"):
        return
    if checkpoint.info.test_size:
        exp.merge(["test_size", str(checkpoint.info.test_size)])
    elif type(exp) is Exp:
        logger.warning(f"{checkpoint.path} does not record its input size, so 640 is used. Set another with --tsize.")


def _open_split(exp: Exp, split: str | None, recorded: tuple[str, ...] | None) -> tuple[Dataset, Annotations]:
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


def _network_classes(checkpoint: Checkpoint, count: int, dataset: Dataset) -> tuple[str, ...]:
    classes, path = dataset.classes, checkpoint.path
    if checkpoint.info.classes or count == len(classes):
        return checkpoint.info.classes or classes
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


def _fit_to_half(network: nn.Module, evaluator: Evaluator, precision: Precision) -> None:
    images = network_input(evaluator[0].images.to(precision.device))

    @torch.no_grad()
    def run(trial: Precision) -> None:
        with trial.autocast():
            network(images)

    islands = make_islands(network, run, precision).islands
    if islands:
        (first, reason), *_ = islands.items()
        logger.warning(f"{first} {reason}. These layers run in float32: {listed(list(islands))}")
