"""The images of a run: labelled, unlabelled and scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.compat.translation import HookedDataset, HookedSplit
from yolox_distill.config.options import TrainOptions
from yolox_distill.data.classes import distinct_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.source import ImageSource, Size, fingerprint
from yolox_distill.data.splitting.partition import Images, hold_out, without_leaks, without_learnt
from yolox_distill.data.splitting.released import released_unlabeled, released_unlabeled_and_val
from yolox_distill.data.table import Annotations
from yolox_distill.data.unlabeled import read_unlabeled
from yolox_distill.errors import UserError
from yolox_distill.exp.base import default_data_folder
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inputs.datasets import names_data, open_data, training_images
from yolox_distill.inputs.lineage import Lineage, trained_weights
from yolox_distill.inputs.teachers import TeacherSource, taught_classes, under_class_map
from yolox_distill.progress import briefly
from yolox_distill.run.plan import Plan
from yolox_distill.text import listed


@dataclass(frozen=True)
class RunData:
    """The tables of images that a run learns from and validates on."""

    dataset: Dataset | None
    unlabeled: Annotations | None
    val: Annotations  # without a dataset, some of the unlabelled images
    record: Mapping[str, Any]  # the fields of the plan that say which images these are
    test: Annotations | None = None  # the labelled images that choose nothing

    @property
    def classes(self) -> tuple[str, ...]:
        return self.val.classes

    @property
    def labelled(self) -> Dataset | None:
        """Returns the dataset, unless it is only there to be scored on."""
        only_scored = self.dataset and self.unlabeled and not _can_train_on(self.dataset)
        return None if only_scored else self.dataset

    @property
    def hooks(self) -> HookedSplit:
        """What YOLOX's loader hooks asked for, if the Exp has any."""
        return self.dataset.training if isinstance(self.dataset, HookedDataset) else HookedSplit()

    @property
    def has_own_loader(self) -> bool:
        return self.hooks.own_loader is not None

    @property
    def figure_name(self) -> str:
        return "AP" if self.dataset else "agreement"

    @property
    def tables(self) -> list[Annotations]:
        """The labelled training images and the unlabelled ones, as far as there are any."""
        labelled = [self.labelled.for_training()[0]] if self.labelled else []
        return [*labelled, *([self.unlabeled] if self.unlabeled else [])]

    def sources(self, size: Size) -> list[ImageSource]:
        """Returns a source of images for each of the `tables`."""
        return [training_images(one, None if one is self.unlabeled else self.dataset, size) for one in self.tables]

    def fingerprint(self) -> str:
        """Returns a text that changes when the training labels do."""
        if self.has_own_loader:
            return f"{len(self.hooks.own_loader)} batches of the Exp's own loader"
        return " and ".join(map(fingerprint, self.tables))

    def boxless_classes(self) -> list[str]:
        """Returns the classes that the labels do not hold, as far as those can be counted."""
        if self.has_own_loader or not self.dataset:
            return []
        table = self.tables[0] if self.labelled else self.val
        counts = np.bincount(table.labels[table.learnt], minlength=len(self.classes))
        return [name for name, count in zip(self.classes, counts, strict=True) if not count]

    def check_own_loader(self, config: RunConfig) -> None:
        if self.has_own_loader and (config.teacher_size or config.crop_size):
            key = "teacher_size" if config.teacher_size else "crop_size"
            raise UserError(
                f"The Exp's own loader cannot build batches at {key}. Return the images from get_data() and "
                f"remove get_data_loader(), or leave {key} out."
            )
        if self.has_own_loader and self.unlabeled:
            raise UserError(
                "Unlabelled images cannot be mixed into the Exp's own loader. Return the labelled ones from get_data() "
                "and remove get_data_loader(), or drop --unlabeled."
            )


def _names_a_dataset(config: RunConfig) -> bool:
    """Returns whether the configuration leads to a dataset other than the generated sample."""
    in_default_place = not config.use_sample_data and default_data_folder().is_dir()
    return bool(names_data(config) or config.train_ann or config.val_ann or in_default_place)


def open_run_data(
    config: RunConfig,
    options: TrainOptions,
    teachers: Sequence[TeacherSource],
    resumed: Checkpoint | None,
    saved: Plan | None,
) -> tuple[RunData, RunConfig]:
    """Returns all the images of a run, and the configuration with the number of their classes."""
    if options.is_baseline:
        config = config.replaced(unlabeled_dir=None)
    if config.unlabeled_dir is None and teachers and config.is_overridden("unlabeled_share"):
        raise UserError("unlabeled_share is set, but no unlabelled images are named. Pass --unlabeled DIR.")
    if config.unlabeled_dir is not None and not teachers:
        raise UserError("Only a teacher can supervise unlabelled images. Pass --teacher FILE, or drop --unlabeled.")
    behind = trained_weights(config, options, [teacher.checkpoint for teacher in teachers], resumed)
    lineage = Lineage(behind, saved.train_data if saved and saved.released_split else None, options.allow_changes)
    folder = None if config.unlabeled_dir is None else Path(config.unlabeled_dir)
    if folder and not _names_a_dataset(config):
        data = _unlabeled_alone(config, folder, teachers, lineage)
        return data, _with_class_count(config, data.classes, "the teacher")

    dataset, config = open_data(config, training=True, parted=lineage.parted)
    config = _with_class_count(config, dataset.classes, str(dataset.root))
    as_released = dataset.is_parted_as_released if "train" in dataset.split_names else bool(lineage.released_train_data)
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
    briefly(dataset.short_summary()).info(dataset.summary())
    untouched = dataset.partition.test if {"train", "test"} <= set(dataset.split_names) else None
    chooses, test = _halves(val.table) if config.split_val and not untouched else (val.table, None)
    unlabeled = learnt[-1].table if folder else None
    return RunData(dataset, unlabeled, chooses, record, untouched.table if untouched else test), config


def _halves(val: Annotations) -> tuple[Annotations, Annotations | None]:
    """Returns every second image and the others, or all and None if a half would have no box."""
    first, second = (val.select(range(start, len(val), 2)) for start in (0, 1))
    return (first, second) if first.learnt.any() and second.learnt.any() else (val, None)


def _with_class_count(config: RunConfig, classes: tuple[str, ...], owner: str) -> RunConfig:
    if config.num_classes not in (None, len(classes)):
        raise UserError(
            f"num_classes is {config.num_classes}, but {owner} has {len(classes)} classes: {listed(classes)}. "
            "Remove num_classes, or list the classes in class_names; class_map drops, merges and renames them."
        )
    return config.replaced(num_classes=len(classes))


def _unlabeled_alone(config: RunConfig, folder: Path, teachers: Sequence[TeacherSource], lineage: Lineage) -> RunData:
    classes = (
        distinct_names(config.class_names)
        if config.class_names
        else taught_classes(under_class_map(teachers, config, None))
    )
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
