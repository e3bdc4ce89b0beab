"""Pairing a trained network with a split of the Exp's data, to score it or to try its export."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.data.classes import is_respelling, labels_of, match_names
from yolox_distill.data.dataset import Dataset, Parting, with_usual_parts
from yolox_distill.data.draft import split_called
from yolox_distill.data.relabelling import ClassMap, network_names
from yolox_distill.data.splitting.partition import without_learnt
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError, naming_the_users_line
from yolox_distill.evaluators.class_evidence import in_classes
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp
from yolox_distill.exp.run_config import Layer, RunConfig
from yolox_distill.inference.exported import ExportedModel, precision_name, runs_in
from yolox_distill.inference.opening import Model, fit_to_half
from yolox_distill.inference.tiles import Tiling, size_in_words
from yolox_distill.inputs.class_order import names_by_data
from yolox_distill.inputs.datasets import EVAL_BATCH_SIZE, evaluator_for, open_data
from yolox_distill.inputs.lineage import Lineage, Record, model_record
from yolox_distill.inputs.networks import CPU, configured_model, overridden_size
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input
from yolox_distill.text import listed


@dataclass(frozen=True)
class Evaluation:
    """A network, ready to be run over a split."""

    network: nn.Module
    evaluator: Evaluator
    precision: Precision

    @property
    def precision_name(self) -> str:
        return precision_name(self.network, self.precision)

    @property
    def runs_in(self) -> str:
        return runs_in(self.network, self.precision)

    def scores(self) -> Scores:
        return self.evaluator.evaluate(self.network, self.precision)


@naming_the_users_line()
def prepare_evaluation(
    path: Path,
    config: RunConfig,
    precision: Precision,
    split: str | None = None,
    *,
    legacy: bool = False,
    beside: Sequence[Record] = (),
) -> Evaluation:
    """Opens the file as `configured_model` does, and lines the split's classes up with the network's.

    But for the train split, it leaves out the images that the network has learnt, or one that it is set `beside`.
    """
    precision.activate()
    model = configured_model(path, config, precision, legacy=legacy)
    if model.recorded.test_size or config.exp_class is Exp or overridden_size(config):
        # As an override, which the sample data and YOLOX's loader hooks leave alone.
        config = config.with_values(Layer.OVERRIDE, test_size=model.size)
    config = relabelled_as_in_training(config, model.checkpoint)
    dataset, annotations, opened = _open_split(config, split, model, Lineage([model_record(model), *beside]).parted)
    if dataset.histories and split_called(split or "") != "train":
        learner = "one of the networks" if beside else f"{path} or its teacher"
        annotations = without_learnt(dataset.images_of(annotations), dataset.histories, split or "val", learner).table
    precision_of_model = model.prepare(precision)
    own = model.recorded.classes or _names_by_data(model, config, dataset, annotations, split, precision_of_model)
    names, class_map = None, config.class_map or {}
    was_trained_so = model.checkpoint and model.checkpoint.setting("class_map") == class_map
    has_mapped_names = not model.recorded.classes and set(own) == set(dataset.classes)
    if class_map and not (was_trained_so or has_mapped_names):
        names = network_names(own, len(own), dataset.unmapped_classes, dataset.classes, class_map)
    classes = tuple(dict.fromkeys(filter(None, names))) if names else own
    annotations = _in_networks_order(annotations, classes, path, class_map)
    evaluator = evaluator_for(opened, annotations, dataset, config.override_or("batch_size", EVAL_BATCH_SIZE))
    evaluator = replace(evaluator, labels=labels_of(names, classes) if names else None, tile=model.tile)
    evaluation = Evaluation(model.network, evaluator, precision_of_model)
    if isinstance(model.network, ExportedModel):
        model.network.warn_of_thresholds(evaluator.confidence, evaluator.nms_iou)
    elif precision.is_half:
        fit_to_half(
            model.network, network_input(_network_inputs(evaluator[0].images, model).to(precision.device)), precision
        )
    size = size_in_words(evaluator.size, model.tile)
    logger.info(f"Scoring {path} on {len(annotations)} images at {size}, in {evaluation.runs_in}")
    return evaluation


def sample_of_data(model: Model, config: RunConfig, count: int) -> tuple[tuple[str, ...], Tensor]:
    """Returns the model's class names, which the Exp's data settles if need be, and `count` images of that data."""
    config = relabelled_as_in_training(config, model.checkpoint)
    dataset, annotations, _ = _open_split(config, None, model)
    chosen = annotations.select([row % len(annotations) for row in range(count)])
    batch = replace(evaluator_for(config, chosen, dataset, count), size=model.size)[0]
    if batch.faults:
        raise UserError(batch.faults[0])
    if not model.recorded.classes:
        model.classes = _names_by_data(model, config, dataset, annotations, None, CPU)
    return model.class_names() or (), network_input(_network_inputs(batch.images, model)).contiguous()


def _network_inputs(images: Tensor, model: Model) -> Tensor:
    """Returns the letterboxed images, or for a model that takes tiles the first tile of each."""
    return torch.cat(list(map(Tiling.covering(model.tile, model.tile).cut, images))) if model.tile else images


def _names_by_data(
    model: Model, config: RunConfig, dataset: Dataset, scored: Annotations, split: str | None, precision: Precision
) -> tuple[str, ...]:
    """Returns the names of a nameless network's classes: those before `class_map`, if only they are as many."""
    if len(dataset.classes) != model.class_count == len(dataset.unmapped_classes):
        config = config.replaced(class_map=None, class_names=None)
        dataset, scored, _ = _open_split(config, split, model)
    is_stated = config.override_or("class_names") is not None
    evaluator = replace(evaluator_for(config, scored, dataset), size=model.size, tile=model.tile)
    return names_by_data(model, dataset, evaluator, Precision(precision.device), is_stated)


