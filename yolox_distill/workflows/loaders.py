"""The loader of a run's training batches, and the schedule that its length sets."""

import math

import torch
from loguru import logger

from yolox_distill.compat.own_loader import OwnLoader
from yolox_distill.compat.translation import HookedDataset, Side
from yolox_distill.data.augment import Augmenter
from yolox_distill.data.batches import TrainBatches, UnlabeledMix, steps_per_epoch
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loader import BatchLoader, TrainLoader
from yolox_distill.data.source import ImageSource
from yolox_distill.distributed import World
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, recipe
from yolox_distill.training.schedule import Schedule
from yolox_distill.workflows.run_data import RunData


def training_augmenter(exp: Exp, dataset: Dataset) -> Augmenter:
    train = dataset.for_training()[0]
    source = (dataset.images if isinstance(dataset, HookedDataset) else ImageSource)(train, exp.input_size)
    return Augmenter(source, recipe.augmentation(exp))


def build_loader(
    exp: Exp, data: RunData, seed: int, device: torch.device, world: World
) -> tuple[BatchLoader, Schedule]:
    hooks = data.dataset.training if isinstance(data.dataset, HookedDataset) else Side()
    sizes = recipe.training_sizes(exp)
    if hooks.own_loader is not None:
        if data.unlabeled:
            raise UserError(
                "Unlabelled images cannot be mixed into the Exp's own loader. Return the labelled ones from get_data() "
                "and remove get_data_loader(), or drop --unlabeled."
            )
        schedule = recipe.schedule(exp, min(world.gather(len(hooks.own_loader))))
        return OwnLoader(hooks.own_loader, len(data.classes), seed, sizes, schedule.mosaic_steps, device), schedule

    raw = Augmenter(ImageSource(data.unlabeled, exp.input_size), recipe.augmentation(exp)) if data.unlabeled else None
    augmenter = training_augmenter(exp, data.labelled) if data.labelled else raw
    assert augmenter
    schedule = recipe.schedule(exp, steps_per_epoch(len(augmenter.source), exp.batch_size))
    mix = _mix(exp, raw, exp.unlabeled_share if data.labelled else 1.0, schedule) if raw else None
    seed = seed if hooks.order_seed is None else hooks.order_seed
    batches = TrainBatches(augmenter, exp.batch_size, seed, sizes, schedule.mosaic_steps, world.rank, world.size, mix)
    loader = TrainLoader(batches, recipe.loader_workers(exp), device, world)
    if hooks.wants_cache:
        loader.cache(None)
    return loader, schedule


def _mix(exp: Exp, augmenter: Augmenter, share: float, schedule: Schedule) -> UnlabeledMix:
    steps, images = math.ceil(exp.distill_stop * schedule.steps), len(augmenter.source)
    samples = int(steps * exp.batch_size * share)
    logger.info(f"{images} unlabelled images make up {share:.0%} of each batch")
    if samples < images:
        logger.warning(
            f"This run has room for only {samples} unlabelled samples, because the labelled images set an epoch's "
            "length. Raise max_epoch to use more."
        )
    return UnlabeledMix(augmenter, share, steps)
