"""The Exp: its settings, and the hooks that a subclass may override."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from loguru import logger
from torch import nn
from torch.optim import Optimizer

from yolox_distill.compat.datasets import RecognisedSplit, get_yolox_datadir
from yolox_distill.compat.loaders import (
    COCOEvaluator,
    DataLoader,
    InfiniteSampler,
    MosaicDetection,
    TrainTransform,
    ValTransform,
    YoloBatchSampler,
)
from yolox_distill.compat.utils import get_world_size
from yolox_distill.config.settings import SETTINGS, Settings
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.data.dataset import Dataset, open_dataset
from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.methods import LAD, METHODS, given_weights
from yolox_distill.errors import UserError
from yolox_distill.exp.overrides import OverridableSettings
from yolox_distill.models.network import Architecture
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.optimizer import build_optimizer
from yolox_distill.training.schedule import LRScheduler, RateScheduler

# The settings that are also fields of an Architecture, but for the classes, which the data decides.
SHAPE_SETTINGS = tuple(field.name for field in fields(Architecture) if field.name in SETTINGS.keys() - {"num_classes"})


class YoloxHooks(OverridableSettings):
    """The loader hooks of YOLOX's Exp. A run calls them only where a subclass overrides one."""

    # Overrides read these without setting them.
    dataset: Any = None
    perspective = 0.0

    if TYPE_CHECKING:

        def get_data(self) -> Dataset: ...

    def _hooked_data(self) -> Dataset:
        """Returns the dataset with its crowds already in use, since a split of nothing else is refused at once."""
        dataset = self.get_data()
        return dataset.relabelled(None, use_crowds=True) if self.use_crowds else dataset

    def get_dataset(self, cache: bool = False, cache_type: str = "ram") -> Any:
        preproc = TrainTransform(flip_prob=self.flip_prob, hsv_prob=self.hsv_prob)
        return RecognisedSplit(self._hooked_data(), "train", self.input_size, preproc)

    def get_data_loader(
        self, batch_size: int, is_distributed: bool, no_aug: bool = False, cache_img: Any = None
    ) -> Any:
        self.dataset = MosaicDetection(
            call_hook(self.get_dataset, cache=False, cache_type=cache_img or "ram"),
            self.input_size,
            mosaic=not no_aug,
            preproc=TrainTransform(120, self.flip_prob, self.hsv_prob),
            **{key: getattr(self, key) for key in ("degrees", "translate", "shear", "mosaic_scale", "mosaic_prob")},
            **{key: getattr(self, key) for key in ("enable_mixup", "mixup_scale", "mixup_prob")},
        )
        sampler = InfiniteSampler(len(self.dataset), seed=self.seed)
        share = batch_size // get_world_size() if is_distributed else batch_size
        batches = YoloBatchSampler(sampler, share, drop_last=False, mosaic=not no_aug)
        return DataLoader(self.dataset, batch_sampler=batches, num_workers=self.data_num_workers)

    def get_eval_dataset(self, **kwargs: Any) -> Any:
        return RecognisedSplit(self._hooked_data(), "val", self.test_size or self.input_size, ValTransform())

    def get_eval_loader(
        self, batch_size: int, is_distributed: bool, testdev: bool = False, legacy: bool = False
    ) -> Any:
        dataset = call_hook(self.get_eval_dataset, testdev=testdev, legacy=legacy)
        return torch.utils.data.DataLoader(dataset, batch_size)

    def get_evaluator(self, batch_size: int, is_distributed: bool, testdev: bool = False, legacy: bool = False) -> Any:
        loader = call_hook(self.get_eval_loader, batch_size, is_distributed, testdev=testdev, legacy=legacy)
        size = self.test_size or self.input_size
        return COCOEvaluator(loader, size, self.test_conf, self.nmsthre, self.num_classes, testdev)


def call_hook(hook: Callable[..., Any], *arguments: Any, **offered: Any) -> Any:
    """Passes the keywords that the hook takes: they have changed between YOLOX's releases."""
    parameters = inspect.signature(hook).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return hook(*arguments, **{key: value for key, value in offered.items() if takes_any or key in parameters})


