"""The loader of a run's training batches, and the schedule that its length sets."""

import torch

from yolox_distill.compat.own_loader import OwnLoader
from yolox_distill.compat.translation import HookedDataset, Side
from yolox_distill.data.augment import Augmenter
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loader import BatchLoader, TrainBatches, TrainLoader, steps_per_epoch
from yolox_distill.data.source import ImageSource
from yolox_distill.distributed import World
from yolox_distill.exp import Exp, recipe
from yolox_distill.training.schedule import Schedule


def training_augmenter(exp: Exp, dataset: Dataset) -> Augmenter:
    train = dataset.for_training()[0]
    source = (dataset.images if isinstance(dataset, HookedDataset) else ImageSource)(train, exp.input_size)
    return Augmenter(source, recipe.augmentation(exp))


def build_loader(
    exp: Exp, dataset: Dataset, seed: int, device: torch.device, world: World
) -> tuple[BatchLoader, Schedule]:
    hooks = dataset.training if isinstance(dataset, HookedDataset) else Side()
    sizes = recipe.training_sizes(exp)
    if hooks.own_loader is not None:
        schedule = recipe.schedule(exp, min(world.gather(len(hooks.own_loader))))
        return OwnLoader(hooks.own_loader, len(dataset.classes), seed, sizes, schedule.mosaic_steps, device), schedule

    augmenter = training_augmenter(exp, dataset)
    schedule = recipe.schedule(exp, steps_per_epoch(len(augmenter.source), exp.batch_size))
    seed = seed if hooks.order_seed is None else hooks.order_seed
    batches = TrainBatches(augmenter, exp.batch_size, seed, sizes, schedule.mosaic_steps, world.rank, world.size)
    loader = TrainLoader(batches, recipe.loader_workers(exp), device, world)
    if hooks.wants_cache:
        loader.cache(None)
    return loader, schedule
