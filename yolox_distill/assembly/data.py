"""The images of a run, labelled, unlabelled and scored, and the loader that makes batches of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from yolox_distill.assembly import parts
from yolox_distill.assembly.datasets import open_data, overrides_loader_hooks, take_class_count
from yolox_distill.assembly.lineage import Lineage, trained_weights
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.teacher_size import batch_input_size, batch_sizes
from yolox_distill.assembly.teachers import TeacherSource, taught_classes, under_class_map
from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.compat.translation import HookedDataset, HookedSplit
from yolox_distill.compat.user_data import OwnLoader
from yolox_distill.data.classes import distinct_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.batches import TrainBatches, UnlabeledMix, steps_per_epoch
from yolox_distill.data.loading.loader import BatchLoader, TrainLoader
from yolox_distill.data.loading.source import ImageSource, Size
from yolox_distill.data.splitting.partition import Images, hold_out, without_leaks, without_learnt
from yolox_distill.data.splitting.released import released_unlabeled, released_unlabeled_and_val
from yolox_distill.data.table import Annotations
from yolox_distill.data.unlabeled import read_unlabeled
from yolox_distill.distributed import World
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import default_data_folder, has_own
from yolox_distill.training.schedule import Schedule


@dataclass(frozen=True)
class RunData:
    dataset: Dataset | None
    unlabeled: Annotations | None
    val: Annotations  # without a dataset, some of the unlabelled images
    record: Mapping[str, Any]  # which images these are, as the run's checkpoints hold it

    @property
    def classes(self) -> tuple[str, ...]:
        return self.val.classes

    @property
    def labelled(self) -> Dataset | None:
        """Returns the dataset, unless it is only there to be scored on."""
        only_scored = self.dataset and self.unlabeled and not _can_train_on(self.dataset)
        return None if only_scored else self.dataset

    @property
    def has_own_loader(self) -> bool:
        return isinstance(self.dataset, HookedDataset) and self.dataset.training.own_loader is not None

    @property
    def figure_name(self) -> str:
        return "AP" if self.dataset else "agreement"


def _names_a_dataset(exp: Exp) -> bool:
    """Returns whether the Exp leads to a dataset other than the generated sample."""
    has_hooks = has_own(exp, "get_data") or overrides_loader_hooks(exp, training=True)
    in_default_place = not exp.use_sample_data and default_data_folder().is_dir()
    return bool(has_hooks or exp.data_dir is not None or exp.train_ann or exp.val_ann or in_default_place)


def open_run_data(
    exp: Exp,
    options: TrainOptions,
    teachers: Sequence[TeacherSource],
    resumed: Checkpoint | None = None,
    saved: Mapping[str, Any] | None = None,
) -> RunData:
    """Returns all the images of a run, and sets `exp.num_classes`. `saved` is the record of a run that goes on."""
    if options.alone:
        exp.unlabeled_dir = None
    if exp.unlabeled_dir is None and teachers and exp.was_overridden("unlabeled_share"):
        raise UserError("unlabeled_share is set, but no unlabelled images are named. Pass --unlabeled DIR.")
    if exp.unlabeled_dir is not None and not teachers:
        raise UserError("Only a teacher can supervise unlabelled images. Pass --teacher FILE, or drop --unlabeled.")
    behind = trained_weights(exp, options, [teacher.checkpoint for teacher in teachers], resumed)
    lineage = Lineage(behind, saved or {}, options.allow_changes)
    folder = None if exp.unlabeled_dir is None else Path(exp.unlabeled_dir)
    if folder and not _names_a_dataset(exp):
        return _unlabeled_alone(exp, folder, teachers, lineage)

    dataset = open_data(exp, lineage.parted)
    as_released = dataset.is_parted_as_released if "train" in dataset.split_names else lineage.began_as_released
    if "train" in dataset.split_names or not (folder or isinstance(dataset, HookedDataset)):
        learnt, val = [dataset.partition.train], dataset.partition.val
        if not as_released:
            dataset.refuse_classes_of_only_crowds()
    else:
        learnt, val = [], dataset.images_of(dataset.for_evaluation())
        val = val if as_released else without_learnt(val, dataset.histories, "val", "the teacher or the start")
    if folder:
        table = read_unlabeled(folder, dataset.classes)
        scored = {"val": val.table} | {split: one for split, one in dataset.tables().items() if split != "train"}
        if as_released and lineage.keeps(kept := released_unlabeled(table, scored.values())):
            learnt.append(Images.of(kept))
        else:
            signed = {split: dataset.images_of(one) for split, one in scored.items()}
            learnt.append(without_leaks(Images.of(table), signed, "unlabelled"))
    record = lineage.record(learnt, val, dataset, as_released)
    return RunData(dataset, learnt[-1].table if folder else None, val.table, record)


def _unlabeled_alone(exp: Exp, folder: Path, teachers: Sequence[TeacherSource], lineage: Lineage) -> RunData:
    classes = (
        distinct_names(exp.class_names) if exp.class_names else taught_classes(under_class_map(teachers, exp, None))
    )
    take_class_count(exp, classes, "the teacher")
    table = read_unlabeled(folder, classes)
    released = released_unlabeled_and_val(table)
    if as_released := lineage.keeps(released[0]):
        raw, val = map(Images.of, released)
    else:
        raw, val = hold_out(Images.of(table), folder.expanduser().absolute())
        raw = without_leaks(raw, {"held-out": val}, "unlabelled")
    logger.info(
        f"No dataset is named, so the teacher alone teaches, on {len(raw)} images. {len(val)} more are held "
        "out to measure agreement with it, which is not accuracy. A labelled val split in --data would give AP."
    )
    return RunData(None, raw.table, val.table, lineage.record([raw], val, None, as_released))


def _can_train_on(dataset: Dataset) -> bool:
    return isinstance(dataset, HookedDataset) or "train" in dataset.split_names


def training_augmenter(exp: Exp, dataset: Dataset) -> Augmenter:
    train = dataset.for_training()[0]
    source = (dataset.images if isinstance(dataset, HookedDataset) else ImageSource)(train, batch_input_size(exp))
    return Augmenter(source, parts.augmentation(exp))


def calibration_images(loader: BatchLoader, size: Size, count: int) -> torch.Tensor:
    """Returns `count` augmented training images in uint8. Ours depend on neither the seed nor the ranks."""
    if isinstance(loader, TrainLoader):
        return TrainBatches(loader.batches.augmenter, count, 0, (size,), mosaic_steps=1)[0][0].images
    assert isinstance(loader, OwnLoader)
    return loader.some_images(size, count)


def build_loader(
    exp: Exp, data: RunData, seed: int, device: torch.device, world: World
) -> tuple[BatchLoader, Schedule]:
    hooks = data.dataset.training if isinstance(data.dataset, HookedDataset) else HookedSplit()
    sizes, size = batch_sizes(exp), batch_input_size(exp)
    if hooks.own_loader is not None:
        if size != exp.input_size:
            raise UserError(
                "The Exp's own loader cannot build batches at teacher_size. Return the images from get_data() and "
                "remove get_data_loader(), or leave teacher_size out."
            )
        if data.unlabeled:
            raise UserError(
                "Unlabelled images cannot be mixed into the Exp's own loader. Return the labelled ones from get_data() "
                "and remove get_data_loader(), or drop --unlabeled."
            )
        schedule = parts.schedule(exp, min(world.gather(len(hooks.own_loader))))
        return OwnLoader(hooks.own_loader, len(data.classes), seed, sizes, schedule.mosaic_steps, device), schedule

    raw = Augmenter(ImageSource(data.unlabeled, size), parts.augmentation(exp)) if data.unlabeled else None
    augmenter = training_augmenter(exp, data.labelled) if data.labelled else raw
    assert augmenter
    schedule = parts.schedule(exp, steps_per_epoch(len(augmenter.source), exp.batch_size))
    mix = _mix(exp, raw, exp.unlabeled_share if data.labelled else 1.0, schedule) if raw else None
    seed = seed if hooks.order_seed is None else hooks.order_seed
    batches = TrainBatches(augmenter, exp.batch_size, seed, sizes, schedule.mosaic_steps, world.rank, world.size, mix)
    loader = TrainLoader(batches, parts.loader_workers(exp), device, world)
    if hooks.wants_cache:
        loader.cache(None)
    return loader, schedule


def labelled_only(loader: BatchLoader, world: World) -> BatchLoader:
    """Returns a loader of the same batches, with labelled images in place of the unlabelled ones."""
    if not (isinstance(loader, TrainLoader) and loader.batches.unlabeled):
        return loader
    return TrainLoader(replace(loader.batches, unlabeled=None), loader.workers, loader.device, world)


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