class Exp(YoloxHooks):
    """Subclass it and set attributes, on the class or in `__init__`. Most hooks are called once a run."""

    if TYPE_CHECKING:
        # Set by their hooks. YOLOX's Exp files expect a new Exp not to have them.
        model: nn.Module
        optimizer: Optimizer

    def get_data(self) -> Dataset:
        """Returns the dataset. For a format of your own, return `Dataset.from_records(...)`."""
        folder = self.data_dir
        if folder is None:
            folder = str(default_data_folder())
            if not Path(folder).is_dir():
                raise UserError(
                    f"No dataset is named, and there is none at {folder}. Pass --data PATH, or set data_dir."
                )
        files = {"train": self.train_ann, "val": self.val_ann, "test": self.test_ann}
        named = {split: file for split, file in files.items() if file}
        # YOLOX reads it only when asked to, so many of its Exp files name one that never existed.
        if (
            self.test_ann
            and not self.was_overridden("test_ann")
            and not _has_file(Path(folder).expanduser(), self.test_ann)
        ):
            logger.warning(f"test_ann is left out, because {folder} has no {self.test_ann}")
            del named["test"]
        classes = None if self.class_map else self.class_names  # With a map, they are the mapped classes.
        return open_dataset(Path(folder).expanduser(), classes=classes, annotation_files=named)

    def get_model(self) -> nn.Module:
        """Returns the network. By now `num_classes` is set, from the data if need be."""
        self.model = architecture_in(self).build()
        return self.model

    def get_teacher(self) -> nn.Module | Sequence[nn.Module] | None:
        """Returns a trained module that teaches, or several, besides those of --teacher. See `FeatureTeacher`."""
        return None

    def get_distill_losses(
        self, student: NetworkSpec, teacher: NetworkSpec
    ) -> Mapping[str, DistillLoss] | Sequence[DistillLoss]:
        """Returns the distillation losses, by name or as a list. It is called once for each teacher."""
        losses = {}
        for name, weight in given_weights(self.distill).items():
            if name != LAD:
                losses[name] = METHODS[name](student, teacher)
                if weight is not None:
                    losses[name].loss_weight = weight
        return losses

    def get_optimizer(self, batch_size: int) -> Optimizer:
        """Returns the optimizer of `self.model`, which is on its device. The run adds the adapters afterwards."""
        rate = self.basic_lr_per_img * batch_size
        self.optimizer = build_optimizer(self.optimizer_name, self.model, rate, self.momentum, self.weight_decay)
        return self.optimizer

    def get_lr_scheduler(self, lr: float, iters_per_epoch: int) -> RateScheduler:
        """Returns an object whose `update_lr(step)` gives each step's learning rate, which peaks at `lr`."""
        return LRScheduler(
            self.scheduler,
            lr,
            iters_per_epoch,
            self.max_epoch,
            warmup_epochs=self.warmup_epochs,
            warmup_lr_start=self.warmup_lr,
            no_aug_epochs=self.no_aug_epochs,
            min_lr_ratio=self.min_lr_ratio,
            milestones=self.milestones,
            gamma=self.gamma,
        )


def shape_settings(holder: Settings | Architecture) -> dict[str, Any]:
    """Returns the settings that shape a standard network, as an Exp, a configuration or an architecture has them."""
    return {key: getattr(holder, key) for key in SHAPE_SETTINGS}


def architecture_in(settings: Settings) -> Architecture:
    """Returns the standard network that these settings describe. Unless they give its classes, it has COCO's."""
    return Architecture(num_classes=settings.num_classes or len(COCO_CLASSES), **shape_settings(settings))


def default_data_folder() -> Path:
    return Path(get_yolox_datadir()) / "COCO"


def _has_file(folder: Path, name: str) -> bool:
    """A zip, a YAML or a JSON file is not looked into."""
    return not folder.is_dir() or any((base / name).is_file() for base in (folder / "annotations", folder, Path()))