def _open_split(
    config: RunConfig, split: str | None, model: Model, parted: Parting = with_usual_parts
) -> tuple[Dataset, Annotations, RunConfig]:
    def opened(config: RunConfig) -> tuple[Dataset, Annotations, RunConfig]:
        dataset, config = open_data(config, training=False, parted=parted)
        return dataset, dataset.split(split) if split else dataset.for_evaluation(), config

    if model.recorded.classes and not config.class_map:
        # They also name the classes of data that has only numbers. Any fault but a foreign label recurs below.
        with suppress(UserError):
            return opened(config.with_values(class_names=model.recorded.classes))
    return opened(config)


def relabelled_as_in_training(config: RunConfig, checkpoint: Checkpoint | None) -> RunConfig:
    """Returns the configuration with the checkpoint's `use_crowds`, and what fits this data of its `class_map`."""
    if checkpoint and checkpoint.setting("use_crowds") and not config.is_set("use_crowds"):
        config = config.with_values(use_crowds=True)
        logger.info("Crowds count as ordinary boxes, as in training")
    if checkpoint and (class_map := checkpoint.setting("class_map")) and not config.is_set("class_map"):
        present = open_data(config, training=False)[0].classes
        fitting = {old: new for old, new in class_map.items() if match_names([old], present) != [-1]}
        config = config.with_values(class_map=fitting or None)
        logger.info(f"The classes are mapped as in training: {config.class_map}")
    return config


def _in_networks_order(
    annotations: Annotations, classes: tuple[str, ...], path: Path, class_map: ClassMap
) -> Annotations:
    """Returns the table in the network's classes. Those that it lacks follow them, so that their boxes are missed."""
    present = [annotations.classes[label] for label in np.unique(annotations.labels)]
    rows = match_names(present, classes)
    unknown = [name for name, row in zip(present, rows, strict=True) if row < 0]
    unmatched = [name for row, name in enumerate(classes) if row not in rows]
    # A name that class_map gives is meant as it is written.
    pairs = ((name, own) for name in unknown if name not in class_map.values() for own in unmatched)
    if respelt := {name: own for name, own in pairs if is_respelling(name, own)}:
        name, own = next(iter(respelt.items()))
        raise UserError(
            f"The data's class {name!r} looks like another spelling of {own!r} in {path}. If they are one class, add: "
            f'class_map "{ {**class_map, **respelt} }". If not, map {name!r} to itself, and it counts as AP 0.'
        )
    if len(unknown) == len(present):
        raise UserError(
            f"{path} has the classes {listed(classes)}, and the data has none of them, but {listed(present)}. "
            "Check --data, or rename its classes with class_map."
        )
    if unknown:
        logger.warning(
            f"These classes count as AP 0, because {path} lacks them: {listed(unknown)}. "
            "class_map renames, merges and drops classes."
        )
    return in_classes(annotations, (*classes, *unknown))
