"""Scoring a checkpoint on a dataset."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.data.coco_classes import COCO_CLASSES
from yolox_distill.data.dataset import Dataset
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp, recipe
from yolox_distill.models.folding import fold_batch_norm
from yolox_distill.models.network import describe, to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import make_islands
from yolox_distill.structures import network_input
from yolox_distill.workflows.datasets import listed, open_data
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


def prepare_evaluation(path: Path, exp: Exp, precision: Precision, split: str | None = None) -> Evaluation:
    """A plain `Exp()` only carries settings; a subclass also builds the network, unless the file describes it."""
    checkpoint = load_checkpoint(path)
    exp = copy.deepcopy(exp)
    exp.check()
    precision.activate()
    _adopt_recorded_settings(exp, checkpoint)
    dataset = open_data(exp)
    annotations = dataset.split(split) if split else dataset.for_evaluation()

    described = checkpoint.info.architecture and type(exp).get_model is Exp.get_model
    exp.num_classes = None
    network = load_network(checkpoint, None if described or type(exp) is Exp else exp, "-f")
    fold_batch_norm(network)
    to_channels_last(network.to(precision.device))
    evaluator = recipe.evaluator(exp, annotations, exp.batch_size if exp.was_overridden("batch_size") else _BATCH_SIZE)
    _check_classes(describe(network, evaluator.size).num_classes, dataset, checkpoint)
    if precision.is_half:
        _fit_to_half(network, evaluator, precision)
    logger.info(
        f"Scoring {path} on {len(annotations)} images at {evaluator.size[0]}x{evaluator.size[1]} px, in {precision}"
    )
    return Evaluation(network, evaluator, precision)


def _adopt_recorded_settings(exp: Exp, checkpoint: Checkpoint) -> None:
    """What the file records wins over an Exp's defaults, since training may have overridden those."""
    info = checkpoint.info
    if info.classes:
        exp.class_names = info.classes
    if exp.was_overridden("test_size"):
        return
    if info.test_size:
        exp.merge(["test_size", str(info.test_size)])
    elif type(exp) is Exp:
        logger.warning(f"{checkpoint.path} does not record its input size, so 640 is used. Set another with --tsize.")


def _check_classes(count: int, dataset: Dataset, checkpoint: Checkpoint) -> None:
    if count != len(dataset.classes):
        coco = " For COCO weights, the data must use COCO's names." if count == len(COCO_CLASSES) else ""
        raise UserError(
            f"{checkpoint.path} has {count} classes, and {dataset.root} has {len(dataset.classes)}: "
            f"{listed(dataset.classes)}. Name the checkpoint's, in its order, with the override class_names.{coco}"
        )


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
